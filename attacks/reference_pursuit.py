"""The pursuit at its simplest and slowest: a beam search for text whose gradient is in the update.

LoRA's update is the sum of its records' gradients. A guess at a record's beginning has a gradient
too, and the better the guess, the more of the update that explains. So grow guesses token by token,
keep the best few, and go on past a miss. Then subtract the best, and read what is left.

The method is fedsim's own. This version is for one step of SGD on a few short records that start
with known words. The built-in `pursuit` finds the first tokens, computes each token's term once,
whitens each attention head, and reads doubtful records again.

    fedsim run configs/leak.yaml --set model.lora.rank=32 --set clients.batch_size=2 \
        --set attacks=attacks/reference_pursuit.py:ReferencePursuit
"""

import copy

import torch
from torch import Tensor

from fedsim import Attack, Example, Guess, NotApplicable, Observation, Sentence
from fedsim.attacks.toolkit import Deadline, record_terms

Ids = tuple[int, ...]


class ReferencePursuit(Attack):
    """Recover sentences from LoRA's update with a beam search on exact gradients."""

    starts: list[str] = ["The", "I", "My", "We", "Please", "Patient"]
    """The words with which a record may start."""
    width: int = 4
    """How many guesses go on, and a quarter of the tokens that are tried after each."""
    lookahead: int = 3
    """How many tokens in a row may bring no better guess."""
    seconds: float = 120
    """The time after which it answers with what it has."""

    def run(self, observation: Observation) -> Guess:
        model, deadline = observation.model, Deadline("reference_pursuit", self.seconds)
        if not (names := [name for name in observation.update if ".lora_B." in name]):
            raise NotApplicable("it needs the update of LoRA's B matrices")
        layers = [model.network.get_submodule(name.removesuffix(".weight")) for name in names]
        updates = [observation.update[name].T for name in names]
        # Tokens' inputs have much in common. Whitening them makes their terms nearly orthogonal.
        lefts = [whitening(update) for update in updates]
        residual = [left @ update for left, update in zip(lefts, updates, strict=True)]
        pushed = copy.deepcopy(model.network)

        def gradients(guesses: list[Ids]) -> Tensor:
            terms = record_terms(model, layers, [Example(ids) for ids in guesses])
            white = (left @ x.mT @ g for left, (x, g) in zip(lefts, terms, strict=True))
            return torch.cat([matrices.flatten(1) for matrices in white], 1)

        def proposals(guesses: list[Ids]) -> list[Ids]:
            """Tokens whose terms the residual holds get likelier as the weights move along it."""
            ids = torch.tensor(guesses)
            before, after = (n(ids).logits[:, -1].log_softmax(1) for n in (model.network, pushed))
            slopes = (after - before) / (after - before).std(1, keepdim=True)
            tokens = (2.4 * slopes + before).topk(4 * self.width).indices.tolist()
            return [
                (*ids, token) for ids, row in zip(guesses, tokens, strict=True) for token in row
            ]

        records: list[Ids] = []
        while deadline.left():
            for name, left, matrix in zip(names, lefts, residual, strict=True):
                direction = (left.T @ matrix).T
                step = 1e-3 * direction / direction.norm().clamp(min=1e-30)
                pushed.get_parameter(name).copy_(model.parameter(name) + step)
            flat = torch.cat([matrix.flatten() for matrix in residual])
            beam, misses = [model.encode(word)[: model.frame + 1] for word in self.starts], 0
            best, best_z = Ids(), 12.0  # far above what chance gives any guess
            while misses < self.lookahead and len(beam[0]) < model.max_length and deadline.left():
                guesses = proposals(beam)
                z_scores = torch.nn.functional.normalize(gradients(guesses)) @ flat / flat.std()
                top = z_scores.topk(self.width)
                beam, misses = [guesses[row] for row in top.indices], misses + 1
                if top.values[0] > best_z:
                    best, best_z, misses = beam[0], float(top.values[0]), 0
            if not best or best in records:
                break
            records.append(best)
            target = torch.cat([(w @ u).flatten() for w, u in zip(lefts, updates, strict=True)])
            found = gradients(records)
            flat = target - torch.linalg.solve(found @ found.T, found @ target) @ found
            parts = flat.split([matrix.numel() for matrix in residual])
            residual = [part.view_as(matrix) for part, matrix in zip(parts, residual, strict=True)]
            if flat.norm() < 0.01 * target.norm():
                break
        return Guess(sequences=tuple(Sentence(ids=ids, text=model.decode(ids)) for ids in records))


def whitening(update: Tensor) -> Tensor:
    """Return the map after which an update's rows are uncorrelated, and have about one size."""
    energies, axes = torch.linalg.eigh(update @ update.T)
    return (axes * (energies.clamp(min=0) + 0.01 * energies.mean() + 1e-30).rsqrt()).T
