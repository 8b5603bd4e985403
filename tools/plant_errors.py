"""Plants one error at a time in a copy of the formulas, and fails if the tests do not notice."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# The file, its right text, the wrong text, and the tests that should notice.
ERRORS = [
    ("kernels/radial.py", "s**2 / 3", "s**2 / 2", "kernels -k scikit"),
    (
        "kernels/radial.py",
        "decay - bend * lag**2",
        "decay + bend * lag**2",
        "kernels -k derivatives",
    ),
    ("kernels/base.py", "+ a.left * b.right ", "", "kernels -k derivatives"),
    ("kernels/periodic.py", "exp(-2 * total)", "exp(-0.5 * total)", "kernels -k conventions"),
    ("bases/hilbert.py", "volume**0.5", "volume", "bases -k constant_term"),
    ("bases/harmonic.py", "np.sqrt(2)", "2.0", "bases -k several_dimensions"),
    ("terms.py", "else same - average", "else same + average", "posterior -k sum_to_zero"),
    (
        "conditioning/factored.py",
        "np.square(self.data.noise_sd())",
        "self.data.noise_sd()",
        "hard_cases -k base",
    ),
    (
        "conditioning/moments.py",
        "features -= through_structure[part]",
        "pass",
        "conformance -k moments",
    ),
    (
        "conditioning/moments.py",
        "result[:, part] -=",
        "result[:, part] -= (names == others) *",
        "hard_cases -k components",
    ),
    ("conditioning/moments.py", "np.sqrt(self.noise)", "self.noise", "conformance -k joint"),
    (
        "conditioning/held_out.py",
        "fit.data.y - miss +",
        "fit.data.y + miss +",
        "posterior -k held_out",
    ),
    ("conditioning/mixture.py", " + means.var(axis=0)", "", "posterior -k mixture"),
    (
        "conditioning/known_values.py",
        "(1 - self.terms[0]",
        "(1 + self.terms[0]",
        "latent -k exact_conditional",
    ),
    (
        "solvers/merged.py",
        "+ xp.log(total).sum()",
        "- xp.log(total).sum()",
        "hard_cases -k repeated_x",
    ),
    (
        "solvers/kronecker.py",
        "white - 0.5 * along",
        "white + 0.5 * along",
        "conformance -k gradient",
    ),
    ("model/marginal.py", "take(sd, order) ** 2", "take(sd, order)", "hard_cases -k per_row"),
    ("fits/prediction.py", "+ sd**2", "+ sd", "posterior -k mixture"),
    ("compiled/blocks.py", "add_products(-0.25", "add_products(0.25", "conformance -k gradient"),
    ("compiled/pooled.py", "-seed * pools[q, 1]", "-seed", "scale -k evidence"),
    ("compiled/kalman.py", "size if first > starts[g] else 0", "0", "scale -k evidence"),
    ("compiled/small.py", "m - LANES)", "0)", "scale -k evidence"),
    ("compiled/weights.py", "_MOST_INFLATION = 1e8", "_MOST_INFLATION = 1e99", "vague_priors"),
    ("conditioning/held_out.py", "own += given", "own -= given", "vague_priors -k leaving"),
    ("compiled/cascade.py", "4.0, 16 / 3)", "4.0, 8 / 3)", "hard_cases -k base"),
]


def is_caught(file, right, wrong, tests):
    with tempfile.TemporaryDirectory() as folder:
        for name in ("pgp", "tests"):
            shutil.copytree(ROOT / name, Path(folder) / name)
        target = Path(folder) / "pgp" / file
        source = target.read_text()
        if right not in source:
            sys.exit(f"{file} no longer holds {right!r}. Update this list.")
        target.write_text(source.replace(right, wrong, 1))
        if file.startswith("compiled"):  # Numba does not notice a change in a helper's file
            shutil.rmtree(target.parent / "__pycache__", ignore_errors=True)
        module, *selection = tests.split()
        command = [sys.executable, "-m", "pytest", "-qx", f"tests/test_{module}.py", *selection]
        done = subprocess.run(
            command,
            cwd=folder,
            env=os.environ | {"PYTHONPATH": folder},
            capture_output=True,
            text=True,
        )
        return done.returncode == 1 and "AssertionError" in done.stdout


missed = 0
for error in ERRORS:
    caught = is_caught(*error)
    missed += not caught
    print(
        f"{'caught' if caught else 'MISSED'}  {error[0]}: {error[1]!r} → {error[2]!r}", flush=True
    )
sys.exit(bool(missed))
