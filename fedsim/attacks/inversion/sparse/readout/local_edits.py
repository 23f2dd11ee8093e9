"""Whole records to try in place of those that show a typical mistake.

A search from left to right cannot repair these one edge at a time, because the wrong record has
taken the weight of everything that follows. Offered whole, the right one takes it back.
"""

from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.inversion.sparse.readout.decode import choose_paths, usual_ending
from fedsim.attacks.inversion.sparse.readout.dictionary import ClosedFormFit
from fedsim.attacks.toolkit.prefix_cache import PrefixCache
from fedsim.attacks.toolkit.prefix_tree import ROOT, TokenIds


def local_edits(fit: ClosedFormFit, first_words: Tensor) -> list[TokenIds]:
    """Return the records to try. `first_words` are tokens that some record must start with."""
    if not (paths := choose_paths(fit)):
        return []
    cache, records = fit.cache, [fit.cache.record(path[-1]) for path in paths]
    present = {token for record in records for token in record}
    idle = [word for word in first_words.tolist() if word not in present]
    firsts = Counter(record[0] for record in records)
    rare, usual = [r for r in records if firsts[r[0]] == 1], firsts.most_common(1)[0][0]
    return [
        *with_usual_ending(records),
        *_restarted(cache, records, idle, presets.RESTARTS_PER_WORD),
        *_restarted(cache, rare, [usual], presets.MAX_RESTARTED_WORDS),
    ]


def with_usual_ending(records: Sequence[TokenIds]) -> Iterator[TokenIds]:
    """End with the token with which most records end."""
    if (usual := usual_ending(record[-1] for record in records)) is not None:
        for record in (record for record in records if record[-1] != usual):
            yield from ((*record, usual), (*record[:-1], usual))


def _restarted(
    cache: PrefixCache, records: Sequence[TokenIds], words: list[int], each: int
) -> Iterator[TokenIds]:
    """Put each first word in the `each` records where the model finds that it fits best."""
    if not (words and records):
        return
    roots = torch.tensor(cache.extend([(ROOT, word) for word in words]))
    seconds = torch.tensor([record[1] for record in records])
    now = torch.tensor(cache.extend([(ROOT, record[0]) for record in records]))
    gain = (
        cache.log_probabilities(roots, seconds) - cache.log_probabilities(now, seconds).diagonal()
    )
    best, places = gain.topk(min(each, len(records)), dim=1)
    for row in best[:, 0].argsort(descending=True)[: presets.MAX_RESTARTED_WORDS].tolist():
        yield from ((words[row], *records[place][1:]) for place in places[row].tolist())
