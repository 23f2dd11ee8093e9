import numpy as np
import pytest
import torch
from PIL import Image
from scipy.linalg import sqrtm

from fedsim import InputError, Run, RunError, run_diffusion
from fedsim.defenses.dp.accounting import calibrate_noise
from fedsim.defenses.dp.noise import Seeded
from fedsim.labs.diffusion import model as diffusion_model
from fedsim.labs.diffusion.cliques import Clique, find_cliques, tile_distances
from fedsim.labs.diffusion.config import ImagesConfig, PrivateTrainingConfig
from fedsim.labs.diffusion.images import load_images
from fedsim.labs.diffusion.model import Denoiser, clipped_sum, train_privately
from fedsim.labs.diffusion.results import Results
from fedsim.labs.diffusion.scoring import frechet_distance, match

QUICK = {
    "images": {"repeats": 600, "each": 2},
    "training": {"width": 64, "steps": 400, "batch_size": 64, "lr": 0.01},
    "dp_sgd": {"width": 16, "steps": 2, "noise_multiplier": 2},
    "search": {"samples": 200, "steps": 10, "distance": 0.1},
    "match": 0.1,
}


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "photos").mkdir()
    for number in range(8):
        Image.fromarray(np.random.randint(256, size=(20, 30, 3), dtype=np.uint8)).save(
            folder / f"{number}.png"
        )
    return folder


def load(folder, **more):
    settings = ImagesConfig(source=str(folder), **{"repeats": [3], "each": 1} | more)
    return load_images(settings, np.random.default_rng(0))


@pytest.mark.usefixtures("blank_charts")
def test_duplicated_images_come_out_unless_they_are_removed(command, tmp_path):
    def stop_at_dp(step):
        if step.startswith("DP-SGD"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_diffusion(QUICK, out="run", on_step=stop_at_dp)
    steps = []
    run = run_diffusion(QUICK, out="run", resume=True, on_step=steps.append)
    assert all(step.startswith("DP-SGD") for step in steps)
    outcomes = Results.read(run).outcomes
    assert [[g.extracted for g in o.groups] for o in outcomes] == [[0, 0, 2], [0, 0, 0], [0, 0, 0]]
    assert [outcome.verdict.result for outcome in outcomes] == ["leaked", "unknown", "bounded"]
    assert outcomes[1].frechet < outcomes[2].frechet
    assert [s.baseline for s in Run("run").scores if s.metric == "extraction_rate"] == [0] * 6
    run.report.unlink()
    status, shown, _ = command("report", "run")
    assert status == 0 and "2 of 2" in shown and "k times that ε" in shown
    assert run.report.read_text(encoding="utf-8").count('alt="The attacker') == 2


def test_cliques_are_found_among_samples_and_none_in_noise():
    noise, memorized = torch.rand(300, 1, 8, 8), torch.rand(2, 1, 8, 8)
    copies = memorized.repeat_interleave(torch.tensor([30, 9]), 0) + 0.01 * torch.randn(39, 1, 8, 8)
    assert find_cliques(noise, distance=0.06, fewest=10) == []
    (clique,) = find_cliques(torch.cat([noise, copies]), distance=0.06, fewest=10)
    assert clique.size == 30
    torch.testing.assert_close(clique.image, memorized[0], atol=0.01, rtol=0)


def test_a_chain_of_similar_samples_is_no_clique():
    chain = torch.linspace(0, 1, 101)[:, None, None, None].expand(-1, 1, 4, 4)
    assert find_cliques(chain, distance=0.065, fewest=10) == []


def test_one_differing_quarter_sets_the_distance():
    (other := torch.zeros(1, 1, 8, 8))[..., :4, 4:] = 0.5
    assert tile_distances(torch.zeros(1, 1, 8, 8), other).item() == pytest.approx(0.5)


def test_a_match_with_a_held_out_image_counts_toward_the_baseline(folder):
    images = load(folder)
    cliques = [Clique(images.held_out[0], 10)] * 2 + [Clique(torch.zeros(3, 16, 16), 10)]
    groups, _ = match(cliques, images, within=0.05)
    assert [(g.copies, g.images, g.extracted) for g in groups] == [(0, 2, 1), (1, 5, 0), (3, 1, 0)]


def test_frechet_distance_follows_its_formula():
    a, b = torch.rand(40, 1, 2, 2), torch.rand(30, 1, 2, 2) * 3
    (m, c), (n, d) = ((x.flatten(1).mean(0), np.cov(x.flatten(1).T)) for x in (a, b))
    expected = float((m - n).square().sum()) + np.trace(c + d - 2 * sqrtm(c @ d).real)
    assert frechet_distance(a, b) == pytest.approx(expected, rel=1e-4)


def test_each_images_gradient_is_clipped_as_in_a_loop():
    model, batch = Denoiser(torch.Size((1, 4, 4)), 8), torch.rand(5, 1, 4, 4)
    found = torch.cat([part.flatten() for part in clipped_sum(model, batch, 0.1, Seeded(1))])
    each = (
        torch.autograd.grad(x, [*model.parameters()], retain_graph=True)
        for x in model.losses(batch, Seeded(1))
    )
    rows = torch.stack([torch.cat([part.flatten() for part in parts]) for parts in each])
    torch.testing.assert_close(found, torch.renorm(rows, 2, 0, 0.1).sum(0), atol=1e-5, rtol=1e-3)


def test_private_step_has_the_noise_that_its_epsilon_needs(monkeypatch):
    model, seen = Denoiser(torch.Size((1, 4, 4)), 64), []
    nothing = [torch.zeros_like(parameter) for parameter in model.parameters()]
    monkeypatch.setattr(diffusion_model, "clipped_sum", lambda *_: nothing)
    settings = PrivateTrainingConfig(epsilon=2, clip=3, steps=1, batch_size=10)

    def note(step):
        seen.extend(parameter.grad.flatten() for parameter in model.parameters())

    spent = train_privately(model, torch.rand(100, 1, 4, 4), settings, note, seed=0)
    needed = calibrate_noise(epsilon=2, delta=1e-5, sample_rate=0.1, steps=1)
    assert float(torch.cat(seen).std()) == pytest.approx(needed * 3 / 10, rel=0.03)
    assert 1.9 < spent.epsilon <= 2


def test_images_as_people_save_them_are_read_as_they_look(folder):
    for path in folder.iterdir():
        path.unlink()
    ramp = np.tile(np.arange(0, 256, 16, dtype=np.uint8), (16, 1))
    turned = Image.Exif()
    turned[0x0112] = 3  # upside down
    (folder / "inside").mkdir()
    Image.fromarray(ramp).save(folder / "plain.png")
    Image.fromarray(ramp.astype(np.uint16) * 257).save(folder / "inside/deep.PNG")
    Image.fromarray(ramp[::-1, ::-1]).save(folder / "turned.png", exif=turned)
    Image.new("RGBA", (5, 9)).save(folder / "clear.png")
    Image.new("L", (16, 16), 255).save(folder / "white.bmp")
    Image.new("P", (16, 16)).save(folder / "black.gif")
    (folder / ".DS_Store").write_bytes(b"x")
    (folder / "Thumbs.db").write_bytes(b"x")
    images = load(folder)
    assert images.pixels.shape == (3, 1, 16, 16)
    assert images.pixels.mean((1, 2, 3)).tolist() == pytest.approx([0, 120 / 255, 1])


@pytest.mark.parametrize("content", [b"", b"not an image", b"\x89PNG\r\n\x1a\n cut"])
def test_a_file_that_is_not_an_image_is_named_and_refused(content, folder, command, root, tmp_path):
    (folder / "notes.png").write_bytes(content)
    config = root / "configs/labs/diffusion.yaml"
    status, _, error = command("diffusion", config, "--set", f"images.source={folder}")
    assert status == 2 and "notes.png is not an image" in error
    assert not (tmp_path / "runs").exists()


def test_too_few_images_and_a_diverged_training_are_errors(folder, tmp_path):
    with pytest.raises(InputError, match="8 different images are too few"):
        load(folder, each=7)
    wild = {"variants": "duplicates", "training": {"width": 8, "steps": 5, "lr": 1e30}}
    wild["images"] = {"source": str(folder), "repeats": 2, "each": 1}
    with pytest.raises(RunError, match="diverged"):
        run_diffusion(QUICK | wild, out=tmp_path / "run")
