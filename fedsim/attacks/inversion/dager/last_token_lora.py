"""A sentence's last token under LoRA, where the last MLP is frozen.

No later token looks back at a sentence's final prefix. So its gradient in the last attention layer
is the gradient δ at the end of the network, carried back through one block by a Jacobian that we
can compute. The token whose δ arrives as the observed gradient is the one that came next.

This step is fedsim's own.
"""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity

from fedsim.attacks.base import Observation
from fedsim.attacks.inversion.dager.last_token import Reconstruction, finish_sentences, separate
from fedsim.attacks.inversion.dager.next_token import NextTokenSolver
from fedsim.attacks.inversion.dager.tree import SpanTree
from fedsim.attacks.toolkit.activations import recording
from fedsim.attacks.toolkit.blocks import (
    BlockActivations,
    KeyValues,
    attend_one,
    run_blocks,
    run_tree,
)
from fedsim.attacks.toolkit.layers import LayerUpdate, layer_update
from fedsim.core.results import Sentence
from fedsim.models.families.base import Decoder

_SHORTLIST = 2000
_EXACT_COSINE = 0.999


def finish_adapted_sentences(observation: Observation, tree: SpanTree) -> Reconstruction:
    """End each branch of a tree of prefixes with the token that followed it."""
    model, layer = observation.model, layer_update(observation, -1, "attention_in")
    if layer is None or layer.projection is None or len(tree) >= len(layer.update):
        return finish_sentences(observation, tree)
    block = run_tree(model.decoder, tree, tree.padding)
    found = separate(block.attention.layer_input @ layer.projection, layer.update, layer.weight)
    hidden = block.output.hidden
    solver = NextTokenSolver(model, hidden, torch.ones(hidden.shape[1], dtype=torch.float64))

    sentences = []
    for leaf in tree.deepest(found.present):
        jacobian = _jacobian(model.decoder, layer, block, tree.paths[leaf]) * found.scale
        gradient = found.values[leaf]
        rough = gradient @ torch.linalg.pinv(jacobian, rtol=1e-4)
        tokens = solver.best_tokens(leaf, rough, count=_SHORTLIST)
        arriving = solver.directions(leaf, tokens) @ jacobian
        cosine, best = cosine_similarity(arriving, gradient).max(0)
        ids = (*tree.ids(leaf), tokens[best])
        verified = found.complete and float(cosine) > _EXACT_COSINE
        sentences.append(Sentence(ids=ids, text=model.decode(ids), verified=verified))
    return Reconstruction(tuple(sentences), found.complete)


def _jacobian(
    adapter: Decoder, layer: LayerUpdate, block: BlockActivations, path: tuple[int, ...]
) -> Tensor:
    """Return how the final state of a prefix moves with the layer's output: (width, outputs)."""
    *earlier, leaf = path
    width = block.before.shape[1]
    copies = block.before[leaf].expand(width, -1)  # one for each row of the result
    past = KeyValues(
        *(x[earlier].transpose(0, 1).expand(width, -1, -1, -1) for x in block.attention[2:])
    )
    with torch.enable_grad(), recording(layer.layers) as (_, outputs):
        last = run_blocks(adapter, copies, len(earlier), lambda _, h: attend_one(h, past), [-1])
        return torch.autograd.grad(last.output.hidden.trace(), outputs[layer.layers[0]])[0].double()
