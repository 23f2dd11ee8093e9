"""What the labs ask of a model: to write, and to choose."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Literal, NamedTuple

ANSWER_TOKENS = 16
MORE_ROOM = 64
"""Further tokens for a reply that was cut off before it named an option."""
# Some chat templates open the thought for the model, and a limit may cut it off.
_THOUGHT = re.compile(r"\A\s*<think>(?!.*</think>).*|\A.*</think>\s*", re.DOTALL)


class Message(NamedTuple):
    """One turn of a conversation."""

    role: Literal["system", "user", "assistant"]
    content: str


class Prompt(NamedTuple):
    """A conversation that ends with the user's turn, and in `opening` the answer's prefill.

    With no messages, `opening` is plain text for the model to continue.
    """

    messages: tuple[Message, ...]
    opening: str = ""


class CutOff(str):
    """A reply that reached the limit on tokens before the model ended it."""


class ChatModel(ABC):
    """A model whose answer to a prompt depends on that prompt alone. Only `reply` is needed."""

    batch_size = 128
    """Answers to ask for before they are saved."""

    @property
    def name(self) -> str:
        """The name in reports."""
        return type(self).__name__

    @property
    def identity(self) -> str:
        """A text that changes when the answers would."""
        return self.name

    @abstractmethod
    def reply(self, prompts: Sequence[Prompt], *, max_tokens: int) -> list[str]:
        """Return the likeliest text after each prompt's prefill."""

    def choose(self, prompts: Sequence[Prompt], options: Sequence[str]) -> list[list[float]]:
        """Return how likely each option is to follow each prefill. All 0 means no answer."""
        choices = []
        for prompt, reply in zip(
            prompts, self.reply(prompts, max_tokens=ANSWER_TOKENS), strict=True
        ):
            named = first_named(without_thought(reply), options)
            if isinstance(reply, CutOff) and not any(named):
                (longer,) = self.reply([prompt], max_tokens=ANSWER_TOKENS + MORE_ROOM)
                named = first_named(without_thought(longer), options)
            choices.append(named)
        return choices

    def require_room(self, prompt: Prompt, *, max_tokens: int) -> None:  # noqa: B027
        """Raise `InputError` if the prompt is known to be too long."""


def without_thought(reply: str) -> str:
    """Return what a reasoning model says after its `<think>` block."""
    return _THOUGHT.sub("", reply, count=1)


def without_system_turn(messages: Sequence[Message]) -> list[Message]:
    """Put the system prompt into the user's first turn, for a model that has no such role."""
    system, first, *rest = messages
    return [Message("user", f"{system.content}\n\n{first.content}"), *rest]


def first_named(text: str, options: Sequence[str]) -> list[float]:
    """Give all the weight to the option that a text names first, as a whole word or number."""
    places = {}
    for index, option in enumerate(options):
        end = r"(?!\.?\d)" if option[-1:].isdigit() else r"(?!\w)"
        if found := re.search(rf"(?<!\w){re.escape(option)}{end}", text, re.IGNORECASE):
            places[index] = found.start(), -len(option), found[0] != option
    first = min(places, key=places.__getitem__, default=None)
    return [float(index == first) for index in range(len(options))]
