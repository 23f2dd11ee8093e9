"""The `pursuit` attack: passes of sparse recovery, until the update is explained."""

from collections.abc import Sequence
from functools import partial

from pydantic import Field, PositiveFloat, PositiveInt

from fedsim.attacks.base import Attack, Observation
from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.inversion.sparse.passes import run_passes
from fedsim.attacks.inversion.sparse.pursuit import exact, rough
from fedsim.attacks.inversion.sparse.pursuit.fragments import likely_fragments
from fedsim.attacks.inversion.sparse.pursuit.problem import Problem
from fedsim.attacks.inversion.sparse.pursuit.repair import without_rereadings
from fedsim.attacks.inversion.sparse.pursuit.state import PursuitState
from fedsim.attacks.inversion.sparse.pursuit.target import Target
from fedsim.attacks.toolkit.causes import distortions
from fedsim.attacks.toolkit.deadline import Deadline
from fedsim.attacks.toolkit.guesses import guess_of
from fedsim.attacks.toolkit.prefix_tree import TokenIds
from fedsim.attacks.toolkit.subspace import has_signal
from fedsim.core.results import NO_SIGNAL, Guess, Sentence


class Pursuit(Attack):
    """Read sentences far beyond LoRA's rank, or from any causal model's trained layers."""

    follows_device = True

    seconds: PositiveFloat = 600
    """The CPU time after which it stops searching, and answers with what it has."""
    passes: PositiveInt = 30
    """The most passes through the batch."""
    max_tokens: int | None = Field(None, ge=3)
    """The longest record to read. By default, as long as the update shows it to go on."""

    def run(self, observation: Observation) -> Guess:
        return self.continue_from(observation, ())

    def continue_from(self, observation: Observation, known: Sequence[TokenIds]) -> Guess:
        """Attack, starting from records that another method found."""
        deadline, target = Deadline("pursuit", self.seconds), Target.of(observation)
        if not any(map(has_signal, target.gradient[target.late_layers])):
            return NO_SIGNAL
        model = observation.model
        problem = Problem.of(target, longest=self.max_tokens or model.max_length)
        run = partial(
            run_passes, most=self.passes, deadline=deadline, answer=partial(guess_of, model)
        )
        state: PursuitState
        if problem.target.reproducible:
            state = run(exact.one_pass, exact.start(problem, known))
        else:
            state = run(rough.one_pass, rough.start(problem))
        records, least, sure, fragments = state.best, state.least, state.explained, None
        if least > presets.MOSTLY_READ:
            records = without_rereadings(records)
            fragments = likely_fragments(model, state.readings)
        parts = (*records, *(fragment.ids for fragment in fragments or ()))
        notes = []
        if not sure:
            causes = " and ".join(distortions(observation))
            because = f", and {causes}" if causes else ""
            share = f"{least:.2%}" if problem.target.reproducible else "most"
            notes.append(f"The sentences leave {share} of the update unexplained{because}.")
        if target.prompt:
            notes.append("Prompts have no terms under a loss on responses, and are left blank.")
        return Guess(
            tokens=tuple(sorted({token for part in parts for token in part})),
            sequences=tuple(Sentence(ids=r, text=model.decode(r), verified=sure) for r in records),
            fragments=fragments,
            note=" ".join(notes),
        )
