"""YAML as people write it, read without surprises and within limits."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import yaml

from fedsim.core.charset import decode
from fedsim.core.errors import InputError, blaming

_MOST_BYTES, _MOST_VALUES, _DEEPEST = 2**20, 100_000, 32
_INTEGER, _FLOAT = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"
_WINDOWS_PATH = re.compile(r'"[^"\s]*\\[^"]*\.[a-z]\w*(:\w+)?"|"[A-Za-z]:\\[^"]*"')


class _Loader(yaml.SafeLoader):
    """Refuses repeated keys, reads `1e-5` as a number, and `010` and `1:30` as no other number."""

    yaml_implicit_resolvers = {
        start: [r for r in rules if r[0] not in (_INTEGER, _FLOAT, "tag:yaml.org,2002:timestamp")]
        for start, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in seen:
                problem = f"the key '{key.value}' appears twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


# A number with leading zeros stays text, which a numeric key then reads as a decimal.
_Loader.add_implicit_resolver(_INTEGER, re.compile(r"^[-+]?(0|[1-9][\d_]*)$"), [*"-+0123456789"])
_Loader.add_implicit_resolver(
    _FLOAT,
    re.compile(r"^[-+]?((\d+\.\d*|\.\d+)([eE][-+]?\d+)?|\d+[eE][-+]?\d+|\.inf|\.nan)$"),
    [*"-+.0123456789"],
)


def read_yaml(path: Path) -> dict[str, Any]:
    """Return a file's keys and values."""
    try:
        with path.open("rb") as file:
            raw = file.read(_MOST_BYTES + 1)
    except OSError as error:
        hint = "`fedsim configs` lists the shipped ones."
        raise InputError(f"{path}: {error.strerror}. Give a YAML config's path. {hint}") from None
    if len(raw) > _MOST_BYTES:
        raise InputError(f"{path}: a config has at most 1 MiB. Put records in data.source.")
    with blaming(path):
        text, _ = decode(raw, fix="Save it as UTF-8.")
    values = parse_yaml(text, str(path))
    if values is not None and not isinstance(values, dict):
        raise InputError(f"{path}: a config holds keys and values, such as 'rounds: 3'.")
    return values or {}


def parse_yaml(text: str, origin: str) -> Any:
    """Return the value of some YAML. `origin` starts any error's message."""
    # In double quotes, the \n of "data\notes.csv" would be a line end.
    text = _WINDOWS_PATH.sub(lambda path: re.sub(r"\\\\?", r"\\\\", path[0]), text)
    try:
        _check_size(text)
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        fix = "Indent with spaces" if "'\\t'" in str(error.problem) else "Correct the YAML there"
        if re.search(r"(^ *|:)\xa0", text, re.MULTILINE):  # as pasted from a web page
            fix = "Replace the no-break spaces by plain ones"
        raise InputError(f"{origin}{line}: {error.problem}. {fix}.") from None
    except (yaml.YAMLError, ValueError) as error:
        cause = str(error).partition("\n")[0]
        raise InputError(f"{origin}: not readable as YAML ({cause}).") from None


def _check_size(text: str) -> None:
    """Count values as if aliases were written out, before anything is built."""
    count, deepest, sizes = 0, 0, dict[str, tuple[int, int]]()
    opened: list[tuple[str | None, int]] = []
    for event in yaml.parse(text, _Loader):
        problem = ""
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, start = opened.pop()
            sizes[anchor or ""] = count - start, deepest - len(opened)
        size, depth = 1, 0
        if isinstance(event, yaml.AliasEvent):
            size, depth = sizes.get(event.anchor or "", (1, 0))
            if any(anchor == event.anchor for anchor, _ in opened):
                problem = "a value contains itself"
        count, deepest = count + size, max(deepest, len(opened) + depth)
        if deepest > _DEEPEST or count > _MOST_VALUES:
            problem = f"a config has at most {_DEEPEST} levels and {_MOST_VALUES:,} values"
        if problem:
            raise yaml.MarkedYAMLError(problem=problem, problem_mark=event.start_mark)  # type: ignore[arg-type]
