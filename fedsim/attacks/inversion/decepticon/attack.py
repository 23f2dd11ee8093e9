"""The `decepticon` attack: grow the prefixes that land in the bins which hold their last tokens."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import median

import torch
from torch import Tensor
from torch.nn.functional import gelu

from fedsim.attacks.base import Attack, Observation
from fedsim.attacks.inversion.decepticon.bins import Bins, centered
from fedsim.attacks.inversion.decepticon.trap import FEATURES, Design, Trap
from fedsim.attacks.toolkit.causes import distortions
from fedsim.attacks.toolkit.prefix_tree import TokenIds
from fedsim.core.errors import NotApplicable
from fedsim.core.results import Guess, Sentence

_MOST_PREFIXES = 1000  # of one length. Beyond that the bins are full, and most are false
_REAL = 0.1  # of the usual weight. A false prefix gets about none
_SURE = 0.02  # of a row of the head, which the prefixes before its token may leave unexplained


class Decepticon(Attack):
    """Read records from an update to the weights that the strategy `decepticon` crafted."""

    granted = ("weights of the server's own making",)

    def run(self, observation: Observation) -> Guess:
        if "decepticon" not in observation.from_strategy:
            raise NotApplicable("the weights were not crafted for it. Set strategy to decepticon")
        model = observation.model
        trap = Trap(Design.model_validate(observation.from_strategy["decepticon"]), model)
        bins = Bins(observation, trap)
        prefixes = _confirmed(bins, dict(_grow(bins, trap)))
        records = _finished(prefixes, observation, trap) if prefixes else []
        notes = ["Only records with the trigger were sought."] * bool(trap.design.trigger)
        if causes := distortions(observation):
            notes.append(f"It expects one plain SGD step, but {' and '.join(causes)}.")
        return Guess(
            tokens=tuple(sorted({token for ids in records for token in ids})),
            sequences=tuple(Sentence(ids=ids, text=model.decode(ids)) for ids in records),
            note=" ".join(notes),
            status="not_covered" if causes else "finished",
        )


def _grow(bins: Bins, trap: Trap) -> Iterator[tuple[TokenIds, tuple[set[int], Tensor]]]:
    """Yield each prefix that could be in the batch, with its bins and its payload."""
    prefixes = torch.zeros(1, 0, dtype=torch.long)
    while len(prefixes) and (shown := bins.tokens.get(prefixes.shape[1])):
        tokens = torch.tensor(sorted({token for some in shown.values() for token in some}))
        longer = []
        for prefix in prefixes[:_MOST_PREFIXES]:
            tried = torch.cat([prefix.expand(len(tokens), -1), tokens[:, None]], 1)
            measurements, payloads = trap.encode(tried)
            for row, (token, own) in enumerate(
                zip(tokens.tolist(), bins.of(measurements), strict=True)
            ):
                if any(token in shown.get(place, ()) for place in own):
                    longer.append(tried[row])
                    yield tuple(tried[row].tolist()), (own, payloads[row].clone())
        prefixes = torch.stack(longer) if longer else prefixes[:0]


def _confirmed(
    bins: Bins, grown: dict[TokenIds, tuple[set[int], Tensor]]
) -> dict[TokenIds, Tensor]:
    """Fit each bin with its prefixes, and return the payloads of those that it needs."""
    members, weights = defaultdict(list), dict.fromkeys(grown, 0.0)
    for ids, (places, _) in grown.items():
        for place in places:
            members[place].append(ids)
    for place, some in members.items():
        payloads = centered(torch.stack([grown[ids][1] for ids in some])).double()
        fit = torch.linalg.pinv(payloads.T, rtol=1e-4) @ bins.contents[place].double()
        for ids, weight in zip(some, fit.tolist(), strict=True):
            weights[ids] += weight
    if not weights:
        return {}
    least = _REAL * float(torch.tensor(list(weights.values())).quantile(0.6))
    # A wrong prefix stands in for a true one that was lost, but its own beginning has no weight.
    real: dict[TokenIds, Tensor] = {}
    for ids, (_, payload) in grown.items():
        if weights[ids] > least and (len(ids) == 1 or ids[:-1] in real):
            real[ids] = payload
    return real


def _finished(
    prefixes: dict[TokenIds, Tensor], observation: Observation, trap: Trap
) -> list[TokenIds]:
    """Give each unextended prefix its last token, whose row of the head holds its features."""
    place = {ids: row for row, ids in enumerate(prefixes)}
    features = gelu(torch.stack(list(prefixes.values())) @ trap.features, approximate="tanh")
    features, before = centered(features).double(), defaultdict(list)
    for ids in prefixes:
        if len(ids) > 1:
            before[ids[-1]].append(place[ids[:-1]])
    extended = {ids[:-1] for ids in prefixes}
    ends = [ids for ids in prefixes if ids not in extended]
    head = observation.require(observation.model.adapter.head, part="the head")
    rows = centered(head[:, FEATURES].double())
    rows -= rows.median(0).values  # what the softmax gives every token
    sizes, best = rows.norm(dim=1), dict.fromkeys(ends, (0.0, ()))
    for token in (sizes > 1e-4 * sizes.topk(2).values[1]).nonzero().flatten().tolist():
        known = features[before[token] + [place[ids] for ids in ends]].T
        weights = torch.linalg.pinv(known, rtol=1e-4) @ rows[token]
        fits = (known @ weights - rows[token]).norm() < _SURE * sizes[token]
        for ids, weight in zip(ends, weights[-len(ends) :].tolist(), strict=True):
            # A row that fits is believed before any that does not.
            best[ids] = max(best[ids], (weight * (1 if fits else 1e-3), (token,)))
    # After a false prefix, no token fits.
    least = _REAL * median(weight for weight, _ in best.values())
    return [ids + best[ids][1] for ids in ends if best[ids][0] >= least]
