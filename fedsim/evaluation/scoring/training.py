"""What the training itself achieved and spent: utility, and ε."""

import math
from collections.abc import Iterator
from functools import partial

from fedsim.evaluation.scoring.base import FinishedRound, Metric, Scorer
from fedsim.models.training.evaluate import MAJORITY
from fedsim.runs.folder import Score

PERPLEXITY = Metric(
    "perplexity",
    "Perplexity",
    higher_is_better=False,
    limits=(1, math.inf),
    meaning="How many tokens the model hesitates between on unseen text. Lower is better.",
    role="causal_lm",
    harmful_growth=1.2,
)
ACCURACY = Metric(
    "accuracy",
    "Accuracy",
    meaning="The share of unseen records put in the right class.",
    role="classification",
)
_MORE = partial(Metric, shown="detail", of_model=True)
MACRO_F1 = _MORE("macro_f1", "Macro-F1", meaning="The mean of each class's F1, so rare ones count.")
MCC = _MORE(
    "mcc",
    "MCC",
    limits=(-1, 1),
    meaning="How the answers correlate with the truth. Guessing gives 0.",
)
AUROC = _MORE(
    "auroc", "AUROC", meaning="How well a class's records rank above the rest. Guessing gives 0.5."
)
ANSWERS = _MORE(
    "answer_rougeL",
    "Answers",
    meaning="How much of an unseen record's response the model writes, by ROUGE-L.",
)
EPSILON = Metric(
    "epsilon",
    "ε",
    cumulative=True,
    higher_is_better=False,
    limits=(0, math.inf),
    meaning="Including someone changes any outcome's chance by at most a factor of e^ε, plus δ.",
    role="privacy_spent",
)
ATTACK_SUCCESS = Metric(
    "attack_success_rate",
    "Attack success",
    meaning="The share of unseen records that get the adversary's answer with its trigger added.",
    of_model=True,
    outcome="The trigger gets the adversary's answer for {:.0%} of records",
)


class UtilityScorer(Scorer):
    """The model's held-out figures.

    Utility stands beside the untrained model's, or beside always naming the commonest class. Any
    other figure stands beside the same training with no adversary, or else beside round 0.
    """

    metrics = (PERPLEXITY, ACCURACY, MACRO_F1, MCC, AUROC, ANSWERS, ATTACK_SUCCESS)
    _untrained: dict[str, float]

    def score(self, finished: FinishedRound) -> Iterator[Score]:
        number, honest = finished.log.round, self._private.without_adversaries()
        figures = dict(self._private.utility(number) or finished.log.utility)
        if number == 0:
            self._untrained = figures
        majority = figures.pop(MAJORITY, None)
        for name, value in figures.items():
            if client := name.partition("/")[2]:  # the last model's figure for one client
                own = name.partition("/")[0]
                metric = Metric(f"client_{own}", own)
                yield metric.score(number, value, figures[own], target=int(client))
                continue
            baseline = None if name == ATTACK_SUCCESS.name else self._untrained.get(name)
            if name == ACCURACY.name and majority is not None:
                baseline = majority
            elif honest and number < len(twin := honest.others.get(name, ())):
                baseline = twin[number]
            yield Metric(name, name).score(number, value, baseline)


class EpsilonScorer(Scorer):
    """What each client has spent so far, whether or not it was in this round."""

    metrics = (EPSILON,)

    def score(self, finished: FinishedRound) -> Iterator[Score]:
        log = finished.log
        if log.guarantee:  # for whole clients, and the same for all
            yield EPSILON.score(log.round, log.guarantee.epsilon, None)
        for client, entry in finished.entries.items():
            if entry.guarantee:
                yield EPSILON.score(log.round, entry.guarantee.epsilon, None, target=client)
