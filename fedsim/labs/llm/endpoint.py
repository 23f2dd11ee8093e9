"""A model behind an OpenAI-compatible `/chat/completions`."""

import logging
import math
import re
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from fedsim.core.errors import RunError
from fedsim.labs.llm.base import (
    ANSWER_TOKENS,
    MORE_ROOM,
    ChatModel,
    CutOff,
    Prompt,
    first_named,
    without_system_turn,
    without_thought,
)
from fedsim.labs.llm.http import ABOUT_ROLES, RequestRefused, Sender
from fedsim.labs.llm.settings import ChatModelConfig

T = TypeVar("T")
_log = logging.getLogger("fedsim")
_MANY_LOGPROBS, _FEW_LOGPROBS = 20, 5  # OpenAI's cap, and that of several other servers
_ROOM_TO_THINK = 0, 1024, 8192  # tokens, tried in turn
_ABOUT_A_CAP = re.compile(rf"top_logprobs|\b({_MANY_LOGPROBS}|{_FEW_LOGPROBS})\b")


class _Token(BaseModel):
    token: str
    logprob: float | None = None
    top_logprobs: list["_Token"] | None = None


class _Logprobs(BaseModel):
    content: list[_Token] | None = None


class _Said(BaseModel):
    content: str | None = None  # none if the model refuses


class _Choice(BaseModel):
    message: _Said
    finish_reason: str | None = None
    logprobs: _Logprobs | None = None


class Endpoint(ChatModel):
    """Asks at temperature 0. Without log-probabilities, it reads choices from the text."""

    def __init__(self, settings: ChatModelConfig) -> None:
        self._settings, self._sender = settings, Sender(settings)
        self._refused: set[str] = set()
        self._warned = False
        self.batch_size = 2 * settings.parallel

    @property
    def name(self) -> str:
        return self._settings.name

    @property
    def identity(self) -> str:
        return f"{self._settings.endpoint} {self.name}"

    def reply(self, prompts: Sequence[Prompt], *, max_tokens: int) -> list[str]:
        return self._each(lambda p: self._text(p, self._answer(p, max_tokens)), prompts)

    def choose(self, prompts: Sequence[Prompt], options: Sequence[str]) -> list[list[float]]:
        return self._each(lambda prompt: self._chances(prompt, options), prompts)

    def _chances(self, prompt: Prompt, options: Sequence[str]) -> list[float]:
        limits = ANSWER_TOKENS, ANSWER_TOKENS + MORE_ROOM
        for _, choice in _with_more_room(partial(self._answer, prompt, logprobs=True), limits):
            tokens = (choice.logprobs and choice.logprobs.content) or []
            if not tokens and choice.message.content and not self._warned:
                self._warned = True
                _log.warning("The endpoint gives no log-probabilities, so each answer is one vote.")
            weights, text = _weigh(tokens, options), self._text(prompt, choice)
            if sum(weights) < 0.5:  # it began with something else, and may name an option later
                weights = named if any(named := first_named(text, options)) else weights
            if any(weights) or not isinstance(text, CutOff):
                break
        return [weight / (sum(weights) or 1) for weight in weights]

    def _answer(self, prompt: Prompt, max_tokens: int, *, logprobs: bool = False) -> _Choice:
        """Ask again with more room while a model spends all of it on thinking."""
        limits = [max_tokens + more for more in _ROOM_TO_THINK]
        for limit, choice in _with_more_room(partial(self._ask, prompt, logprobs=logprobs), limits):
            if choice.finish_reason != "length" or without_thought(choice.message.content or ""):
                return choice
            spent = limit + self._settings.spare_tokens
        raise RunError(
            f"{self.name} gave an empty reply, cut off at {spent:,} tokens. It seems to spend them "
            "on reasoning: raise the model's spare_tokens, or switch its reasoning off."
        )

    def _each(self, ask: Callable[[Prompt], T], prompts: Sequence[Prompt]) -> list[T]:
        with ThreadPoolExecutor(self._settings.parallel) as pool, self._sender.until_failure():
            return list(pool.map(ask, prompts))

    def _text(self, prompt: Prompt, choice: _Choice) -> str:
        """Return what follows the prefill, which models tend to repeat."""
        text = self._sender.redact(choice.message.content or "", answer=True)
        text = without_thought(text).lstrip().removeprefix(prompt.opening.strip())
        return CutOff(text) if choice.finish_reason == "length" else text

    def _ask(self, prompt: Prompt, max_tokens: int, *, logprobs: bool = False) -> _Choice:
        while True:
            request = self._request(prompt, max_tokens, logprobs=logprobs)
            try:
                return _first(self._sender.post(request))
            except RequestRefused as error:
                if not (named := _refused_parts(request, str(error))):
                    raise
                self._refused |= named

    def _request(self, prompt: Prompt, max_tokens: int, *, logprobs: bool) -> dict[str, Any]:
        """Ask for what is wanted, less what the endpoint has refused."""
        refused, turns = self._refused, list(prompt.messages)
        if "system" in refused and turns[0].role == "system":
            turns = without_system_turn(turns)
        messages = [turn._asdict() for turn in turns]
        if prompt.opening:  # the protocol cannot begin an answer for the model
            messages[-1]["content"] += (
                f"\n\nYour answer begins as follows. Write only what comes next.\n{prompt.opening}"
            )
        limit = "max_completion_tokens" if "max_tokens" in refused else "max_tokens"
        request: dict[str, Any] = {"model": self.name, "messages": messages}
        request[limit] = max_tokens + self._settings.spare_tokens
        if "temperature" not in refused:
            request["temperature"] = 0
        if logprobs and "logprobs" not in refused:
            most = _FEW_LOGPROBS if "top_logprobs" in refused else _MANY_LOGPROBS
            request |= {"logprobs": True, "top_logprobs": most}
        return request


def _with_more_room(
    ask: Callable[[int], _Choice], limits: Sequence[int]
) -> Iterator[tuple[int, _Choice]]:
    """Yield each limit on tokens with its answer, until the endpoint refuses a larger one."""
    yield limits[0], ask(limits[0])
    with suppress(RequestRefused):
        yield from ((limit, ask(limit)) for limit in limits[1:])


def _refused_parts(request: dict[str, Any], reason: str) -> set[str]:
    """Return the parts of a request that a refusal names, and that it can do without."""
    named: set[str] = {
        key for key in ("max_tokens", "temperature") if key in request and key in reason
    }
    if "logprobs" in request and "logprobs" in reason:
        capped = request["top_logprobs"] > _FEW_LOGPROBS and _ABOUT_A_CAP.search(reason)
        named.add("top_logprobs" if capped else "logprobs")
    if request["messages"][0]["role"] == "system" and ABOUT_ROLES.search(reason):
        named.add("system")
    return named


def _first(answer: Any) -> _Choice:
    try:
        return _Choice.model_validate(answer["choices"][0])
    except (ValidationError, LookupError, TypeError):
        raise RunError("The endpoint's answer is no chat completion. Check its address.") from None


def _weigh(tokens: Sequence[_Token], options: Sequence[str]) -> list[float]:
    """Follow the written tokens, and credit each alternative to the options that it could begin."""
    weights, written, reach = [0.0] * len(options), "", 1.0

    def open_(text: str) -> list[int]:
        text = text.lstrip(" \n*\"'").casefold()
        return [i for i, option in enumerate(options) if option.casefold().startswith(text)]

    def credit(text: str, chance: float) -> None:
        indices = open_(text) or [i for i, named in enumerate(first_named(text, options)) if named]
        for index in indices if text.strip(" \n*\"'") else ():
            weights[index] += chance / len(indices)

    for step in tokens:
        for other in step.top_logprobs or ():
            if other.token != step.token:
                credit(written + other.token, reach * _chance(other))
        written, reach = written + step.token, reach * _chance(step)
        if not open_(written):  # past an option's end, or "I cannot" where "Interested" could be
            break
    if any(named := first_named(written, options)):
        weights[named.index(1.0)] += reach
    else:
        credit(written, reach)
    return weights


def _chance(token: _Token) -> float:
    """OpenAI writes −9999 for an unlikely token, and some servers null."""
    known = token.logprob is not None and not math.isnan(token.logprob)
    return math.exp(min(token.logprob or 0.0, 0.0)) if known else 0.0
