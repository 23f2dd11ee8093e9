"""A Hugging Face model on this machine."""

import copy
import hashlib
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from itertools import takewhile
from typing import Any, TypeAlias

import numpy as np
import torch
from jinja2 import TemplateError

from fedsim.core.errors import InputError
from fedsim.labs.llm.base import ChatModel, CutOff, Message, Prompt, without_system_turn
from fedsim.labs.llm.tree import ROOT, Tree
from fedsim.models.templating import render_chat

_Ids: TypeAlias = tuple[int, ...]
# New tokens in one tree. More would waste attention, and fewer would make writing slow.
_TO_CHOOSE, _TO_WRITE = 384, 1280


class LocalModel(ChatModel):
    """Decodes greedily, and gives exact probabilities."""

    def __init__(self, name: str, network: Any, tokenizer: Any) -> None:
        self._name, self._network, self._tokenizer = name, network, tokenizer
        _keep_logits_fine(network)
        self._tree = Tree(network)
        self._room = getattr(network.config, "max_position_embeddings", None) or float("inf")
        ends = network.generation_config.eos_token_id
        self._ends = {tokenizer.eos_token_id, *(ends if isinstance(ends, list) else [ends])}
        self._paths = cache(self._option_paths)

    @property
    def name(self) -> str:
        return self._name

    @cached_property
    def identity(self) -> str:
        digest = hashlib.sha256()
        for weight in self._network.parameters():
            digest.update(weight.detach().cpu().flatten().view(torch.uint8).numpy())
        return digest.hexdigest()

    def require_room(self, prompt: Prompt, *, max_tokens: int) -> None:
        self._fitting(self._start(prompt.messages) + self._encode(prompt.opening), max_tokens)

    def reply(self, prompts: Sequence[Prompt], *, max_tokens: int) -> list[str]:
        starts = [
            self._start(p.messages) + self._encode(self._lead(p) + p.opening) for p in prompts
        ]
        written: list[list[int]] = [[] for _ in prompts]
        for tips in self._trees([self._fitting(ids, max_tokens) for ids in starts], _TO_WRITE):
            while tips:
                tokens = self._tree.logits(list(tips.values())).argmax(1).tolist()
                for (index, node), token in zip(list(tips.items()), tokens, strict=True):
                    written[index].append(token)
                    if len(written[index]) == max_tokens or self._is_end(token):
                        del tips[index]
                    else:
                        tips[index] = self._tree.branch(node, token)
        texts = (self._tokenizer.decode(ids, skip_special_tokens=True) for ids in written)
        ended = (self._is_end(ids[-1]) for ids in written)
        return [text if end else CutOff(text) for text, end in zip(texts, ended, strict=True)]

    def choose(self, prompts: Sequence[Prompt], options: Sequence[str]) -> list[list[float]]:
        forks = [
            self._paths(self._lead(p, always=True) + p.opening, tuple(options)) for p in prompts
        ]
        starts = [
            self._fitting(self._start(prompt.messages) + stem, max(map(len, paths)))
            for prompt, (stem, paths) in zip(prompts, forks, strict=True)
        ]
        chances: list[list[float]] = [[] for _ in prompts]
        for tips in self._trees(starts, _TO_CHOOSE):
            before = {
                (index, path[:depth]): self._tree.follow(tip, path[:depth])
                for index, tip in tips.items()
                for path in forks[index][1]
                for depth in range(max(len(path), 1))
            }
            logits = self._tree.logits(list(before.values()))
            after = dict(zip(before, logits.log_softmax(1).numpy(), strict=True))
            for index in tips:
                paths = forks[index][1]
                scores = [sum(after[index, p[:d]][t] for d, t in enumerate(p)) for p in paths]
                chances[index] = _exclusive(paths, scores)
        return chances

    def _trees(self, starts: Sequence[_Ids], size: int) -> Iterator[dict[int, int]]:
        """Plant neighboring prompts together, and yield each one's last node by its index."""
        groups: list[list[int]] = []
        grown = size
        for index in sorted(range(len(starts)), key=starts.__getitem__):
            previous = starts[groups[-1][-1]] if groups else ()
            grown += len(starts[index]) - len(_shared([previous, starts[index]]))
            if grown > size:
                grown = 0
                groups.append([])
            groups[-1].append(index)
        for group in groups:
            self._tree.prune(_shared([starts[index][:-1] for index in group]))
            yield {index: self._tree.follow(ROOT, starts[index]) for index in group}

    def _option_paths(self, prefill: str, options: tuple[str, ...]) -> tuple[_Ids, list[_Ids]]:
        """Return the tokens that all options share, and each one's until it stands alone."""
        whole = [self._encode(prefill + option) for option in options]
        stem = _shared(whole)
        paths = [ids[len(stem) :] for ids in whole]
        uses = Counter(path[:end] for path in paths for end in range(len(path) + 1))
        ends = [sum(uses[path[:end]] > 1 for end in range(len(path))) for path in paths]
        return stem, [path[:end] for path, end in zip(paths, ends, strict=True)]

    def _start(self, messages: Sequence[Message]) -> _Ids:
        """Return the tokens up to where the answer begins."""
        if not messages:
            first = self._tokenizer.bos_token_id
            return () if first is None else (first,)
        if not self._tokenizer.chat_template:
            lines = [f"{role.capitalize()}: {content}" for role, content in messages]
            return tuple(self._tokenizer.encode("\n".join([*lines, "Assistant:"]), verbose=False))
        turns = [message._asdict() for message in messages]
        try:
            text = render_chat(
                self._tokenizer, turns, add_generation_prompt=True, enable_thinking=False
            )
        except TemplateError as error:
            if messages[0].role != "system":
                raise InputError(f"{self.name}: its chat template fails ({error}).") from error
            return self._start(without_system_turn(messages))
        return self._encode(text)

    def _lead(self, prompt: Prompt, *, always: bool = False) -> str:
        """Return the space after `Assistant:`, where there is no template and text follows."""
        follows = always or prompt.opening
        return " " if follows and prompt.messages and not self._tokenizer.chat_template else ""

    def _encode(self, text: str) -> _Ids:
        return tuple(self._tokenizer.encode(text, add_special_tokens=False, verbose=False))

    def _is_end(self, token: int) -> bool:
        """Without a chat template, a model would go on to write the next turn too."""
        plain = not self._tokenizer.chat_template
        return token in self._ends or (plain and "\n" in self._tokenizer.decode([token]))

    def _fitting(self, ids: _Ids, more: int) -> _Ids:
        if len(ids) + more > self._room:
            raise InputError(
                f"{self.name} reads {self._room:,} tokens, and a prompt with its answer needs "
                f"{len(ids) + more:,}. Use fewer shots, shorter texts or another model."
            )
        return ids


def _keep_logits_fine(network: Any) -> None:
    """In bfloat16, logits come in steps of about 0.1, which is all that may separate two rows."""
    if network.dtype == torch.float32:
        return
    head = network.get_output_embeddings()
    exact = copy.deepcopy(head).float()
    head.register_forward_hook(lambda _, inputs, logits: exact(inputs[0].float()))


def _shared(sequences: Sequence[_Ids]) -> _Ids:
    """Return the start that all have in common."""
    pairs = zip(min(sequences), max(sequences), strict=False)
    return tuple(first for first, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _exclusive(paths: Sequence[_Ids], scores: Sequence[float]) -> list[float]:
    """Normalize log-probabilities, after taking from `4` what belongs to `45`."""
    weights = np.exp(np.array(scores, float) - max(scores))
    places = {path: index for index, path in enumerate(paths)}
    for path in sorted(places, key=len, reverse=True):
        for end in range(len(path)):
            if path[:end] in places:
                weights[places[path[:end]]] -= weights[places[path]]
    weights = weights.clip(min=0)
    return (weights / weights.sum()).tolist()
