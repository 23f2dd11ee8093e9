"""Where sentences end, and with which token, read from the last block's MLP.

That layer's update is Σ aₜ δₜᵀ over the batch's prefixes. Once the prefixes are known, so are
their activations aₜ, and least squares gives each prefix's own output gradient δₜ. In
classification, δₜ is zero except where a record ends. In next-token prediction it names the
token that came next, which reveals the last token, although no layer ever read it.

This step is fedsim's own.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from statistics import median

import torch
from torch import Tensor

from fedsim.attacks.base import Observation
from fedsim.attacks.inversion.dager.next_token import NextTokenSolver
from fedsim.attacks.inversion.dager.tree import SpanTree
from fedsim.attacks.toolkit.blocks import run_blocks, run_tree
from fedsim.attacks.toolkit.layers import layer_update
from fedsim.attacks.toolkit.prefix_tree import ROOT
from fedsim.attacks.toolkit.subspace import rounding_variance, whitening_scales
from fedsim.attacks.toolkit.unit_weight import common_unit, most_records
from fedsim.core.results import Sentence
from fedsim.models.families.norm import Norm
from fedsim.models.model import Model

_FORWARD_ERROR = 3e-5  # by which our float32 activations may differ after every block
_ABOVE_NOISE = 2.0  # energy ratio at which a prefix's gradient counts as present
_FAR_ABOVE_NOISE = 30.0


@dataclass(frozen=True)
class Reconstruction:
    """The sentences found, and whether they explain the last MLP's update down to its noise.

    `unexplained` is the energy of what they leave, over that of rounding.
    """

    sentences: tuple[Sentence, ...]
    complete: bool
    unexplained: float = math.inf


@dataclass(frozen=True)
class OutputGradients:
    """Each prefix's δ.

    Attributes:
        values: δ times `scale`, shape (prefixes, width).
        scale: The factors that make the error white, shape (width,).
        noise: The energy of each row's error.
        complete: Whether the prefixes leave nothing but noise unexplained.
        unexplained: The energy of what they leave, over that of rounding.
    """

    values: Tensor
    scale: Tensor
    noise: Tensor
    complete: bool
    unexplained: float = math.inf

    @property
    def strength(self) -> Tensor:
        return self.values.square().sum(1) / self.noise

    @property
    def present(self) -> Tensor:
        return self.strength > _ABOVE_NOISE


def finish_sentences(
    observation: Observation, tree: SpanTree, *, wide: bool = False
) -> Reconstruction:
    """Turn a tree of prefixes into whole sentences, and check them against the update.

    A `wide` tree may have false branches, and padding may have predicted a record's first token.
    """
    model, layer = observation.model, layer_update(observation, -1, "mlp_out")
    if not tree or layer is None or layer.projection is not None or not layer.update.any():
        return Reconstruction(tuple(_sentence(model, tree.ids(n)) for n in tree.leaves()), False)

    block = run_tree(model.decoder, tree, tree.padding).output
    activations = torch.cat([block.mlp_hidden, *([_padding(model, tree)] if wide else [])])
    gradients = separate(activations, layer.update, layer.weight)
    own = slice(len(tree))
    gradients = replace(gradients, values=gradients.values[own], noise=gradients.noise[own])
    if wide and len(true := _pruned(model, tree, gradients, block.hidden)) < len(tree):
        return finish_sentences(observation, true, wide=True)
    if model.task == "classification":
        sentences = _classified_records(model, tree, gradients)
    else:
        if norm := model.decoder.mlp_output_norm:
            gradients = _after_norm(
                gradients, norm, layer.layers[0](block.mlp_hidden), block.hidden
            )
        sentences = _predicted_records(
            model, tree, gradients, block.hidden, most_records(observation)
        )
    return Reconstruction(tuple(sentences), gradients.complete, gradients.unexplained)


def _pruned(model: Model, tree: SpanTree, found: OutputGradients, hidden: Tensor) -> SpanTree:
    """Keep the prefixes that lead to a clear gradient, and one way on from each of the last."""
    ends = tree.deepest(found.strength > _FAR_ABOVE_NOISE)
    if model.task == "classification":
        return tree.leading_to(ends)
    solver, present = NextTokenSolver(model, hidden, found.scale), found.present

    def expected(node: int) -> int:  # a token that the model was sure of leaves no gradient
        return (
            solver.best_token(node, found.values[node]) if present[node] else solver.likeliest[node]
        )

    return tree.leading_to(tree.best_end(end, expected) for end in ends)


def _padding(model: Model, tree: SpanTree) -> Tensor:
    """Return the last MLP's activations at the padding before records. It attends to nothing."""
    adapter, tokenizer = model.decoder, model.tokenizer
    pads = {0, tokenizer.pad_token_id or 0, tokenizer.eos_token_id or 0}  # whichever it was
    places = {count - 1 for count in tree.padding.values()} or {0}
    hidden = adapter.embed(*torch.tensor(list(product(pads, places))).T)
    last = run_blocks(adapter, hidden, 0, lambda _, heads: torch.zeros_like(heads.query.flatten(1)))
    return last.output.mlp_hidden


def separate(activations: Tensor, update: Tensor, weight: Tensor) -> OutputGradients:
    """Solve update = activationsᵀ δ, trusting each entry as far as its noise allows."""
    variance = rounding_variance(weight, update) + 1e-11 * update.square().mean()
    for _ in range(2):
        row_scale, column_scale = whitening_scales(variance)
        a, target = activations * row_scale.T, update * row_scale * column_scale
        gram = a @ a.T
        gram.diagonal().mul_(1 + 1e-12)
        inverse = torch.linalg.inv(gram)
        values = inverse @ (a @ target)
        residual = target - a.T @ values
        level = float(residual.square().sum()) / max(a.shape[1] - len(a), 1)
        if level < 10 * update.shape[1]:
            break
        # Far more than rounding is left, so take the noise to be the same in every entry.
        variance = torch.full_like(variance, float(variance.mean()))

    # A prefix that was missed, or weights that drifted, leave a pattern in the residual.
    strongest = float(torch.linalg.eigvalsh((residual.T @ residual).float())[-1])
    edge = level / update.shape[1] * sum(size**0.5 for size in update.shape) ** 2
    complete = strongest <= 1.5 * edge + _FORWARD_ERROR**2 * float(target.square().sum())
    noise = inverse.diagonal() * level + _FORWARD_ERROR**2 * values.square().sum(1).max()
    return OutputGradients(values, column_scale, noise, complete, level / update.shape[1])


def _after_norm(
    found: OutputGradients, norm: Norm, mlp_output: Tensor, hidden: Tensor
) -> OutputGradients:
    """Turn gradients before an RMS norm into those at the residual stream, after it.

    The norm removes their part along its own output. The final norm has removed that along the
    residual stream, which tells how large the missing part was.
    """
    state, sigma = norm.split(mlp_output.double())
    known, missing = found.values / found.scale * sigma / norm.gain, state / norm.gain
    along = (known * hidden).sum(1, keepdim=True) / (missing * hidden).sum(1, keepdim=True)
    values = known - along * missing
    noise = values.square().sum(1) / found.strength.clamp(min=1e-30)
    return replace(found, values=values, scale=torch.ones_like(found.scale), noise=noise)


def _classified_records(model: Model, tree: SpanTree, found: OutputGradients) -> Iterator[Sentence]:
    ends = found.present.nonzero().flatten().tolist()
    if not found.complete:  # what was missed leaks faintly into the prefixes near it
        clear, leaves = found.strength > _FAR_ABOVE_NOISE, tree.leaves()
        ends = [node for node in ends if clear[node] or node in leaves] or leaves
    for node in ends:
        yield _sentence(model, tree.ids(node), verified=found.complete)


def _predicted_records(
    model: Model, tree: SpanTree, found: OutputGradients, hidden: Tensor, most: int
) -> Iterator[Sentence]:
    solver = NextTokenSolver(model, hidden, found.scale)
    readings = {
        node: solver.read(
            node,
            found.values[node],
            known=list(tree.children(node).values()),
            noise=float(found.noise[node]),
            # Otherwise the distance is not noise, and more tokens would only chase it.
            search=found.complete,
        )
        for node in found.present.nonzero().flatten().tolist()
    }
    weights = [weight for reading in readings.values() for weight in reading.weights.values()]
    precise = [
        w for reading in readings.values() if reading.precise for w in reading.weights.values()
    ]
    # Without a common unit, most edges still belong to one record.
    unit = common_unit(precise, distinct=len(tree.leaves()), most=most)
    one_record = unit or (median(weights) if weights else 1.0)

    def records(node: int) -> int | None:
        """How many records go on past a prefix, if its gradient is clear enough to tell."""
        if node not in readings or not readings[node].precise:
            return None
        return round(sum(readings[node].weights.values()) / one_record)

    pending = [(node, found.complete) for node in tree.children(ROOT)]
    while pending:
        node, verified = pending.pop(0)
        children = {token: child for child, token in tree.children(node).items()}
        # A token that the model was sure of leaves next to no gradient.
        sure = solver.confident[node]
        if node in readings:
            following = readings[node].weights
        elif children or sure:
            following = dict.fromkeys(children or [solver.likeliest[node]], one_record)
        else:
            following = {solver.best_token(node, found.values[node]): one_record}
        verified &= node not in tree.misses
        verified &= readings[node].exact if node in readings else sure or bool(children)
        # A faint extra token is an artifact, such as predictions that drift between local steps.
        faint = min(one_record, max(following.values(), default=0.0)) / 4
        for token, weight in following.items():
            if weight < faint and token not in children:
                continue
            ending = _copies(weight / one_record) if verified else 1
            if token in children:
                pending.append((children[token], verified))
                # One record can be the start of another.
                onward = records(children[token]) if verified and records(node) else None
                ending = max(ending - onward, 0) if onward else 0
            for _ in range(ending):
                yield _sentence(model, (*tree.ids(node), token), verified=verified)


def _copies(ratio: float) -> int:
    """Count repeats of a record. In a sum, clients' records weigh differently, but not 2:1."""
    return round(ratio) if ratio > 1.5 and abs(ratio - round(ratio)) < 0.02 else 1


def _sentence(model: Model, ids: tuple[int, ...], *, verified: bool = False) -> Sentence:
    return Sentence(ids=ids, text=model.decode(ids), verified=verified)
