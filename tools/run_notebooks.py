"""Executes the notebooks in place. Name some to run only those."""

import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).resolve().parent.parent / "notebooks"

for path in map(Path, sys.argv[1:]) if sys.argv[1:] else sorted(FOLDER.glob("*.ipynb")):
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=900, record_timing=False).execute(cwd=str(FOLDER))
    for cell in notebook.cells:
        if cell.cell_type == "code":
            # Logs and warnings name local paths, and finished progress bars leave empty displays.
            cell.outputs = [
                output
                for output in cell.outputs
                if output.get("name") != "stderr" and output.get("data", {}).get("text/html") != ""
            ]
    nbformat.write(notebook, path)
    print(f"Ran {path.name}")
