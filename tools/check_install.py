"""Runs the README's example outside the checkout, from a wheel and from a git URL."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
EXAMPLE = re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())[1]
WHERE = """
import pathlib, pgp
assert "site-packages" in pgp.__file__ and pathlib.Path(pgp.__file__).with_name("py.typed").exists()
"""

with tempfile.TemporaryDirectory() as folder:

    def run(*command):
        subprocess.run([str(part) for part in command], cwd=folder, check=True)

    python = Path(folder) / "env" / "bin" / "python"
    pip = (python, "-m", "pip", "--quiet", "--disable-pip-version-check")
    run(sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT)
    run(sys.executable, "-m", "venv", "env")
    for source in (next(Path(folder).glob("*.whl")), f"git+{ROOT.as_uri()}"):
        run(*pip, "install", "--constraint", ROOT / "constraints.txt", source)
        run(python, "-c", WHERE + EXAMPLE)
        run(*pip, "uninstall", "--yes", "pgp")
        print(f"The example ran from {source}")
