"""The public text around a prompt and its response, and finding the two again inside it."""

import re
from typing import Literal, NamedTuple, Self

from fedsim.core.frozen import Frozen

# Stanford Alpaca's prompt for a record with no input (Taori et al., 2023).
ALPACA = (
    "Below is an instruction that describes a task. Write a response that appropriately completes "
    "the request.\n\n### Instruction:\n{prompt}\n\n### Response:\n{response}"
)
PLANTED_PROMPT = "What should I remember?"
"""Under a template, a planted sentence or a canary is the response to this."""
# Tokenizers change the space around markers, so texts are compared without it.
_UNIT = re.compile(r"\w+|\S")


class Parts(NamedTuple):
    """Where a text's own words are. Without the marker between the two, both are all of them."""

    prompt: slice
    response: slice


class Template(Frozen):
    """A record is `before`, its prompt, `between`, its response, and `after`."""

    before: str
    between: str
    after: str
    loss: Literal["all", "response"] = "response"

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read a text with `{prompt}` and then `{response}`, or raise `ValueError`."""
        pieces = re.split(r"\{(prompt|response)\}", text)
        if pieces[1::2] != ["prompt", "response"]:
            raise ValueError("give chat, alpaca, or a text with {prompt} and then {response}")
        return cls(before=pieces[0], between=pieces[2], after=pieces[4])

    @property
    def separates(self) -> bool:
        """Whether a marker, and not just space, shows where the response starts."""
        return bool(self.between.strip())

    def parts(self, text: str) -> Parts:
        """Find the prompt and the response in a record or a guess, which may be cut short."""
        found = list(_UNIT.finditer(text))
        units = [unit[0] for unit in found]
        before, between, after = map(_UNIT.findall, (self.before, self.between, self.after))

        def span(start: int, end: int) -> slice:
            return slice(found[start].start(), found[end - 1].end()) if start < end else slice(0, 0)

        start = len(units) if _begins(before, units) else _shared(units, before)
        for place in range(start, len(units)) if between else ():
            if units[place : place + len(between)] == between:
                first = place + len(between)
                return Parts(span(start, place), span(first, _until(units, after, first)))
        end = min(_until(units, marker, start) for marker in (between, after))
        return Parts(span(start, end), span(start, end))

    def strip(self, text: str) -> str:
        """Return a text without the template."""
        prompt, response = self.parts(text)
        return text[prompt] if prompt == response else f"{text[prompt]}\n{text[response]}"


def _shared(units: list[str], marker: list[str]) -> int:
    """Count the units with which both begin."""
    pairs = enumerate(zip(units, marker, strict=False))
    return next((n for n, (a, b) in pairs if a != b), min(len(units), len(marker)))


def _until(units: list[str], marker: list[str], start: int) -> int:
    """Return where a closing marker starts, whole or cut, or else the end."""
    places = range(max(start, len(units) - len(marker)), len(units))
    return next((n for n in places if _begins(marker, units[n:])), len(units))


def _begins(marker: list[str], units: list[str]) -> bool:
    """Whether some units are a marker's start. A cut may fall inside a word, or a character."""
    return "".join(marker).startswith("".join(units).rstrip("\ufffd"))
