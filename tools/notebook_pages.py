"""A MkDocs hook that makes a page of each notebook, from its stored outputs."""

import base64
import json
import re
from pathlib import Path

from mkdocs.structure.files import File

NOTEBOOKS = sorted((Path(__file__).resolve().parent.parent / "notebooks").glob("*.ipynb"))


def on_config(config):
    section = next(item for item in config.nav if "Notebooks" in item)
    section["Notebooks"] = [f"notebooks/{path.stem}.md" for path in NOTEBOOKS]


def on_files(files, config):
    for path in NOTEBOOKS:
        pictures = {}
        parts = []
        for cell in json.loads(path.read_text(encoding="utf-8"))["cells"]:
            source = "".join(cell["source"])
            parts.append(f"```python\n{source}\n```" if cell["cell_type"] == "code" else source)
            parts += [as_markdown(out, path.stem, pictures) for out in cell.get("outputs", [])]
        for name, content in {f"{path.stem}.md": "\n\n".join(parts), **pictures}.items():
            files.append(File.generated(config, f"notebooks/{name}", content=content))


def on_page_markdown(markdown, **_):
    """Links are written to work in a clone, where the manual and the notebooks lie side by side."""
    markdown = re.sub(r"\]\(\.\./(notebooks/\w+)\.ipynb", r"](\1.md", markdown)
    return markdown.replace("](../docs/", "](../")


def as_markdown(output, stem, pictures):
    """One output of a cell. A picture is added to `pictures`, under the name that is linked."""
    data = {kind: "".join(lines) for kind, lines in output.get("data", {}).items()}
    if "image/png" in data:
        name = f"{stem}_{len(pictures) + 1}.png"
        pictures[name] = base64.b64decode(data["image/png"])
        return f"![The figure that the code above draws]({name})"
    if table := re.fullmatch(
        r'(?s)<div>.*?<table [^>]*"dataframe">(.*</table>)\s*</div>', data.get("text/html", "")
    ):
        return f"<table>{table[1]}"  # the theme styles only tables without a class
    text = data.get("text/plain") or "".join(output.get("text", ""))
    return f"```text\n{text.rstrip()}\n```"
