"""The `readout` attack: passes of sparse recovery, until the update is explained."""

from collections.abc import Sequence

import torch
from pydantic import Field, PositiveFloat, PositiveInt

from fedsim.attacks.base import Attack, Observation
from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.inversion.sparse.passes import run_passes
from fedsim.attacks.inversion.sparse.readout.decode import verified
from fedsim.attacks.inversion.sparse.readout.search import (
    Problem,
    ReadoutState,
    clear_records,
    finish,
    on_remainder,
    one_pass,
    start,
)
from fedsim.attacks.tokens.bag import Bag, longest_record, read_bag
from fedsim.attacks.toolkit.causes import distortions
from fedsim.attacks.toolkit.deadline import Deadline
from fedsim.attacks.toolkit.guesses import guess_of
from fedsim.attacks.toolkit.layers import layer_update, next_token_model, responses_only
from fedsim.attacks.toolkit.optimizers import looks_like_signs
from fedsim.attacks.toolkit.prefix_tree import TokenIds
from fedsim.attacks.toolkit.subspace import has_signal
from fedsim.core.errors import NotApplicable
from fedsim.core.results import NO_SIGNAL, Guess, Sentence


class Readout(Attack):
    """Read sentences from the last MLP: in large batches, with dropout, or over many steps."""

    follows_device = True

    seconds: PositiveFloat = 600
    """The CPU time after which it stops searching, and answers with what it has."""
    passes: PositiveInt = 12
    """The most passes through the batch."""
    max_tokens: int = Field(128, ge=3)
    """The longest record to read, if the update does not show the length."""

    def run(self, observation: Observation) -> Guess:
        return self.continue_from(observation, ())

    def continue_from(self, observation: Observation, known: Sequence[TokenIds]) -> Guess:
        """Attack, starting from records that another method found."""
        model, deadline = observation.model, Deadline("readout", self.seconds)
        adapter, layer = next_token_model(observation), layer_update(observation, -1, "mlp_out")
        if layer is None or layer.projection is not None:
            raise NotApplicable("the last block's MLP is frozen, or trained only through LoRA")
        if responses_only(model):
            raise NotApplicable("the loss covers only responses, so prompts leave it no terms")
        if adapter.mlp_output_norm:
            raise NotApplicable("in this family a norm follows the last MLP, and changes its terms")
        if not has_signal(layer.update):
            return NO_SIGNAL
        everything = torch.arange(len(model.parameter(adapter.head)))
        bag = read_bag(observation) or Bag(everything, everything, everything)
        if not len(bag.used):
            return NO_SIGNAL

        longest = min(longest_record(observation) or self.max_tokens, model.max_length)
        state = start(Problem(observation, layer.update, bag, longest), model, known)
        records: list[tuple[TokenIds, bool]] = []

        def answer(found: Sequence[TokenIds]) -> Guess:
            return guess_of(model, [*(ids for ids, _ in records), *found])

        def search(state: ReadoutState) -> ReadoutState:
            state = run_passes(one_pass, state, most=self.passes, deadline=deadline, answer=answer)
            return finish(state, deadline)

        state = rest = search(state)
        sure = verified(state.fit, state.paths) if state.paths else []
        records += list(zip(state.records, sure, strict=True))
        # DP-SGD clips every record to one norm, so a long one's edges weigh less than a short
        # one's. A search goes by one weight, so the lighter records need a search of their own.
        clipped = "dp_sgd" in observation.hints.defenses and not looks_like_signs(layer.update)
        new = clear_records(state) if clipped else []
        while new and not rest.explained and deadline.left():
            rest = search(on_remainder(rest))
            new = [ids for ids in clear_records(rest) if ids not in dict(records)]
            records += [(ids, False) for ids in new]

        sentences = tuple(
            Sentence(ids=ids, text=model.decode(ids), verified=mark) for ids, mark in records
        )
        tokens = {token for sentence in sentences for token in sentence.ids}
        note = ""
        if not state.explained:
            more = set(bag.used.tolist() if len(bag.used) < len(everything) else ())
            if state.unexplained < presets.NEARLY_DONE and looks_like_signs(layer.update):
                more -= set(bag.unpredicted.tolist())  # of which Adam's rows are less sure
            tokens |= more
            causes = " and ".join(distortions(observation))
            note = f"The sentences leave {state.unexplained:.2%} of the update unexplained"
            note += f", because {causes}." if causes else "."
        return Guess(tokens=tuple(sorted(tokens)), sequences=sentences, note=note)
