"""Whether clients trained on a 4-bit base, which an adapter's files seldom say."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeAlias, get_args

import torch

from fedsim.attacks.base import BaseAttack, Observation
from fedsim.attacks.inversion.auto import Sequences
from fedsim.attacks.inversion.dager.attack import SpanCheck
from fedsim.attacks.toolkit.deadline import interrupted
from fedsim.core.config.schema import FourBit
from fedsim.core.results import Finding, Sentence
from fedsim.models.four_bit import round_base
from fedsim.models.load import clone
from fedsim.models.model import Example

Attempt: TypeAlias = Callable[[BaseAttack, Observation, float], Finding]
"""Runs an attack within some CPU seconds."""
_log = logging.getLogger("fedsim")
_FOUND = "The update fits a 4-bit base better, so that was attacked: --set quantize=%s."
_SAMPLE = 8  # sentences, each of which costs a backward pass for each rounding
_CLEARLY = 0.98  # of the mismatch under the base as it is


@dataclass
class _SharedTime:
    """Makes several attempts within one limit. `spent` is their CPU time on all threads."""

    attempt: Attempt
    seconds: float
    spent: float = 0

    @property
    def left(self) -> float:
        return max(self.seconds - self.spent / torch.get_num_threads(), 1e-3)

    def __call__(self, attack: BaseAttack, seen: Observation) -> Finding:
        found = self.attempt(attack, seen, self.left)
        self.spent += found.cpu_seconds
        return found


def attempt_on_any_base(
    attempt: Attempt, attack: BaseAttack, seen: Observation, seconds: float
) -> Finding:
    """Attack an adapter's update, and if nothing verifies, try the 4-bit bases in the time left."""
    act = _SharedTime(attempt, seconds)
    kind, base, probe = _choose_by_span_check(act, seen)
    if kind:
        _log.warning(_FOUND, kind)
    found = probe if _would_repeat(attack, probe) else act(attack, base)
    if found.status == "out_of_time" and not _sentences(found) and probe.guess:
        guess = probe.guess.model_copy(update={"status": "out_of_time", "note": found.remark})
        found = probe.model_copy(update={"guess": guess})
    elif not (kind or _verifies(found) or interrupted()) and act.left >= seconds / 4:
        found = _again_on_best_fit(act, attack, seen, found)
    return found.model_copy(update={"cpu_seconds": act.spent})


def _choose_by_span_check(
    act: _SharedTime, seen: Observation
) -> tuple[FourBit | None, Observation, Finding]:
    """Return a rounding, its base and the span check's finding there. It takes seconds."""
    kind, base, best = None, seen, act(SpanCheck(), seen)
    if best.guess and best.guess.tokens and not _verifies(best):
        least = _mismatch(seen, best) / 2
        for other_kind, other in _bases(seen):
            tried = act(SpanCheck(), other)
            if (mismatch := _mismatch(other, tried)) < least:
                least, kind, base, best = mismatch, other_kind, other, tried
            if _verifies(best) or interrupted():
                break
    return kind, base, best


def _would_repeat(attack: BaseAttack, probe: Finding) -> bool:
    """`sequences` starts with the span check, and ends there if all of its sentences verify."""
    whole = _verifies(probe) and all(sentence.verified for sentence in _sentences(probe))
    return attack == SpanCheck() or (type(attack) is Sequences and whole)


def _again_on_best_fit(
    act: _SharedTime, attack: BaseAttack, seen: Observation, found: Finding
) -> Finding:
    """Attack the base on which the unverified sentences clearly explain the update best, if any."""
    if not _sentences(found):
        return found
    kind, base = min(_bases(seen), key=lambda candidate: _mismatch(candidate[1], found))
    if _mismatch(base, found) < _CLEARLY * _mismatch(seen, found):
        again = act(attack, base)
        if _sentences(again):
            _log.warning(_FOUND, kind)
            return again
    return found


def _bases(seen: Observation) -> Iterator[tuple[FourBit, Observation]]:
    for kind in get_args(FourBit):
        round_base((model := clone(seen.model, share=True)).network, kind)
        yield kind, replace(seen, model=model, memo={})


def _sentences(finding: Finding) -> tuple[Sentence, ...]:
    return (finding.guess and finding.guess.sequences) or ()


def _verifies(finding: Finding) -> bool:
    return any(sentence.verified for sentence in _sentences(finding))


@torch.enable_grad()
def _mismatch(observation: Observation, finding: Finding) -> float:
    """Return one minus the cosine between the update and a step on a finding's sentences."""
    model, sample = observation.model, _sentences(finding)[:_SAMPLE]
    if not (batch := [Example(s.ids) for s in sample if len(s.ids) > 1]):
        return 1.0
    parameters = [model.network.get_parameter(name) for name in observation.update]
    gradients = torch.autograd.grad(
        model.losses(batch)[0].sum(), parameters, materialize_grads=True
    )
    ours, theirs = (
        torch.cat([t.flatten() for t in each]).double()
        for each in (gradients, observation.update.values())
    )
    return 1 + float(torch.cosine_similarity(ours, theirs, dim=0))
