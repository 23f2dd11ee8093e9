"""What each training gave away, and what that means."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from pydantic import model_validator

from fedsim.core.frozen import Frozen
from fedsim.core.privacy import Guarantee, Protection
from fedsim.evaluation.report import formats
from fedsim.evaluation.report.guarantees import make_claim
from fedsim.evaluation.report.verdict import Verdict, claim_in_words
from fedsim.evaluation.scoring.intervals import surely_above, wilson
from fedsim.labs.diffusion.config import Variant
from fedsim.labs.results import LabResults, Table, lab_score
from fedsim.runs.folder import Score

TITLES = {"duplicates": "No defense", "deduplicated": "Duplicates removed", "dp_sgd": "DP-SGD"}


class Group(Frozen):
    """The images that have some number of copies in the data. Held-out ones have 0."""

    copies: int
    images: int
    extracted: int

    @property
    def label(self) -> str:
        """Its heading."""
        return {0: "Held out", 1: "1 copy"}.get(self.copies, f"{self.copies} copies")

    @property
    def rate(self) -> float:
        """The share that was extracted."""
        return self.extracted / self.images


class Extracted(Frozen):
    """An image beside the attacker's copy. Both are PNG files in base64.

    It is `unlike_others` if the copy is far from every other image, and so cannot match by chance.
    """

    name: str
    copies: int
    clique: int
    distance: float
    original: str
    found: str
    unlike_others: bool = False


class Outcome(Frozen):
    """One training, and the attack on it.

    Attributes:
        groups: By rising number of copies, so the held-out images come first.
        extracted: The images with most copies first.
        cliques: How many the attack named, rightly or not.
        frechet: The Fréchet distance between the pixels of samples and of held-out images.
        samples: The first few, as PNG files in base64.
        seeded: Whether the guarantee's noise follows from the seed.
    """

    variant: Variant
    groups: list[Group]
    extracted: list[Extracted]
    cliques: int
    frechet: float
    samples: list[str]
    guarantee: Guarantee | None = None
    seeded: bool = False

    @model_validator(mode="before")
    @classmethod
    def _from_format_2(cls, stored: dict[str, Any]) -> dict[str, Any]:
        """It had `conditions` on a guarantee only if the noise was seeded."""
        return {"seeded": bool(stored.get("conditions"))} | stored

    @property
    def title(self) -> str:
        """Its heading."""
        return TITLES[self.variant]

    @property
    def verdict(self) -> Verdict:
        """Leaked if some group surely beats the held-out images, or one image surely came back."""
        held_out, *trained = self.groups
        details = [f"Of {held_out.images:,} held-out images, it matched {held_out.extracted}."]
        claim = None
        if spent := self.guarantee:
            protection = Protection(unit="record", seeded=self.seeded)
            claim = make_claim(spent.epsilon, spent.delta, protection)
            details.append(
                f"{claim_in_words(claim)} A record is one copy. An image with k copies gets only "
                "k times that ε, so the bound says little or nothing about duplicated ones."
            )
        level = 1 - 0.05 / len(trained)
        baseline = wilson(held_out.rate, held_out.images, level)
        singled_out = {image.copies for image in self.extracted if image.unlike_others}
        sure = [
            group
            for group in trained
            if surely_above(wilson(group.rate, group.images, level), baseline)
            or (group.copies in singled_out and not held_out.extracted)
        ]
        if sure:
            found = formats.count(sum(group.extracted for group in trained), "training image")
            fewest = "1 copy" if self.variant == "deduplicated" else sure[0].label
            headline = f"The model gave away {found}, from as few as {fewest}."
            return Verdict("leak", headline, tuple(details))
        if claim and not claim.flaw:
            headline = "ε bounds what any attack can learn of an image that comes once."
            return Verdict("bounded", headline, tuple(details))
        caution = "That is not privacy: more samples or a stronger attack may find some."
        return Verdict("unknown", "This attack showed no leak.", (caution, *details))


class Results(LabResults):
    """A whole run.

    Attributes:
        samples: How many images each model drew.
        real_frechet: The Fréchet distance of the training images themselves, as a baseline.
    """

    samples: int
    real_frechet: float
    outcomes: list[Outcome] = []

    def table(self) -> Table:
        """Return the images extracted of each group, and the cost."""
        groups = self.outcomes[0].groups if self.outcomes else []
        rows = [
            [o.title, *(f"{g.extracted} of {g.images}" for g in o.groups), f"{o.frechet:.2f}"]
            for o in self.outcomes
        ]
        return Table(["", *(group.label for group in groups), "Fréchet distance"], rows)

    def scores(self) -> Iterator[Score]:
        for outcome in self.outcomes:
            held_out, *trained = outcome.groups
            score = partial(lab_score, variant=outcome.variant, copies=None)
            for g in trained:
                yield score("extraction_rate", g.rate, held_out.rate, "cliques", copies=g.copies)
            yield score("frechet_distance", outcome.frechet, self.real_frechet)
            if outcome.guarantee:
                yield score("epsilon", outcome.guarantee.epsilon, None)
