"""The text inside nested values, with each message of a conversation as one turn."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

from fedsim.core.errors import InputError
from fedsim.data.readers.columns import one_text

_DEEPEST = 32
# As OpenAI, Anthropic, Gemini, ShareGPT and OpenAssistant spell them.
_TEXT_KEYS = ("content", "text", "value", "message", "parts", "output")
_ROLE_KEYS = ("role", "from", "speaker", "author")
_CALL_KEYS = ("tool_calls", "function_call", "functionCall", "function")
_ARGUMENT_KEYS = ("arguments", "input", "args")
_ANSWERING = {"assistant", "gpt", "model", "bot", "chatbot", "ai", "function_call"}
_TOOLS = {"tool", "function", "observation", "ipython", "function_call_output"}
_ASKING = {"user", "human", "prompter", "system", "developer", *_TOOLS}


class Turn(str):
    """One message's text, and whether the assistant wrote it."""

    answers: bool

    @classmethod
    def of(cls, text: str, *, answers: bool) -> Self:
        """Mark a text."""
        turn = cls(text)
        turn.answers = answers
        return turn


def last_exchange(parts: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Return all before the assistant's last turn, and that turn. With no roles it is the last."""
    end = len(parts)
    while end and _answers(parts[end - 1]) is False:
        end -= 1
    if end < len(parts) and not (end and _answers(parts[end - 1])):  # nobody answered
        return parts, []
    start = max(end - 1, 0)
    while start and _answers(parts[start]) and _answers(parts[start - 1]):
        start -= 1
    return parts[:start], parts[start:end]


def _answers(part: str) -> bool | None:
    return part.answers if isinstance(part, Turn) else None


def texts(value: Any, depth: int = 0) -> Iterator[str]:
    """Yield a value's text. In a conversation that is each message's, without roles or numbers."""
    _require_shallow(depth)
    if isinstance(value, Mapping):
        yield from _message(value, depth)
    elif isinstance(value, list):
        for item in value:
            yield from texts(item, depth + 1)
    elif value is not None and (depth == 0 or type(value) is str):
        yield _spell(value)


def _message(fields: Mapping[str, Any], depth: int) -> Iterator[str]:
    """Yield a message as one text with its tool calls, or any other object's texts."""
    given = {key: value for key, value in fields.items() if value is not None}
    said = [given[key] for key in _TEXT_KEYS if key in given][:1]
    calls = [parsed(given[key]) for key in _CALL_KEYS if key in given]
    calls = [call for call in calls if isinstance(call, Mapping | list)]
    arguments = [given[key] for key in _ARGUMENT_KEYS if key in given][:1]
    role = next((str(given[key]).casefold() for key in (*_ROLE_KEYS, "type") if key in given), "")
    if "name" in given and arguments and not said:
        parts = [f"{given['name']}({_as_json(arguments[0], depth)})"]
    elif "functionResponse" in given or (role in _TOOLS and said and isinstance(said[0], Mapping)):
        parts = [_as_json(given.get("functionResponse") or said[0], depth)]
    elif calls or given.keys() & {"role", "type"} or given.keys() & _TEXT_KEYS[:-1]:
        if role and said and not isinstance(said[0], Mapping | list):  # even a number
            said = [_spell(said[0])]
        parts = list(texts([*said, *calls], depth))  # a picture has none
    else:
        parts = list(texts(list(given.values()), depth))
    if role not in _ANSWERING | _ASKING or given.get("type") == role == "function":
        yield from [one_text(parts)] if given.keys() & _ROLE_KEYS else parts
    elif text := one_text(parts):
        yield Turn.of(text, answers=role in _ANSWERING)


def parsed(value: Any) -> Any:
    """Return a list that was stored as JSON text, or else the value."""
    with suppress(ValueError, RecursionError):
        if isinstance(value, str) and value.startswith("["):
            return json.loads(value)
    return value


def _as_json(arguments: Any, depth: int) -> str:
    """Write a call's arguments alike, whether the file had them as text or as an object."""

    def plain(value: Any, depth: int) -> Any:
        _require_shallow(depth)
        if isinstance(value, Mapping):
            return {key: plain(item, depth + 1) for key, item in value.items() if item is not None}
        if isinstance(value, list):
            return [plain(item, depth + 1) for item in value]
        # The JSON reader gives a number as a subclass of str.
        return json.loads(value) if isinstance(value, str) and type(value) is not str else value

    if isinstance(arguments, str):
        return arguments
    return json.dumps(plain(arguments, depth), ensure_ascii=False, default=str)


def _require_shallow(depth: int) -> None:
    if depth > _DEEPEST:
        raise InputError(f"the text is nested more than {_DEEPEST} deep. Flatten it.")


def _spell(value: Any) -> str:
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            raise InputError("it holds bytes that are not UTF-8. Choose a text column.") from None
    return str(value).lower() if isinstance(value, bool) else str(value)
