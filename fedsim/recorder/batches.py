"""The records in one forward pass of a Hugging Face model, and what its loss was taken on."""

from __future__ import annotations

import sys
import traceback
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import torch
from torch import Tensor

Row = tuple[list[int], int | None, int]
"""A record's token ids, its class, and the index of the first token that the loss covers."""
_IGNORED = -100
_MEAN = 1  # as autograd numbers the reductions
_NEAR = 32  # nodes of the graph, or frames of the stack


@dataclass
class Batch:
    """One call of a model.

    Attributes:
        inputs: Its ids, mask, positions and labels.
        learned: Whether a gradient has flowed through its output.
    """

    model: Any
    inputs: dict[str, Tensor]
    learned: bool = False

    @classmethod
    def of(cls, model: Any, arguments: Mapping[str, Any]) -> Batch:
        """Copy the inputs, which a model may change in place."""
        wanted = "input_ids", "attention_mask", "position_ids", "labels"
        given = {name: arguments.get(name) for name in wanted}
        if given["labels"] is None:
            model, given["labels"] = _in_callers(model)
        return cls(model, {k: v.detach().clone() for k, v in given.items() if torch.is_tensor(v)})

    def watch(self, output: Any) -> None:
        """Find out whether it is trained on, or only evaluated with gradients left on."""
        parts = output.values() if isinstance(output, Mapping) else output
        for part in [output] if torch.is_tensor(output) else parts:
            if torch.is_tensor(part) and part.requires_grad:
                part.register_hook(lambda _: setattr(self, "learned", True))

    def take_labels(self, targets: Tensor) -> None:
        """Use the targets of a loss that the app computed outside the model."""
        if "labels" in self.inputs or (ids := self.inputs.get("input_ids")) is None:
            return
        if targets.numel() == len(ids):
            self.inputs["labels"] = targets.flatten()
        elif targets.numel() == ids.numel():
            self.inputs["labels"] = targets.reshape(ids.shape)
        elif targets.numel() == ids[:, 1:].numel():  # shifted, as next tokens are
            self.inputs["labels"] = torch.cat([ids[:, :1], targets.reshape(len(ids), -1)], dim=1)

    @property
    def size(self) -> int:
        """Its rows, which are what Opacus samples and clips."""
        return len(self.inputs.get("input_ids", ()))

    @property
    def target(self) -> str:
        """What is predicted: a `class`, the `tokens` that were read, or something `other`."""
        ids, labels = self.inputs.get("input_ids"), self.inputs.get("labels")
        if ids is None or labels is None:
            return "unknown"
        if labels.numel() == len(ids) and not labels.is_floating_point():
            return "class"
        same = labels.shape == ids.shape and bool(((labels == ids) | (labels == _IGNORED)).all())
        return "tokens" if same else "other"

    @property
    def predicts_padding(self) -> bool:
        """Whether the loss covers padding, of which a row has more beside a longer one."""
        mask, labels = self.inputs.get("attention_mask"), self.inputs.get("labels")
        if mask is None or labels is None or labels.shape != mask.shape or mask.all():
            return False
        return bool(mask.all(1).any() and (labels[mask == 0] != _IGNORED).any())

    def rows(self) -> Iterator[Row]:
        """Yield the records without padding. Packed ones are parted where positions restart."""
        ids, mask = self.inputs.get("input_ids"), self.inputs.get("attention_mask")
        if ids is None or ids.ndim != 2:
            return
        target, labels = self.target, self.inputs.get("labels", ids).tolist()
        real = (mask if mask is not None and mask.shape == ids.shape else ids >= 0).tolist()
        positions = self.inputs.get("position_ids")
        places = (
            positions.tolist() if positions is not None and positions.shape == ids.shape else []
        )
        for row, tokens in enumerate(ids.tolist()):
            kept = [n for n, counts in enumerate(real[row]) if counts]
            starts = [k for k, n in enumerate(kept) if k and places and places[row][n] == 0]
            for start, end in pairwise([0, *starts, len(kept)]):
                record, label, loss_from = [tokens[n] for n in kept[start:end]], None, 0
                if self.model.config.is_encoder_decoder and target == "other":
                    record += [token for token in labels[row] if token != _IGNORED]
                elif target == "class":
                    label = labels[row][0] if isinstance(labels[row], list) else labels[row]
                elif target == "tokens":
                    scored = [k for k, n in enumerate(kept[start:end]) if labels[row][n] >= 0]
                    # What follows the last label, such as unmasked padding, has no gradient.
                    record = record[: max(scored, default=-1) + 1]
                    loss_from = scored[0] if scored and scored[0] > 1 else 0
                if record:
                    yield record, label, loss_from


def _in_callers(model: Any) -> tuple[Any, Any]:
    """Return the Hugging Face model around a backbone, and any `labels` that its callers have.

    TRL replaces a model's `forward` with one that calls the backbone and takes the loss itself.
    """
    labels, whole = None, sys.modules["transformers.modeling_utils"].PreTrainedModel
    for frame, _ in islice(traceback.walk_stack(sys._getframe()), _NEAR):
        if "forward" in frame.f_code.co_name and "self" in frame.f_code.co_varnames:
            caller = frame.f_locals.get("self")
            model = caller if isinstance(caller, whole) else model
            labels = frame.f_locals.get("labels") if labels is None else labels
    return model, labels


class CrossEntropy:
    """The targets behind a loss, and the weight that a backward pass gives each."""

    def __init__(self, node: Any) -> None:
        self.targets: Tensor = node._saved_target.detach()
        self._by_class = node._saved_reduction == _MEAN and node._saved_weight is not None
        self._weights: Tensor | None = None
        if "opacus" in sys.modules:
            node.register_hook(lambda inward, _: setattr(self, "_weights", -inward[0].sum(1)))

    @classmethod
    def of(cls, loss: Tensor) -> CrossEntropy | None:
        """Return None if the loss is of another kind."""
        for node in islice(_graph(loss), _NEAR):
            # Reading a checkpointed tensor would run its forward pass again.
            saved = getattr(node, "_raw_saved_target", None)
            if node.name().startswith("NllLoss") and not getattr(saved, "unpack_hook", None):
                return cls(node)
        return None

    def mixes(self, rows: int) -> bool:
        """Whether one row's length or class scales the others' gradients, as in a batch's mean.

        It does not if all rows weigh the same, or if each is the plain sum over its tokens.
        """
        if self._weights is None or self._weights.numel() <= rows or not rows:
            return self._by_class
        if self._weights.numel() % rows:
            return True
        weights = self._weights.reshape(rows, -1).float()
        totals, each = weights.sum(1)[weights.any(1)], weights[weights != 0]
        alike = [(totals, totals[:1]), (each, torch.ones(1)), (each * rows, torch.ones(1))]
        return self._by_class or not any(torch.allclose(a, b.to(a), rtol=0.01) for a, b in alike)


def trained_parameters(loss: Tensor) -> list[Tensor]:
    """Return the parameters that get a gradient from a loss, in the order of their use."""
    leaves = [node.variable for node in _graph(loss) if hasattr(node, "variable")]
    return [leaf for leaf in reversed(leaves) if isinstance(leaf, torch.nn.Parameter)]


def _graph(loss: Tensor) -> Iterator[Any]:
    """Yield autograd's nodes, the nearest to the loss first."""
    queue, seen = deque([loss.grad_fn]), {None}
    while queue:
        node: Any = queue.popleft()
        if node not in seen:
            seen.add(node)
            queue.extend(earlier for earlier, _ in node.next_functions)
            yield node
