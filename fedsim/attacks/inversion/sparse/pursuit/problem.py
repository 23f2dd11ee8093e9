"""What stays the same throughout a pursuit, and whole records' exact gradients."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Self, TypeAlias

import torch
from torch import Tensor

from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.inversion.sparse.pursuit.beam import Grower
from fedsim.attacks.inversion.sparse.pursuit.dictionary import TermTree
from fedsim.attacks.inversion.sparse.pursuit.first_tokens import FirstTokens
from fedsim.attacks.inversion.sparse.pursuit.target import Target
from fedsim.attacks.inversion.sparse.pursuit.whitening import HeadWhitening
from fedsim.attacks.toolkit.prefix_tree import TokenIds
from fedsim.attacks.toolkit.terms import Terms

Weighted: TypeAlias = Sequence[tuple[TokenIds, float]]
"""Records, each with its weight in the update."""


@dataclass(frozen=True)
class Problem:
    """An update to explain.

    Attributes:
        target: The gradient that the records should add up to.
        tree: The dictionary.
        first_tokens: Ranks first tokens. None under a prompt.
        sample: The gradients of texts that the model wrote, stacked for each layer.
        measure: A whitening of the late layers that favors no guess, in which guesses are compared.
        update: The target in that measure, flat.
        longest: The most tokens in a record, with any prompt.
    """

    target: Target
    tree: TermTree
    first_tokens: FirstTokens | None
    sample: list[Tensor]
    measure: HeadWhitening
    update: Tensor
    longest: int
    _gradients: dict[TokenIds, Terms] = field(default_factory=dict)

    @classmethod
    def of(cls, target: Target, *, longest: int, stems: Sequence[TokenIds] = ()) -> Self:
        """Let the model write, after any known `stems`, so that whitening needs no corpus."""
        tree = target.tree()
        first_tokens = FirstTokens(target, tree) if target.early else None
        stems = stems or (first_tokens.usual() if first_tokens else [target.prompt])
        count = presets.SAMPLE_TEXTS_AFTER_PROMPT if target.prompt else presets.SAMPLE_TEXTS
        texts = tree.write(list(islice(cycle(stems), count)), tokens=presets.SAMPLE_TOKENS)
        sample = [x.mT @ g for x, g in target.gradients(texts)]
        target, late = target.without_rescaling(sample), target.late_layers
        measure = HeadWhitening(
            target.gradient[late], sample[late], target.head_width, presets.MEASURE_SHARES
        )
        update = measure.update(target.gradient[late]).flatten()
        longest = min(longest + len(target.prompt), target.model.max_length)
        return cls(target, tree, first_tokens, sample, measure, update, longest)

    def gradients(self, records: Sequence[TokenIds]) -> list[Terms]:
        """Return each record's exact gradient, as one term with a part for each position."""
        if new := [ids for ids in dict.fromkeys(records) if ids not in self._gradients]:
            terms = self.target.gradients(new)
            self._gradients.update((ids, terms[[n], : len(ids)]) for n, ids in enumerate(new))
        return [self._gradients[ids] for ids in records]

    def forget_all_but(self, records: Collection[TokenIds]) -> None:
        """Free the other gradients."""
        for ids in self._gradients.keys() - set(records):
            del self._gradients[ids]

    def residual(self, weighted: Weighted) -> list[Tensor]:
        """Return what records of these weights leave of the target, in all layers."""
        residual = self.target.gradient
        gradients = self.gradients([ids for ids, _ in weighted])
        for terms, (_, weight) in zip(gradients, weighted, strict=True):
            explained = terms.total(torch.tensor([weight]))
            residual = [whole - part for whole, part in zip(residual, explained, strict=True)]
        return residual

    def measured(self, records: Sequence[TokenIds]) -> Tensor:
        """Return the records' gradients as `update` is, one in each row."""
        late = self.target.late_layers
        matrices = ([x[0].T @ g[0] for x, g in t.layers(late)] for t in self.gradients(records))
        return torch.stack([self.measure.update(record).flatten() for record in matrices])

    def doubts(self, weighted: Weighted, unit_weight: float) -> Iterator[Tensor]:
        """Yield for each record by how many standard deviations each position's part is missing.

        A record that has less than the `unit_weight` is missing in part.
        """
        late = self.target.late_layers
        residual = self.residual([(ids, max(weight, unit_weight)) for ids, weight in weighted])
        left = self.measure.update(residual[late])[None]
        for terms in self.gradients([ids for ids, _ in weighted]):
            parts = self.measure.terms(terms.layers(late).by_part())
            products, energies = (values.sum(1) for values in self.measure.compare(parts, left))
            yield -products / (energies * left.square().mean()).sqrt().clamp(min=1e-30)

    def whitening(
        self, residual: list[Tensor], records: Sequence[TokenIds], layers: slice
    ) -> HeadWhitening:
        """Return the whitening of some layers' residual. The records' gradients join the sample."""
        sample = self.sample[layers]
        if records:
            by_record = ([x.mT @ g for x, g in t.layers(layers)] for t in self.gradients(records))
            sample = list(map(torch.cat, zip(sample, *by_record, strict=True)))
        return HeadWhitening(
            residual[layers], sample, self.target.head_width, presets.SEARCH_SHARES
        )

    def grower(
        self, residual: list[Tensor], records: Sequence[TokenIds], *, unit_weight: float
    ) -> Grower:
        """Return a grower that reads the residual."""
        whitening = self.whitening(residual, records, late := self.target.late_layers)
        white = whitening.update(residual[late])
        return Grower(self.tree, whitening, white, unit_weight, self.longest, self.target.ending)
