"""Terms at a small part of their cost, for a family whose blocks fedsim can run piece by piece.

The backward pass runs at the prefix's last position only, and reaches earlier positions only
through the values that it attends to. In the last third of the blocks, that is over 90% of a term.
"""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from fedsim.attacks.inversion.sparse.pursuit.dictionary import Layer, Move, Push, TermTree
from fedsim.attacks.toolkit.activations import hooked, recording
from fedsim.attacks.toolkit.blocks import run_blocks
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
        self.modules = [layer.module for layer in layers]
        self._blocks = range(min(layer.block for layer in layers), len(self._adapter.blocks))
        self._entry = torch.empty(0)
        self._inputs: dict[nn.Module, Tensor] = {module: torch.empty(0) for _, module in layers}
        maps = {layer: _value_map(self._adapter, layer) for layer in layers}
        self._to_values = {layer: found for layer, found in maps.items() if found.any()}

    def slopes(self, nodes: Tensor, push: Push) -> Tensor:
        # The values' push and the others' differ in size from node to node. Apart, both count.
        moves, before = (
            self._small(push, self.inputs(nodes)),
            self.norm.split(self.hidden[nodes])[0],
        )
        values, change = {layer.module for layer in self._to_values}, torch.zeros_like(before)
        for kind in [kind for kind in (values, set(moves) - values) if kind]:
            pushed, _ = self._last_blocks(nodes, {module: moves[module] for module in kind})
            change += normalize(self.norm.split(pushed)[0] - before, dim=1)
        return change @ self.head_rows.T - (change * self.expected[nodes]).sum(1, keepdim=True)

    def inputs(self, nodes: Tensor) -> list[Tensor]:
        return [inputs[nodes] for inputs in self._inputs.values()]

    def layer_terms(self, nodes: Tensor, tokens: Tensor) -> Terms:
        """A layer that makes values has one more part for each attention head."""
        choices = tokens.shape[1]
        final = self.output_grads(nodes.repeat(choices), tokens.T.flatten())
        with torch.enable_grad(), recording(self._inputs) as (_, outputs):
            hidden, attended = self._last_blocks(nodes)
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
        self, nodes: Tensor, moves: Mapping[nn.Module, Move] = {}
    ) -> tuple[Tensor, dict[Layer, tuple[Tensor, Tensor]]]:
        """Run the last blocks at some nodes. `moves` change layers' outputs, earlier values too.

        Returns:
            The final residual stream. And for each layer that makes values, its attention's output
            and each head's weighted sum of what the layer read at the earlier positions.
        """
        ancestors, attended = self._ancestors(nodes.tolist()), {}

        def attention(block: int, heads: Attention) -> Tensor:
            output, weights = self._attend(block, heads[1:], ancestors)
            for layer in (layer for layer in self._to_values if layer.block == block):
                read = self._inputs[layer.module][ancestors.nodes]
                past = (weights.detach() @ read).transpose(0, 1)
                attended[layer] = output, past
                if layer.module in moves:
                    moved, to_values = moves[layer.module](past), self._to_values[layer]
                    output = output + torch.einsum("nho,ohd->nhd", moved, to_values).flatten(1)
            return output

        def moved(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            return output + moves[module](inputs[0][:, None])[:, 0]

        entry, positions = self._entry[nodes], self._positions(nodes.tolist())
        with hooked(moves, moved):
            last = run_blocks(self._adapter, entry, positions, attention, self._blocks)
        return last.output.hidden, attended

    def _forward(self, nodes: list[int], head: Tensor, rows: Tensor) -> None:
        norm = self._adapter.stack[self._blocks[0]].get_submodule(self._adapter.norms[0])
        with recording([norm, *self._inputs]) as (inputs, _):
            super()._forward(nodes, head, rows)
        self._entry = with_rows(self._entry, nodes, inputs[norm])
        self._inputs = {m: with_rows(table, nodes, inputs[m]) for m, table in self._inputs.items()}
