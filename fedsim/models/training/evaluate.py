"""How good the model is on held-out records."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from fedsim.models.model import Example, Model

MAJORITY = "majority"
"""Beside a held-out accuracy: that of always naming the commonest class."""
_BATCH, _FEATURES_AT_ONCE = 8, 4096
_LONGEST_RESPONSE = 64  # tokens


def measure_utility(model: Model, examples: Sequence[Example]) -> dict[str, float]:
    """Return the `perplexity` for each token, or a classifier's `accuracy`."""
    return Outcomes(model, examples).utility()


class Outcomes:
    """What a model makes of each record.

    Attributes:
        totals: Each record's summed loss, or for a classifier 1 if it is right.
        counts: Its number of predictions.
    """

    @torch.no_grad()
    def __init__(self, model: Model, examples: Sequence[Example]) -> None:
        model.network.eval()
        order = sorted(range(len(examples)), key=lambda n: len(examples[n].ids))  # less padding
        size = _FEATURES_AT_ONCE if model.head_only else _BATCH
        batches = [[examples[n] for n in order[k : k + size]] for k in range(0, len(order), size)]

        def joined(parts: Sequence[Tensor]) -> Tensor:
            return torch.cat(list(parts)).cpu().double()[np.argsort(order)]

        self._logits: Tensor | None = None
        if model.task == "classification":
            self._logits = joined([model.predict(batch)[0][:, 0] for batch in batches])
            self._labels = torch.tensor([example.label for example in examples])
            self.totals = (self._logits.argmax(1) == self._labels).double()
            self.counts = torch.ones_like(self.totals)
        else:
            self.totals, self.counts = map(joined, zip(*map(model.losses, batches), strict=True))

    def utility(self, weights: Mapping[int, float] | None = None) -> dict[str, float]:
        """Return the accuracy or the perplexity, over all records or a weighted part of them."""
        totals, counts = self.totals, self.counts
        if weights:
            shares = torch.tensor(list(weights.values()), dtype=torch.float64)
            totals, counts = totals[list(weights)] * shares, counts[list(weights)] * shares
        mean = totals.sum() / counts.sum()
        return (
            {"perplexity": float(mean.exp())} if self._logits is None else {"accuracy": float(mean)}
        )

    def of_classes(self) -> dict[str, float]:
        """Return a classifier's figures that a rare class counts in, and the commonest's share."""
        if self._logits is None:
            return {}
        from sklearn import metrics  # which takes a second to load

        labels, answers = self._labels.numpy(), self._logits.argmax(1).numpy()
        figures = {MAJORITY: np.bincount(labels).max() / len(labels)}
        if len(present := np.unique(labels)) > 1 and self._logits.isfinite().all():
            chances = self._logits.softmax(1).numpy()
            figures |= {
                "macro_f1": metrics.f1_score(labels, answers, labels=present, average="macro"),
                "mcc": metrics.matthews_corrcoef(labels, answers),
                "auroc": np.mean(
                    [metrics.roc_auc_score(labels == c, chances[:, c]) for c in present]
                ),
            }
        return {name: float(value) for name, value in figures.items()}


@torch.no_grad()
def responses(model: Model, examples: Sequence[Example]) -> list[tuple[str, str]]:
    """Return each record's own response, beside what the model writes greedily for its prompt."""
    assert model.template
    texts = [model.decode(example.ids) for example in examples]
    parts = [model.template.parts(text) for text in texts]
    starts = [
        example.loss_from or len(model.encode_prefix("", prompt=text[part.prompt]))
        for example, text, part in zip(examples, texts, parts, strict=True)
    ]
    prompts = [example.ids[:start] for example, start in zip(examples, starts, strict=True)]
    longest, pad = max(map(len, prompts)), model.tokenizer.eos_token_id or 0
    room = min(_LONGEST_RESPONSE, model.max_length - longest)
    if room < 1:
        return []
    ids = torch.tensor(
        [(pad,) * (longest - len(p)) + p for p in prompts], device=model.network.device
    )
    real = torch.arange(longest) >= longest - torch.tensor([len(p) for p in prompts])[:, None]
    options = {"max_new_tokens": room, "do_sample": False, "pad_token_id": pad}
    written = model.network.eval().generate(
        ids, attention_mask=real.long().to(ids.device), **options
    )

    def text_of(tokens: Sequence[int]) -> str:
        return str(model.tokenizer.decode(tokens[:room], skip_special_tokens=True))

    own = (example.ids[start:] for example, start in zip(examples, starts, strict=True))
    return [
        (text_of(a), text_of(b)) for a, b in zip(own, written[:, longest:].tolist(), strict=True)
    ]


@torch.no_grad()
def share_answered(model: Model, examples: Sequence[Example]) -> float:
    """Return the share of examples whose label, or every predicted token, is the model's choice."""
    model.network.eval()
    batches = (examples[start : start + _BATCH] for start in range(0, len(examples), _BATCH))
    right = (((p.argmax(-1) == y) | (y < 0)).all(1) for p, y in map(model.predict, batches))
    return sum(int(some.sum()) for some in right) / len(examples)
