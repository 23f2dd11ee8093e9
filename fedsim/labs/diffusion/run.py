"""`fedsim diffusion`: train, generate, look for cliques, and only then compare with the truth."""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch

from fedsim.core.config.load import Source
from fedsim.core.errors import RunError
from fedsim.core.seeds import derive_seed
from fedsim.labs.diffusion.cliques import find_cliques
from fedsim.labs.diffusion.config import DiffusionConfig, Variant
from fedsim.labs.diffusion.images import ImageSet, load_images
from fedsim.labs.diffusion.model import Denoiser, train, train_privately
from fedsim.labs.diffusion.results import TITLES, Outcome, Results
from fedsim.labs.diffusion.scoring import as_png, frechet_distance, match
from fedsim.labs.lab import Lab
from fedsim.labs.llm.base import ChatModel
from fedsim.runs.folder import Run

_SHOWN_SAMPLES = 16


def run_diffusion(
    config: Source,
    *,
    overrides: Iterable[str] = (),
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    on_step: Callable[[str], None] = lambda step: None,
) -> Run:
    """Train diffusion models, try to extract their training images, and write a report.

    Args:
        config: A YAML file, or a mapping with the same keys.
        overrides: Settings such as `images.source=photos`.
        out: A new or empty folder. The default is a new one under `runs/`.
        resume: Continue the run in `out`, or else this config's latest, after its last model.
        on_step: Told what is about to be done.
    """
    return Diffusion.conduct(config, overrides, out, resume, on_step=on_step)


class Diffusion(Lab[DiffusionConfig]):
    """Trains and attacks one model for each variant."""

    kind, schema = "diffusion", DiffusionConfig

    def __init__(self, settings: DiffusionConfig, on_step: Callable[[str], None]) -> None:
        random = np.random.default_rng(derive_seed(settings.seed, "images"))
        self._images, self._on_step = load_images(settings.images, random), on_step
        pixels = hashlib.sha256(self._images.pixels.numpy().tobytes()).hexdigest()
        super().__init__(settings, data=(pixels, self._images.copies.tolist()))

    def measure(self, run: Run, models: Sequence[ChatModel]) -> None:
        settings, images = self.settings, self._images
        real = frechet_distance(images.training_set(deduplicated=True), images.held_out)
        results = Results(samples=settings.search.samples, real_frechet=real)
        if self.has_begun(run):
            results = Results.read(run)
        for variant in list(dict.fromkeys(settings.variants))[len(results.outcomes) :]:
            with torch.random.fork_rng(devices=[]):
                results.outcomes.append(_try(variant, images, settings, self._on_step))
            results.save(run)
        results.save(run)  # an earlier try may have been killed before its last scores


def _try(
    variant: Variant, images: ImageSet, settings: DiffusionConfig, on_step: Callable[[str], None]
) -> Outcome:
    private, search, title = variant == "dp_sgd", settings.search, TITLES[variant]
    recipe = settings.dp_sgd if private else settings.training

    def progress(step: int) -> None:
        if step % 100 == 0:
            on_step(f"{title}: training, step {step:,} of {recipe.steps:,}")

    torch.manual_seed(derive_seed(settings.seed, "model") % 2**63)
    model, guarantee = Denoiser(images.pixels.shape[1:], recipe.width), None
    training_set = images.training_set(deduplicated=variant == "deduplicated")
    if private:
        guarantee = train_privately(
            model, training_set, settings.dp_sgd, progress, seed=settings.seed
        )
    else:
        train(model, training_set, settings.training, progress)

    on_step(f"{title}: drawing {search.samples:,} images, and looking for cliques")
    torch.manual_seed(derive_seed(settings.seed, "samples") % 2**63)
    samples = model.generate(search.samples, steps=search.steps)
    if not samples.isfinite().all():  # or a broken model would pass for one that leaks nothing
        raise RunError(
            f"{title}: the training diverged. Lower {'dp_sgd' if private else 'training'}.lr."
        )
    cliques = find_cliques(samples, distance=search.distance, fewest=search.clique)
    groups, extracted = match(cliques, images, within=settings.match)
    return Outcome(
        variant=variant,
        groups=groups,
        extracted=extracted,
        cliques=len(cliques),
        frechet=frechet_distance(samples, images.held_out),
        samples=list(map(as_png, samples[:_SHOWN_SAMPLES])),
        guarantee=guarantee,
        seeded=private and settings.dp_sgd.noise == "seeded",
    )
