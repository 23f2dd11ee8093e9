import math

import pytest
import yaml
from opacus.accountants import PRVAccountant

import fedsim
from fedsim.core.privacy import DpEvent
from fedsim.experiments.tune import search, space
from fedsim.experiments.tune.accounting import search_epsilon


# From `RepeatAndSelectDpEvent` of Google's dp_accounting library.
@pytest.mark.parametrize(("mean", "reference"), [(3, 3.5217), (10, 5.5069)])
def test_cost_of_a_search_is_that_of_an_independent_accountant(mean, reference):
    trial = DpEvent(sample_rate=0.1, noise_multiplier=2, steps=100)
    assert search_epsilon([trial], mean=mean, delta=1e-5) == pytest.approx(reference, rel=0.01)


@pytest.mark.slow
def test_tuned_config_runs_learns_and_carries_what_the_search_spent(
    command, tmp_path, narrow_folder, monkeypatch
):
    # So that neither chance nor the machine's speed decides which trials are run.
    timed = space._seconds
    monkeypatch.setattr(space, "_seconds", lambda *given: timed(*given) and (2e-4, 0.004))
    monkeypatch.setattr(search, "new_secret", lambda: bytes(32))
    rows = "".join(
        f"{'rent loan' if n % 2 else 'otter owl'} {n},{'ab'[n % 2]}\n" for n in range(600)
    )
    (tmp_path / "notes.csv").write_text(f"text,kind\n{rows}")
    config = {
        "model": {"name": str(narrow_folder), "task": "classification"},
        "data": {"source": "notes.csv", "label": "kind", "classes": ["a", "b"]},
        "attacks": [],
    }
    (tmp_path / "mine.yaml").write_text(yaml.safe_dump(config))
    status, out, _ = command("tune", "mine.yaml", "--epsilon", 3, "--seconds", 20, "--out", "found")
    assert status == 0
    assert (tmp_path / "found/quality.png").read_bytes().startswith(b"\x89PNG")

    run = fedsim.run(tmp_path / "found/config.yaml", out=tmp_path / "run")
    assert (run.result["result"], run.result["epsilon"]) == ("bounded", pytest.approx(3, abs=0.05))
    assert [score.value for score in run.scores if score.metric == "accuracy"][-1] > 0.9
    spent = run.server.config().defenses["dp_sgd"]["tuning_epsilon"]
    assert spent > 3
    assert f"another ε = {spent:g}" in out
    assert f"a further ε of {spent:g}" in run.report.read_text(encoding="utf-8")

    theirs = yaml.safe_load((tmp_path / "found/opacus.yaml").read_text(encoding="utf-8"))
    rate = 1 / math.ceil(180 / theirs["batch_size"])
    steps = theirs["rounds"] * theirs["steps_per_round"]
    (accountant := PRVAccountant()).history = [(theirs["noise_multiplier"], rate, steps)]
    assert accountant.get_epsilon(1e-5) == pytest.approx(3, abs=0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--epsilon 0", "--epsilon"),
        ("--epsilon 1 --set strategy=fedadam", "Only FedAvg"),
        ("--epsilon 1 --seconds 0.01", "no time for a search"),
    ],
)
def test_what_cannot_be_tuned_is_refused(options, message, command, root):
    status, _, errors = command("tune", root / "configs/leak.yaml", *options.split())
    assert status == 2
    assert message in errors
