"""The loop of every sparse recovery: pass after pass, until one of the stopping rules holds."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeVar

from fedsim.attacks.inversion.sparse.presets import Stopping
from fedsim.attacks.toolkit.deadline import Deadline, offer
from fedsim.attacks.toolkit.prefix_tree import TokenIds
from fedsim.core.results import Guess


@dataclass(frozen=True, kw_only=True)
class State:
    """What a search knows between two passes. Each dictionary's search adds its own fields.

    Attributes:
        stopping: When to stop.
        records: The current guesses.
        unexplained: The share of the whitened update's energy that they leave.
        best: The guesses of the pass that left least.
        least: That pass's share.
        passes: How many passes have been made.
        stalls: How many in a row have hardly lowered `least`.
        exhausted: Whether another pass would have nothing new to try.
    """

    stopping: Stopping
    records: Sequence[TokenIds] = ()
    unexplained: float = 1.0
    best: Sequence[TokenIds] = ()
    least: float = 1.0
    passes: int = 0
    stalls: int = 0
    exhausted: bool = False

    @property
    def explained(self) -> bool:
        """Whether the best guesses leave only rounding."""
        return self.least < self.stopping.explained

    @property
    def finished(self) -> bool:
        return self.explained or self.exhausted or self.stalls >= self.stopping.patience

    def restarted(self) -> Self:
        """Return the state with no records, and no pass counted."""
        return replace(self, **vars(State(stopping=self.stopping)))

    def counted(self) -> Self:
        """Return the state with one more pass counted, which ended at `records`."""
        # While little is explained, progress is measured against that little.
        enough = self.stopping.progress * min(self.least, 10 * (1 - self.least))
        stalls = 0 if self.unexplained < self.least - enough else self.stalls + 1
        state = replace(self, passes=self.passes + 1, stalls=stalls)
        if self.unexplained < self.least:
            return replace(state, best=self.records, least=self.unexplained)
        return state


S = TypeVar("S", bound=State)


def run_passes(
    one_pass: Callable[[S, Deadline], S],
    state: S,
    *,
    most: int,
    deadline: Deadline,
    answer: Callable[[Sequence[TokenIds]], Guess],
) -> S:
    """Return the state after the last pass.

    Args:
        one_pass: From a state to the next, which it has `counted`.
        state: The first.
        most: The most passes to make.
        deadline: Ends the search early.
        answer: Turns records into the guess that is shown, and stands if the attack is stopped.
    """
    for _ in range(most):
        if state.finished or not deadline.left():
            break
        state = one_pass(state, deadline)
        guess = answer(state.best)
        texts = [sentence.text for sentence in guess.sequences or ()]
        deadline.report(f"{len(texts)} sentences, {state.least:.2%} unexplained", texts)
        if texts:
            offer(guess)
    return state
