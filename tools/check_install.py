"""Installs pgp from a wheel and from a git URL, outside the checkout, and runs the README's example."""

import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
EXAMPLE = re.search(r"(?s)```python\n(.*?)```", (ROOT / "README.md").read_text())[1]
WHERE = "import pgp, pathlib; assert (pathlib.Path(pgp.__file__).parent / 'py.typed').exists(); assert 'site-packages' in pgp.__file__\n"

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
