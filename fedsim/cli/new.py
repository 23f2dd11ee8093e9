"""`fedsim new`."""

import keyword
import re
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

import typer

from fedsim.cli.console import say, say_path
from fedsim.core.errors import InputError
from fedsim.core.io import write_new

StarterKind = Literal["attack", "defense", "strategy", "adversary"]


def new(
    kind: Annotated[StarterKind, typer.Argument(help="The kind of plug-in.")],
    name: Annotated[str, typer.Argument(help="Such as my_attack.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")] = Path(),
) -> None:
    """Write a plug-in, a config and a test, all of which run as they are."""
    from jinja2 import Environment, PackageLoader

    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_-]{0,60}", name):
        raise InputError(
            f"'{name}' cannot name a class. Use letters, digits and _, as in my_{kind}."
        )
    cls = "".join(word[:1].upper() + word[1:] for word in re.split("[_-]", name))
    name = name.replace("-", "_")
    loader = PackageLoader("fedsim.cli", "new_plugin")
    templates = Environment(loader=loader, trim_blocks=True, keep_trailing_newline=True)
    starter, _, _ = loader.get_source(templates, f"{kind}.py.jinja")
    clash = keyword.iskeyword(cls) or re.search(rf"import .*\b{cls}\b|^{cls} =", starter, re.M)
    if clash or (not (out / f"{name}.py").exists() and find_spec(name)):
        raise InputError(f"'{name}' would hide another module or class. Try my_{name}.")

    names = {
        f"{name}.py": f"{kind}.py",
        f"{name}.yaml": "config.yaml",
        f"test_{name}.py": "test.py",
    }
    values = {"kind": kind, "name": name, "cls": cls}
    files = {
        out / file: templates.get_template(f"{template}.jinja").render(values).encode()
        for file, template in names.items()
    }
    write_new(files)
    _, config, test = files
    for path in files:
        say_path("Wrote", path)
    say()
    say_path("Run it with", f"fedsim run {config}")
    say_path("Test it with", f"pytest {test}")
