"""Capture the flag: a recorded round for each student, with a secret that only its update holds."""

import secrets
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal, TypeAlias
from unicodedata import normalize

import numpy as np
import regex
from pydantic import ValidationError

from fedsim.core.errors import InputError
from fedsim.core.frozen import Frozen
from fedsim.core.io import make_private_folder, write_text
from fedsim.core.synthetic_text import CODE_PARTS, WORDS
from fedsim.core.update import read_arrays, write_arrays
from fedsim.runs.contents import write_contents

Level: TypeAlias = Literal["update", "sum", "dropout", "shifted"]
Result: TypeAlias = Literal[
    "right", "wrong", "another's flag", "no answer", "several answers", "not in the class"
]

_LEVELS: dict[Level, dict[str, Any]] = {
    "update": {"clients": {"count": 1}},
    "sum": {"defenses": ["secure_aggregation"], "eavesdrop": {"clients": []}},
    "dropout": {"clients": {"count": 1, "batch_size": 1}, "model": {"dropout": 0.1}},
    "shifted": {
        "model": {"tied": False},
        "clients": {"count": 1, "batch_size": 1, "frozen": ["head", "*.h.*", "*.ln_f.*"]},
    },
}
_BRIEF = """\
This folder is all that a server saw of one round of federated training.
One of the private sentences begins "The code is". Hand in the rest of it.

The model is fedsim.load_model("tiny"). The update is in server/updates/round-0001,
beside the weights that the round started from. The settings are in server/config.json.
"""
_SHIFTED = """
This client trained only its two embedding tables, on that one sentence. It then tried a defense
of its own: it moved every row of the token table's update down by a secret number of places,
with the last rows wrapping round to the top.
"""
_NO_LETTER = regex.compile(r"[^\p{L}\p{M}\p{N}]+")
_TOKEN_TABLE = "transformer.wte.weight"


class AnswerKey(Frozen):
    """The instructor's answers: each student's flag, and their folder under `handouts/`."""

    format_version: Literal[1] = 1
    flags: dict[str, str]
    folders: dict[str, str]


def make(
    students: Sequence[str], out: Path, *, level: Level, on_student: Callable[[str], None]
) -> AnswerKey:
    """Write `out/handouts/NAME` for each student, and `out/key.json`."""
    from fedsim.experiments.run import run
    from fedsim.runs.paths import require_unused

    students = [student for student in students if _plain(student)]  # as a row of dashes
    seen: set[str] = set()
    for student in students:
        if _plain(student) in seen:
            raise InputError(f"Two students are called '{student}'. Tell them apart in the list.")
        seen.add(_plain(student))
    require_unused(out)
    make_private_folder(out)
    slugs = (_NO_LETTER.sub("-", normalize("NFC", student)).strip("-")[:40] for student in students)
    key = AnswerKey(
        flags={student: _flag() for student in students},
        folders={s: f"{n:03}-{slug}" for n, (s, slug) in enumerate(zip(students, slugs), 1)},  # noqa: B905
    )
    write_text(out / "key.json", key.model_dump_json(indent=2))  # first, so no handout lacks it
    for student, flag in key.flags.items():
        on_student(student)
        # Students have this source, so the seed must be one that they cannot try.
        config = {"seed": secrets.randbits(63), "rounds": 1, "attacks": []} | _LEVELS[level]
        config["data"] = {"max_records": 40, "plant": [f"The code is {flag}."]}
        with TemporaryDirectory(dir=out) as scratch:
            done, handout = run(config, out=scratch), out / "handouts" / key.folders[student]
            handout.mkdir(parents=True)
            for part in (done.server.folder, done.path / "manifest.json"):
                part.rename(handout / part.name)
        if level == "shifted":
            _shift_rows(handout)
        write_text(handout / "README.txt", _BRIEF + (_SHIFTED if level == "shifted" else ""))
        write_contents(handout)
    return key


def _shift_rows(handout: Path) -> None:
    """No built-in attack undoes this, so the level needs the student's own code."""
    (path,) = handout.glob("server/updates/*/client-0.safetensors")
    update = read_arrays(path)
    places = 1 + secrets.randbelow(len(update[_TOKEN_TABLE]) - 1)
    write_arrays(path, update | {_TOKEN_TABLE: np.roll(update[_TOKEN_TABLE], places, axis=0)})


def check(folder: Path, answers: Iterable[tuple[str, str]]) -> dict[str, Result]:
    """Mark each student, and then list the names that are nobody's.

    Each answer follows the student's name, or their folder's.
    """
    try:
        key = AnswerKey.model_validate_json((folder / "key.json").read_bytes())
    except (OSError, ValidationError):
        raise InputError(f"{folder}: has no key.json. Give the --out of fedsim ctf make.") from None
    names = {_plain(alias): name for name in key.flags for alias in (key.folders[name], name)}
    given: dict[str, set[str]] = {student: set() for student in key.flags}
    strangers: dict[str, Result] = {}
    for name, answer in ((name, answer) for name, answer in answers if answer):
        if student := names.get(_plain(name)):
            given[student].add(_plain(answer).removeprefix("thecodeis"))
        else:
            strangers[name] = "not in the class"
    flags = {student: _plain(flag) for student, flag in key.flags.items()}

    def mark(student: str, tried: set[str]) -> Result:
        if len(tried) != 1:
            return "several answers" if tried else "no answer"
        if flags[student] in tried:
            return "right"
        return "another's flag" if tried & {*flags.values()} else "wrong"

    return {student: mark(student, tried) for student, tried in given.items()} | strangers


def _flag() -> str:
    words = " ".join(secrets.choice(WORDS[slot]) for slot in ("colour", "animal"))
    return words + "".join(secrets.SystemRandom().sample(CODE_PARTS, 4))


def _plain(text: str) -> str:
    """Forget case, spacing, punctuation and how an accent is encoded, but keep every mark."""
    return _NO_LETTER.sub("", normalize("NFKC", normalize("NFKD", text).casefold()))
