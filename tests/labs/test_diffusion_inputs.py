"""The diffusion lab on users' images: its verdict, and its limits."""

import numpy as np
import pytest
import torch
from PIL import Image

import fedsim
from fedsim import InputError
from fedsim.labs.diffusion import cliques
from fedsim.labs.diffusion.cliques import Clique
from fedsim.labs.diffusion.config import ImagesConfig
from fedsim.labs.diffusion.images import ImageSet, load_images
from fedsim.labs.diffusion.results import Outcome
from fedsim.labs.diffusion.scoring import match


@pytest.mark.parametrize(("contrast", "result"), [(0.01, "unknown"), (1, "leaked")])
def test_one_match_is_a_leak_only_if_no_other_image_would_have_matched(contrast, result):
    pixels = contrast * torch.rand(99, 1, 8, 8)
    images = ImageSet(pixels, [""] * 99, torch.tensor([1] * 69 + [0] * 30))
    groups, extracted = match([Clique(pixels[0], 10)], images, within=0.05)
    outcome = Outcome(
        variant="duplicates", groups=groups, extracted=extracted, cliques=1, frechet=0, samples=[]
    )
    assert ([group.extracted for group in groups], outcome.verdict.result) == ([0, 1], result)


def test_equal_samples_are_compared_a_linear_number_of_times(monkeypatch):
    pairs, measure = [], cliques.tile_distances
    monkeypatch.setattr(
        cliques, "tile_distances", lambda a, b: pairs.append(len(a) * len(b)) or measure(a, b)
    )
    assert (
        len(cliques.find_cliques(0.01 * torch.rand(20_000, 1, 4, 4), distance=0.06, fewest=10)) == 1
    )
    assert sum(pairs) < 600 * 20_000


def read(folder):
    return load_images(
        ImagesConfig(source=str(folder), size=4, repeats=()), np.random.default_rng(0)
    )


def test_float_images_keep_their_grays_or_are_refused(tmp_path):
    for gray in (0.25, 0.5, 1):
        Image.new("F", (8, 8), gray).save(tmp_path / f"{gray}.tiff")
    assert read(tmp_path).pixels.mean((1, 2, 3)).tolist() == pytest.approx([0.25, 0.5, 1], abs=0.01)
    Image.new("F", (8, 8), 700).save(tmp_path / "raw.tiff")
    with pytest.raises(InputError, match="outside 0 to 1"):
        read(tmp_path)


def test_huge_image_is_refused_before_it_is_decoded(tmp_path):
    Image.new("1", (12_000, 12_000)).save(tmp_path / "huge.png")
    with pytest.raises(InputError, match="over 50,000,000 pixels"):
        read(tmp_path)


@pytest.mark.parametrize(
    "config",
    [
        {"images": {"source": ".", "size": 64}, "search": {"samples": 60_000}},
        {"images": {"repeats": [10_000], "each": 1000}},
        {"training": {"batch_size": 10**9}},
    ],
)
def test_sizes_that_no_memory_holds_are_refused(config):
    with pytest.raises(InputError, match=r"lower|8192"):
        fedsim.run_diffusion(config)
