"""Write the reference pages and the catalog. Run it after changing a setting or a plug-in."""

import ast
import json
import re
from collections.abc import Iterator
from pathlib import Path

import fedsim
from fedsim.attacks import toolkit
from fedsim.cli.describe_plugins import describe, options
from fedsim.core.catalog import Option, PluginInfo
from fedsim.core.config.schema import Config
from fedsim.core.registry import BUILT_IN
from fedsim.labs.dialogue.config import DialogueConfig
from fedsim.labs.diffusion.config import DiffusionConfig
from fedsim.labs.icl.config import IclConfig, TaskConfig
from fedsim.labs.llm.settings import ChatModelConfig

_MADE = "<!-- Written by docs/generate.py from the code. -->"
_CITATION = re.compile(
    r'((?:[A-Z][\w-]+(?:, | and | )|de |y )*[A-Z][\w-]+(?: et al\.?)?), "([^"]+)", ([^"]+?), '
    r"(https://\S*[^\s.])"
)


def table(rows: list[Option], heading: str) -> Iterator[str]:
    yield from (f"| {heading} | Default | Meaning |", "|---|---|---|")
    for name, default, about in rows:
        shown = default if default in ("unset", "required") else f"`{default}`"
        yield f"| `{name}` | {shown} | {about or 'As in Flower.'} |"
    yield ""


def config_page() -> Iterator[str]:
    yield from ("# Config reference", "", _MADE, "")
    yield "[Configuration](configuration.md) explains the file, and `--set`. The default shown for"
    yield "`clients.lr` is that of the default model and optimizer:"
    yield from ("[others get their own](configuration.md#the-learning-rate).", "")
    yield from table(list(options(Config)), "Key")
    labs = {
        "fedsim icl": [*options(IclConfig), *options(TaskConfig, "tasks[].")],
        "fedsim dialogue": [*options(DialogueConfig)],
        "fedsim diffusion": [*options(DiffusionConfig)],
        "A lab's model": [*options(ChatModelConfig)],
    }
    for heading, rows in labs.items():
        yield from (f"## {heading}", "")
        yield from table([row for row in rows if not row.name.startswith("model.")], "Key")


def catalog() -> dict[str, list[PluginInfo]]:
    return {kind: [describe(kind, name) for name in names] for kind, names in BUILT_IN.items()}


def catalog_file() -> Iterator[str]:
    """JSON with a line for each plug-in."""
    kinds = (
        f'"{kind}": [\n' + ",\n".join(json.dumps(i, ensure_ascii=False) for i in infos) + "\n]"
        for kind, infos in catalog().items()
    )
    yield from ("{" + ",\n".join(kinds) + "}", "")


def plugin_page() -> Iterator[str]:
    yield from ("# Plug-in reference", "", _MADE, "")
    yield from ("`fedsim list` shows these, and any that you have installed.", "")
    for kind, entries in catalog().items():
        yield from (f"## {kind.capitalize()}", "") if entries else ()
        for entry in entries:
            yield from (f"### `{entry.name}`", "", entry.about, "")
            yield from table(entry.options, "Option") if entry.options else ()


def api_page() -> Iterator[str]:
    yield from ("# Python reference", "", _MADE, "")
    yield "On the manual's site, each name below shows its docstrings. Elsewhere, use `help`."
    yield from ("[Commands](commands.md#python) says which members are kept stable.", "")
    for module in fedsim, toolkit:
        for name in module.__all__:
            yield from (f"::: {module.__name__}.{name}", "")


def bibliography_page() -> Iterator[str]:
    """Every paper that a module's opening docstring cites."""
    package, papers = Path(fedsim.__file__).parent, {}
    for path in sorted(package.rglob("*.py")):
        docstring = ast.get_docstring(ast.parse(path.read_text(encoding="utf-8"))) or ""
        for authors, title, venue, link in _CITATION.findall(" ".join(docstring.split())):
            entry = f"{authors.removeprefix('After ').rstrip('.')}. [{title}]({link}). {venue}."
            papers.setdefault(link, [entry]).append(f"`{path.relative_to(package).as_posix()}`")
    yield from ("# Bibliography", "", _MADE, "")
    yield from ("Each file in `fedsim/` says how it differs from its paper.", "")
    yield from ("| Paper | Used in |", "|---|---|")
    yield from (f"| {entry} | {', '.join(files)} |" for entry, *files in sorted(papers.values()))
    yield ""


def pages() -> dict[str, str]:
    """Return each page's text by its file name."""
    made = {"config-reference.md": config_page(), "plugin-reference.md": plugin_page()}
    made |= {"api.md": api_page(), "bibliography.md": bibliography_page()}
    made["../fedsim/core/catalog.json"] = catalog_file()
    return {name: "\n".join(lines) for name, lines in made.items()}


if __name__ == "__main__":
    for name, text in pages().items():
        (Path(__file__).parent / name).write_text(text, encoding="utf-8", newline="\n")
