"""Where sentences end, and with which token, read from the last block's MLP.

That layer's update is Σ aₜ δₜᵀ over the batch's prefixes. Once the prefixes are known, so are
their activations aₜ, and least squares gives each prefix's own output gradient δₜ. In
classification, δₜ is zero except where a record ends. In next-token prediction it names the
token that came next, which reveals the last token, although no layer ever read it.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median

import torch
from torch import Tensor

from fedsim.attacks.base import Observation
from fedsim.attacks.sequences.next_token import NextTokenReader
from fedsim.attacks.sequences.prefix_tree import ROOT, PrefixTree
from fedsim.attacks.subspace import rounding_variance
from fedsim.guess import Sentence
from fedsim.models.model import Model

_ABOVE_NOISE = 25.0  # energy ratio at which a prefix's gradient counts as present


@dataclass(frozen=True)
class Reconstruction:
    """The sentences found, and whether they explain the last MLP's update down to rounding."""

    sentences: tuple[Sentence, ...]
    complete: bool


@dataclass(frozen=True)
class _Gradients:
    """Each prefix's δ, shape (prefixes, width), with the energy of its error."""

    values: Tensor
    noise: Tensor
    complete: bool

    @property
    def present(self) -> Tensor:
        return self.values.square().sum(1) > _ABOVE_NOISE * self.noise


def finish_sentences(observation: Observation, tree: PrefixTree) -> Reconstruction:
    """Turn a tree of prefixes into whole sentences, and check them against the update."""
    model, adapter = observation.model, observation.model.adapter
    name = adapter.blocks[-1].mlp_out
    if not tree or name not in observation.update or not observation.update[name].any():
        return Reconstruction(tuple(_sentence(model, tree.ids(n)) for n in tree.leaves()), False)

    block = tree.last_block(adapter)
    gradients = _separate(
        block.mlp_hidden,
        adapter.inputs_by_outputs(observation.update[name]),
        adapter.inputs_by_outputs(model.parameter(name)),
    )
    if model.task == "classification":
        sentences = _classified_records(model, tree, gradients)
    else:
        sentences = _predicted_records(model, tree, gradients, block.hidden)
    return Reconstruction(tuple(sentences), gradients.complete)


def _separate(activations: Tensor, update: Tensor, weight: Tensor) -> _Gradients:
    """Solve update = activationsᵀ δ."""
    a, target = activations.double(), update.double()
    gram = a @ a.T
    gram.diagonal().mul_(1 + 1e-12)
    inverse = torch.linalg.inv(gram)
    values = inverse @ (a @ target)

    residual = float((target - a.T @ values).square().sum())
    energy = float(target.square().sum())
    rounding = float(rounding_variance(weight, update).sum()) + 1e-10 * energy
    noise = inverse.diagonal() * residual / max(a.shape[1] - len(a), 1)
    return _Gradients(values, noise, complete=residual < 4 * rounding)


def _classified_records(model: Model, tree: PrefixTree, found: _Gradients) -> Iterator[Sentence]:
    ends = found.present.nonzero().flatten().tolist() if found.complete else tree.leaves()
    for node in ends:
        yield _sentence(model, tree.ids(node), verified=found.complete)


def _predicted_records(
    model: Model, tree: PrefixTree, found: _Gradients, hidden: Tensor
) -> Iterator[Sentence]:
    reader = NextTokenReader(model, hidden)
    if not found.complete:
        for leaf in tree.leaves():
            last = reader.best_token(leaf, found.values[leaf])
            yield _sentence(model, (*tree.ids(leaf), last))
        return

    readings = {
        node: reader.read(
            node,
            found.values[node],
            known=[tree.tokens[child] for child in tree.children(node)],
            noise=float(found.noise[node]),
        )
        for node in found.present.nonzero().flatten().tolist()
    }
    weights = [weight for reading in readings.values() for weight in reading.weights.values()]
    one_record = median(weights) if weights else 1.0

    def records(node: int) -> int | None:
        """How many records go on past a prefix, if its gradient is clear enough to tell."""
        if node not in readings or not readings[node].precise:
            return None
        return round(sum(readings[node].weights.values()) / one_record)

    pending = [(node, True) for node in tree.children(ROOT)]
    while pending:
        node, verified = pending.pop(0)
        children = {tree.tokens[child]: child for child in tree.children(node)}
        # A token that the model was sure of leaves next to no gradient.
        sure = dict.fromkeys(children or [reader.likeliest[node]], one_record)
        following = readings[node].weights if node in readings else sure
        verified &= readings[node].exact if node in readings else reader.confident[node]
        for token, weight in following.items():
            ending = _copies(weight / one_record)
            if token in children:
                pending.append((children[token], verified))
                # One record can be the start of another.
                onward = records(children[token]) if records(node) else None
                ending = max(ending - onward, 0) if onward else 0
            for _ in range(ending):
                yield _sentence(model, (*tree.ids(node), token), verified=verified)


def _copies(ratio: float) -> int:
    """Count repeats of a record. In a sum, clients' records weigh differently, but not 2:1."""
    return round(ratio) if ratio > 1.5 and abs(ratio - round(ratio)) < 0.02 else 1


def _sentence(model: Model, ids: tuple[int, ...], *, verified: bool = False) -> Sentence:
    return Sentence(ids=ids, text=model.decode(ids), verified=verified)
