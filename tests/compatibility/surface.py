"""Print what a release offers and its manual shows, a fact a line.

Run it at each release, and add the new lines to `released.txt`.
"""

import dataclasses
import inspect
import re
from pathlib import Path

from pydantic import BaseModel
from typer.main import get_command

import fedsim
from fedsim.cli import app

DOCS = Path(fedsim.__file__).parent.parent / "docs"
NOT_FOR_USERS = ("api.md", "development.md")  # the first lists every member that has a docstring


def call(name, function):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    yield f"{name} requires {[p.name for p in parameters if p.default is p.empty]}"
    for place, p in enumerate(parameters):
        yield f"{name}({place}: {p.name})" if p.kind < p.VAR_POSITIONAL else f"{name}({p.name}=)"


def python():
    """Every public name, member and argument, whether or not the manual shows it."""
    for name in fedsim.__all__:
        yield name
        thing = getattr(fedsim, name)
        if inspect.isfunction(thing):
            yield from call(name, thing)
            continue
        if issubclass(thing, BaseModel):
            yield from (f"{name}.{field}" for field in thing.model_fields)
        elif dataclasses.is_dataclass(thing) or issubclass(thing, tuple):
            yield from call(name, thing)
            yield from (f"{name}.{field}" for field in inspect.signature(thing).parameters)
        elif "__init__" in vars(thing):
            yield from call(name, thing.__init__)
        own = (parent for parent in thing.__mro__ if parent.__module__.startswith("fedsim"))
        for member in {member for parent in own for member in vars(parent)}:
            if not member.startswith(("_", "model_")):
                yield f"{name}.{member}"
                if inspect.isfunction(value := getattr(thing, member, None)):
                    yield from call(f"{name}.{member}", value)


def passages():
    """Each section's heading and code. A table's row about a public name stands alone."""
    row = re.compile(rf"^\| `(?:{'|'.join(fedsim.__all__)})\b.*", re.M)
    for page in (page for page in DOCS.glob("*.md") if page.name not in NOT_FOR_USERS):
        for section in re.split(r"^## ", page.read_text(encoding="utf-8"), flags=re.M):
            for passage in (row.sub("", section), *row.findall(section)):
                yield " ".join(re.findall(r"\A[\w ]+|```.*?```|`[^`]+`", passage, re.S))


def is_shown(fact, manual):
    """Whether a passage has all of a fact's names, or uses the member, as in `score.value`."""
    subject = fact.partition(" requires ")[0]
    patterns = [rf"\b{name}\b" for name in re.findall(r"[A-Za-z_]\w*", subject)]
    if constructor := re.match(r"([A-Z]\w*)(\(| requires )", fact):
        patterns.append(rf"\b{constructor[1]}\(")
    if "." in subject and re.search(rf"\b{re.escape(subject.lower())}\b", " ".join(manual)):
        return True
    return any(all(re.search(pattern, passage) for pattern in patterns) for passage in manual)


def commands(command, name):
    yield name
    for parameter in command.params:
        yield from (f"{name} {flag}" for flag in parameter.opts if flag.startswith("-"))
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    yield from (f"{name} argument {place}" for place in range(len(arguments)))
    for inner, subcommand in getattr(command, "commands", {}).items():
        yield from commands(subcommand, f"{name} {inner}")


def reference_pages():
    """Config keys, plug-ins and their options. Another test holds these pages to the code."""
    for page in ("config-reference.md", "plugin-reference.md"):
        section = ""
        for line in (DOCS / page).read_text(encoding="utf-8").splitlines():
            if line.startswith("#"):
                yield (section := line.strip("# ").replace("`", ""))
            elif key := re.match(r"\| `([^`]+)` \|", line):
                yield f"{section}: {key[1]}"


def facts(*, only_shown=False):
    names = set(python())
    if only_shown:
        manual = list(passages())
        names = {fact for fact in names if is_shown(fact, manual)}
    return sorted({*names, *commands(get_command(app), "fedsim"), *reference_pages()})


if __name__ == "__main__":
    print(*facts(only_shown=True), sep="\n")
