"""Terms for any causal model. Each prefix runs whole, through the network's own code."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fedsim.attacks.inversion.sparse.pursuit.dictionary import Layer, Push, TermTree
from fedsim.attacks.toolkit.activations import gradient_terms, hooked, recording
from fedsim.attacks.toolkit.terms import Terms
from fedsim.models.model import Model

_AT_ONCE = 64


class PlainTermTree(TermTree):
    """Knows nothing of the network's blocks, and pays for it with a prefix's length in time."""

    def __init__(self, model: Model, layers: Sequence[Layer]) -> None:
        super().__init__()
        self._network, self.modules = model.network, [layer.module for layer in layers]
        self._inputs: dict[int, Tensor] = {}

    def layer_terms(self, nodes: Tensor, tokens: Tensor) -> Terms:
        by_choice = gradient_terms(self.modules, lambda: self._run(nodes).gather(1, tokens))
        by_node = torch.arange(tokens.numel()).view(-1, len(nodes)).T.flatten()
        return Terms.join(list(by_choice))[by_node]

    def slopes(self, nodes: Tensor, push: Push) -> Tensor:
        moves = self._small(push, self.inputs(nodes))

        def moved(module: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
            return output + moves[module](_by_row(inputs[0], nodes)).view_as(output)

        with hooked(moves, moved):
            pushed = self._run(nodes)
        return pushed - self._run(nodes)

    def log_probabilities(self, nodes: Tensor) -> Tensor:
        with recording(self.modules) as (inputs, _):
            found = self._run(nodes)
        last = [self._last(nodes, _by_row(inputs[module], nodes)) for module in self.modules]
        self._inputs |= zip(nodes.tolist(), torch.cat(last, 1), strict=True)
        return found

    def inputs(self, nodes: Tensor) -> list[Tensor]:
        new = list(set(nodes.tolist()) - self._inputs.keys())
        for start in range(0, len(new), _AT_ONCE):
            self.log_probabilities(torch.tensor(new[start : start + _AT_ONCE]))
        joined = torch.stack([self._inputs[node] for node in nodes.tolist()])
        return list(joined.split([module.in_features for module in self.modules], 1))

    def _run(self, nodes: Tensor) -> Tensor:
        """Return ln p of every token after each prefix. Padding comes after, where none sees it."""
        ids = pad_sequence([torch.tensor(self.ids(node)) for node in nodes.tolist()], True)
        head = self._network.get_output_embeddings()
        with head.register_forward_pre_hook(lambda _, x: self._last(nodes, x[0])[:, None]):
            output = self._network(ids, attention_mask=torch.ones_like(ids), use_cache=False)
        return output.logits[:, 0].log_softmax(1)

    def _last(self, nodes: Tensor, by_position: Tensor) -> Tensor:
        ends = [len(self.paths[node]) - 1 for node in nodes.tolist()]
        return by_position[range(len(ends)), ends]

    def _forget(self, nodes: list[int]) -> None:
        super()._forget(nodes)
        for node in nodes:
            self._inputs.pop(node, None)


def _by_row(inputs: Tensor, nodes: Tensor) -> Tensor:
    return inputs.reshape(len(nodes), -1, inputs.shape[-1])  # OPT's MLPs see one long row
