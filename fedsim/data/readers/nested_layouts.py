"""Two data sets' JSON, which nests its records too deeply for a column's name to reach."""

from typing import Any

from fedsim.core.errors import InputError
from fedsim.data.readers.base import Request

_LEAF_PADDING = ("<PAD>", "<BOS>", "<EOS>")
_SENT140_FIELDS = 5  # id, date, query, user and text


def leaf_rows(value: dict[str, Any], request: Request) -> list[dict[str, Any]] | None:
    """Return LEAF's samples as `user`, `x` and `y`, with each user as a client."""
    if "users" not in value or not isinstance(users := value.get("user_data"), dict):
        return None
    outer = [key for (key, _), name in request.columns.items() if str(name).split(".")[0] in value]
    outer += [] if request.settings.part in (None, "user_data") else ["part"]
    if outer:
        raise InputError(f"this is LEAF's layout, which is read by itself. Remove data.{outer[0]}.")
    request.applies.add("part")
    rows = []
    for user, samples in users.items():
        xs = samples.get("x") if isinstance(samples, dict) else None
        ys = samples.get("y", [None] * len(xs)) if isinstance(xs, list) else None
        if not (isinstance(xs, list) and isinstance(ys, list) and len(xs) == len(ys)):
            raise InputError(
                f"the user '{user[:40]}' needs lists x and y of one length, as in LEAF."
            )
        rows += [{"user": user, "x": _leaf_text(x), "y": y} for x, y in zip(xs, ys, strict=True)]
    # In Shakespeare and Reddit, y is what comes next, and no class.
    # The reader gives a number as a subclass of str.
    classes = all(isinstance(y := row["y"], str) and type(y) is not str for row in rows)
    _default(request, {"text": "x", "client": "user"} | ({"label": "y"} if classes else {}), "LEAF")
    return rows


def _leaf_text(x: Any) -> Any:
    if not isinstance(x, list):
        return x
    if all(isinstance(window, list) for window in x):  # Reddit's padded windows of words
        return " ".join(str(word) for window in x for word in window if word not in _LEAF_PADDING)
    return x[-1] if len(x) == _SENT140_FIELDS else x


def squad_rows(value: dict[str, Any], request: Request) -> list[dict[str, Any]] | None:
    """Return SQuAD's paragraphs, or its questions if their columns are wanted."""
    named = {str(column).partition(".")[0].casefold() for column in request.columns.values()}
    try:
        paragraphs: list[Any] = [
            (a, p["context"], p["qas"]) for a in value["data"] for p in a["paragraphs"]
        ]
        if not paragraphs or "paragraphs" in named or request.settings.text == "title":
            return None
        asked = request.settings.instructs or named - {"title", "context"}
        unasked: list[Any] = [{"question": ""}]
        rows = [
            {"title": article.get("title"), "context": context, "question": qa["question"]}
            | {"answer": next((answer["text"] for answer in qa.get("answers", ())), "")}
            for article, context, qas in paragraphs
            for qa in (qas if asked else unasked)
        ]
    except (KeyError, TypeError, AttributeError):
        return None
    text = ("context", "question", "answer") if request.settings.instructs else "context"
    _default(request, {"text": text}, "SQuAD")
    return rows


def _default(request: Request, columns: dict[str, Any], layout: str) -> None:
    """Use a layout's columns where the user named none, and say so."""
    given = {key for key, _ in request.columns}
    if unset := {key: column for key, column in columns.items() if key not in given}:
        request.settings = request.settings.model_copy(update=unset)
        taken = ", ".join(f"data.{key} is {column}" for key, column in unset.items())
        request.notes.append(f"This is {layout}'s layout, so {taken}.")
