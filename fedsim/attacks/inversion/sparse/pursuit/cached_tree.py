"""Terms at a small part of their cost, for a family whose blocks fedsim can run piece by piece.

The backward pass runs at the prefix's last position only, and reaches earlier positions only
through the values that it attends to. In the last third of the blocks, that is over 90% of a term.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from fedsim.attacks.inversion.sparse.pursuit.dictionary import PUSH, Layer, TermTree
from fedsim.attacks.toolkit.activations import hooked, recording
from fedsim.attacks.toolkit.blocks import attend_one, run_blocks
from fedsim.attacks.toolkit.prefix_cache import PrefixCache, with_rows
from fedsim.attacks.toolkit.terms import Terms
from fedsim.models.families.base import Attention, Decoder
from fedsim.models.model import Model


def _value_map(adapter: Decoder, layer: Layer) -> Tensor:
    """Return what each of a layer's outputs adds to the values: (outputs, heads, head width)."""
    size = len(layer.module.weight)
    hidden = torch.zeros_like(adapter.embed(torch.zeros(size, dtype=torch.long), 0))
    plain = adapter.start_block(layer.block, hidden, 0).value
    with hooked([layer.module], lambda _, __, output: output + torch.eye(size)):
        return adapter.start_block(layer.block, hidden, 0).value - plain


class CachedTermTree(PrefixCache, TermTree):
    """Keeps each prefix's keys and values, and its residual stream before the layers' blocks."""

    def __init__(self, model: Model, layers: Sequence[Layer]) -> None:
        super().__init__(model, torch.zeros(0, dtype=torch.long))
        self._blocks = range(min(layer.block for layer in layers), len(self._adapter.blocks))
        self._entry = torch.empty(0)
        self._inputs: dict[nn.Module, Tensor] = {module: torch.empty(0) for _, module in layers}
        maps = {layer: _value_map(self._adapter, layer) for layer in layers}
        self._to_values = {layer: found for layer, found in maps.items() if found.any()}

    def slopes(self, nodes: Tensor, direction: Sequence[Tensor]) -> Tensor:
        pairs = zip(self.inputs(nodes), direction, strict=True)
        push = PUSH / max(float((x[:, None] @ d).square().mean()) for x, d in pairs) ** 0.5
        moves = {module: push * d for module, d in zip(self._inputs, direction, strict=True)}

        def moved(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            return output + (inputs[0][:, None] @ moves[module])[:, 0]

        with hooked(moves, moved):
            pushed, _ = self._last_blocks(nodes, moves)
        change = self.norm.split(pushed)[0] - self.norm.split(self.hidden[nodes])[0]
        return change @ self.head_rows.T - (change * self.expected[nodes]).sum(1, keepdim=True)

    def inputs(self, nodes: Tensor) -> list[Tensor]:
        return [inputs[nodes] for inputs in self._inputs.values()]

    def states(self, nodes: Tensor) -> Tensor:
        return self._entry[nodes]

    def layer_terms(self, nodes: Tensor, tokens: Tensor) -> Terms:
        """A layer that makes values has one more part for each attention head."""
        choices = tokens.shape[1]
        final = self.output_grads(nodes.repeat(choices), tokens.T.flatten())
        with torch.enable_grad(), recording(self._inputs) as (_, outputs):
            hidden, attended = self._last_blocks(nodes, {})
        wanted = [*outputs.values(), *(output for output, _ in attended.values())]
        found = torch.autograd.grad(
            hidden, wanted, final.unflatten(0, (choices, -1)), is_grads_batched=True
        )
        by_node = [grad.transpose(0, 1).flatten(0, 1) for grad in found]
        inputs = {module: table[nodes, None] for module, table in self._inputs.items()}
        grads = {module: grad[:, None] for module, grad in zip(outputs, by_node, strict=False)}
        for (layer, (_, past)), grad in zip(attended.items(), by_node[len(outputs) :], strict=True):
            to_values, module = self._to_values[layer], layer.module
            by_head = torch.einsum("nhd,ohd->nho", grad.view(-1, *to_values.shape[1:]), to_values)
            inputs[module] = torch.cat([inputs[module], past], 1)
            grads[module] = torch.cat([grads[module], by_head], 1)
        repeated = [x.repeat_interleave(choices, 0) for x in inputs.values()]
        return Terms(repeated, [grads[module] for module in inputs])

    def _last_blocks(
        self, nodes: Tensor, moves: Mapping[nn.Module, Tensor]
    ) -> tuple[Tensor, dict[Layer, tuple[Tensor, Tensor]]]:
        """Run the last blocks at some nodes, with `moves` added to the matrices of earlier values.

        Returns:
            The final residual stream. And for each layer that makes values, its attention's output
            and each head's weighted sum of what the layer read at the earlier positions.
        """
        ancestors, padding = self._ancestors(nodes.tolist())
        attended = {}

        def attention(block: int, heads: Attention) -> Tensor:
            output, weights = attend_one(heads, self._past(block, ancestors), padding)
            for layer in (layer for layer in self._to_values if layer.block == block):
                past = weights.detach() @ self._inputs[layer.module][ancestors]
                attended[layer] = output, past
                if moves:
                    moved = past @ moves[layer.module]
                    output = output + torch.einsum(
                        "nho,ohd->nhd", moved, self._to_values[layer]
                    ).flatten(1)
            return output

        positions = (~padding).sum(1)
        last = run_blocks(self._adapter, self._entry[nodes], positions, attention, self._blocks)
        return last.output.hidden, attended

    def _forward(self, nodes: list[int], head: Tensor, rows: Tensor) -> None:
        norm = self._adapter.stack[self._blocks[0]].get_submodule(self._adapter.norms[0])
        with recording([norm, *self._inputs]) as (inputs, _):
            super()._forward(nodes, head, rows)
        self._entry = with_rows(self._entry, nodes, inputs[norm])
        self._inputs = {m: with_rows(table, nodes, inputs[m]) for m, table in self._inputs.items()}
