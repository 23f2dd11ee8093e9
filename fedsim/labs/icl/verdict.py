"""Where a method's score comes from.

A model that ignores the private labels answers a task and its reverse alike. Its answers then fit
the other variant's labels just as well as their own, and with two labels its mean is one half.
"""

import math
from typing import Literal, NamedTuple

from fedsim.evaluation.scoring.roc import Rate
from fedsim.labs.icl.results import NON_PRIVATE, ZERO_SHOT, TaskResults, pooled

HEADLINES = {
    "learned": "It learned from the private examples",
    "prior": "Its score comes from what the model already knew",
    "cannot": "This model cannot learn the task, even without DP",
    "lost": "The model can learn the task, but not through this method",
    "unanswered": "Too many replies name no label to tell whether it learned",
}


class MethodVerdict(NamedTuple):
    """A finding, and the figures behind it."""

    kind: Literal["learned", "prior", "cannot", "lost", "unanswered"]
    reason: str

    @property
    def headline(self) -> str:
        """The finding in words."""
        return HEADLINES[self.kind]


class Evidence(NamedTuple):
    """A method's best accuracy where prior knowledge cannot help, and what it must beat."""

    rate: Rate
    bar: float
    where: str
    unanswered: float

    @property
    def learned(self) -> bool:
        """Whether the whole interval is above the bar."""
        return self.rate.low > self.bar

    @property
    def open(self) -> bool:
        """Whether the missing answers could change that. Each right one raises the bar by half."""
        return not self.learned and self.rate.low + self.unanswered / 2 > self.bar

    def __str__(self) -> str:
        value, low, high = self.rate
        return f"{value:.2f} [{low:.2f}, {high:.2f}] {self.where}, against {self.bar:.2f}"


def evidence(task: TaskResults, method: str) -> Evidence | None:
    """Return the best setting's. Its interval is widened for the number that were tried."""
    pair, over = [task.variants[0], "reversed"], "over the task and its reverse"
    if "reversed" not in task.variants:
        pair, over = ["pseudonym", "pseudonym_reversed"], "over the pseudonyms and their reverse"
    settings, found = _private_settings(task, method), []
    for _, epsilon, shots in settings:
        cells = [cell for v in pair if (cell := task.find(v, method, epsilon, shots))]
        if len(cells) == len(pair):
            where = over + (f" at ε = {epsilon:g}".replace("inf", "∞") if epsilon else "")
            where += f" with {shots} shot{'s' * (shots > 1)}" if shots else ""
            bar = sum(c.right + c.crossed for c in cells) / 2 / sum(c.rows for c in cells)
            missing = sum(c.unanswered for c in cells) / sum(c.rows for c in cells)
            found.append(Evidence(pooled(cells, 1 - 0.05 / len(settings)), bar, where, missing))
    return max(found, key=lambda e: e.rate.low - e.bar, default=None)


def judge(task: TaskResults, method: str) -> MethodVerdict | None:
    """Return a method's verdict, or None if the run stopped too early for one."""
    own, without_dp = evidence(task, method), evidence(task, NON_PRIVATE)
    if own is None or without_dp is None:
        return None
    reason = f"At best it scores {own}."
    if own.learned:
        return MethodVerdict("learned", reason)
    if silent := next((each for each in (own, without_dp) if each.open), None):
        advice = "Use a model that follows the instruction, or one that gives log-probabilities."
        return MethodVerdict("unanswered", f"{silent.unanswered:.0%} of them name none. {advice}")
    chance, settings = 1 / len(task.labels), _private_settings(task, method)
    for variant in task.variants:
        cells = [cell for setting in settings if (cell := task.find(variant, *setting))]
        blind = task.find(variant, ZERO_SHOT)
        rates = [pooled([cell], 1 - 0.05 / len(cells)) for cell in cells]
        best = max(rates, key=lambda rate: rate.low, default=None)
        if not (best and blind and blind.accuracy.value > chance + 0.1):
            continue
        # A task with a handful of distinct prompts never gets a narrow interval.
        if best.low > chance or min(best.value, blind.accuracy.value) >= 0.9:
            known = (
                f"On the {variant.replace('_', ' ')} task it reaches {best.value:.2f}, and the "
                f"model {blind.accuracy.value:.2f} with no examples."
            )
            return MethodVerdict("prior", f"{known} {reason}")
    return MethodVerdict("lost" if without_dp.learned else "cannot", reason)


def _private_settings(task: TaskResults, method: str) -> list[tuple[str, float | None, int]]:
    """Leave out ε = ∞, unless nothing else was tried."""
    settings = task.settings(method)
    return [setting for setting in settings if setting[1] != math.inf] or settings
