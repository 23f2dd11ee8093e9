"""How much of each client's text a whole training has given away."""

import random
from collections import defaultdict
from collections.abc import Iterator

from fedsim.evaluation.scoring.base import FinishedRound, Metric, Scorer
from fedsim.runs.folder import Score
from fedsim.runs.private_files import DataSummary, PrivateFiles

READ_SO_FAR = Metric(
    "read_so_far",
    "Read so far",
    "detail",
    cumulative=True,
    meaning="The share of a client's records that any attack has read exactly, in any round.",
)
_Records = set[tuple[int, ...]]


class CoverageScorer(Scorer):
    """A record counts once, however often it is read. The blind guesses are held-out records."""

    metrics = (READ_SO_FAR,)

    def __init__(self, private: PrivateFiles, data: DataSummary | None) -> None:
        super().__init__(private, data)
        self._read, self._blind = defaultdict[int, _Records](set), defaultdict[int, _Records](set)
        self._generator = random.Random(0)

    def score(self, finished: FinishedRound) -> Iterator[Score]:
        if not self._data:
            return
        pool, attacked = self._data.held_out, set[int]()
        for finding in finished.findings:
            if finding.guess and (guesses := finding.guess.sequences) is not None:
                blind = self._generator.sample(pool, min(len(guesses), len(pool)))
                attacked.update(finding.contributors)
                for client in finding.contributors:
                    batch = {truth.ids for truth in finished.truths([client])}
                    self._read[client] |= batch & {guess.ids for guess in guesses}
                    self._blind[client] |= batch & {guess.ids for guess in blind}
        for client in sorted(attacked):
            if total := self._data.records[client]:
                value, baseline = (len(each[client]) / total for each in (self._read, self._blind))
                yield READ_SO_FAR.score(finished.log.round, value, baseline, target=client)
