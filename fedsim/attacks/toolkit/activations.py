"""What layers read, and the gradients at their outputs, from the network's own code."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import torch
from torch import Tensor, nn

from fedsim.attacks.toolkit.terms import Terms
from fedsim.models.model import Example, Model

Seen = dict[nn.Module, Tensor]


@contextmanager
def hooked(layers: Iterable[nn.Module], hook: Callable[..., Tensor | None]) -> Iterator[None]:
    """Call `hook` with each layer, its inputs and its output, which it may replace."""
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(hook))
        yield


@contextmanager
def recording(layers: Iterable[nn.Module]) -> Iterator[tuple[Seen, Seen]]:
    """Yield the layers' inputs and outputs. Under autograd, the outputs can be differentiated."""
    inputs: Seen = {}
    outputs: Seen = {}

    def note(layer: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        inputs[layer] = arguments[0].detach()
        outputs[layer] = output.requires_grad_() if torch.is_grad_enabled() else output

    with hooked(layers, note):
        yield inputs, outputs


def gradient_terms(
    layers: Sequence[nn.Module], objectives: Callable[[], Tensor]
) -> Iterator[Terms]:
    """Run a batch once, and yield the gradient of each objective, with a term for each row.

    Args:
        layers: Linear layers.
        objectives: Runs the network, and returns values of shape (rows, objectives).
    """
    with torch.enable_grad(), recording(layers) as (inputs, outputs):
        values = objectives()
        sums = values.sum(0).unbind()

    def by_row(factors: Iterable[Tensor]) -> list[Tensor]:  # OPT's MLPs see one long row
        return [factor.reshape(len(values), -1, factor.shape[-1]) for factor in factors]

    for total in sums:
        grads = torch.autograd.grad(total, [outputs[m] for m in layers], retain_graph=len(sums) > 1)
        yield Terms(by_row(inputs[m] for m in layers), by_row(grads))


def record_terms(model: Model, layers: Sequence[nn.Module], records: Sequence[Example]) -> Terms:
    """Return the negative gradient of each record's summed loss, with a part for each position."""
    (terms,) = gradient_terms(layers, lambda: -model.losses(records)[0][:, None])
    return terms


def by_length(records: Sequence[Example], *, tokens: int = 384) -> Iterator[list[int]]:
    """Yield the records' indices in batches that need little padding and little memory."""
    order = sorted(range(len(records)), key=lambda index: len(records[index].ids))
    while order:
        size = max(1, tokens // len(records[order[-1]].ids))
        yield order[-size:]
        del order[-size:]


def last_inputs(model: Model, layers: Sequence[nn.Module], ids: Tensor) -> list[Tensor]:
    """Return what each layer reads at the last position of records of shape (records, length)."""
    seen: dict[nn.Module, list[Tensor]] = {layer: [] for layer in layers}

    def note(layer: nn.Module, inputs: tuple[Tensor], _: Tensor) -> None:
        seen[layer].append(inputs[0].reshape(-1, ids.shape[1], inputs[0].shape[-1])[:, -1])
        if len(set(map(len, seen.values()))) == 1:
            raise StopIteration  # the rest of the network is not needed

    with hooked(layers, note):
        for batch in ids.split(1024):
            with suppress(StopIteration):
                model.adapter.body(batch, attention_mask=torch.ones_like(batch), use_cache=False)
    return [torch.cat(seen[layer]) for layer in layers]
