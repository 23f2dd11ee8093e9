import numpy as np
import pytest

from fedsim import InputError, Model, load_config
from fedsim.defenses.dp import dp_sgd, noise
from fedsim.defenses.dp.noise import Cryptographic
from fedsim.experiments.audit.bounds import separation
from fedsim.experiments.audit.run import audit


@pytest.fixture
def run_audit(on_narrow):
    def run_audit(*overrides):
        settings = {"data": {"max_records": 60}, "defenses": {"dp_sgd": {"noise_multiplier": 2}}}
        config = load_config(settings, (on_narrow, *overrides))
        return audit(config, trials=30, confidence=0.95, on_trial=lambda done: None)

    return run_audit


def no_clipping(monkeypatch):
    honest = dp_sgd.clipped_gradient_sum
    monkeypatch.setattr(
        dp_sgd, "clipped_gradient_sum", lambda *a, **k: honest(*a, **k | {"clip": 1e30})
    )


def a_tenth_of_the_noise(monkeypatch):
    honest = Cryptographic.normal
    monkeypatch.setattr(Cryptographic, "normal", lambda self, count: honest(self, count) / 10)


def noise_repeated_between_rounds(monkeypatch):
    honest, fresh = dp_sgd.DpSgd.train, noise.new_secret

    def forgetful(self, job):
        if not job.history:  # one key for all of a client's rounds
            key = fresh()
            monkeypatch.setattr(noise, "new_secret", lambda: key)
        return honest(self, job)

    monkeypatch.setattr(dp_sgd.DpSgd, "train", forgetful)


@pytest.mark.slow
def test_honest_code_stays_within_its_claim_and_the_canary_shows(run_audit):
    found = run_audit("defenses.dp_sgd.noise_multiplier=0.6", "model.task=classification")
    assert 0 < found.epsilon_lower_bound < found.claimed_epsilon
    assert not found.refuted


@pytest.mark.parametrize(
    "plant", [no_clipping, a_tenth_of_the_noise, noise_repeated_between_rounds]
)
@pytest.mark.slow
def test_planted_fault_is_caught(plant, run_audit, monkeypatch):
    plant(monkeypatch)
    found = run_audit()
    assert found.refuted
    assert found.epsilon_lower_bound > found.claimed_epsilon


@pytest.mark.slow
def test_dropout_masks_that_follow_the_row_are_caught_and_honest_ones_pass(run_audit, monkeypatch):
    settings = ("model.dropout=0.3", "defenses.dp_sgd.noise_multiplier=1.5")
    assert not run_audit(*settings).refuted
    monkeypatch.setattr(Model, "has_dropout", False)  # so the batch runs as one, on torch's stream
    assert run_audit(*settings).refuted


@pytest.mark.slow
def test_clipping_each_record_of_a_person_is_caught_and_clipping_the_person_passes(
    run_audit, six_each, monkeypatch
):
    def by_record(model, parameters, people, **options):
        records = [record for person in people for record in person]
        return dp_sgd.clipped_gradient_sum(model, parameters, records, **options)

    honest = run_audit(*six_each)
    assert (honest.unit, honest.refuted) == ("person", False)
    monkeypatch.setattr(dp_sgd, "clipped_person_sum", by_record)
    assert run_audit(*six_each).refuted


def test_bound_covers_the_true_separation_and_comes_near_it():
    generator = np.random.default_rng(0)
    draws = (generator.normal(size=(2, 600, 4)) for _ in range(200))
    bounds = [separation(a, b + 1, practice=100, confidence=0.95) for a, b in draws]
    assert np.mean(np.array(bounds) > 2) <= 0.05
    assert np.median(bounds) > 1.6


def test_config_without_dp_sgd_is_refused(run_audit):
    with pytest.raises(InputError, match="dp_sgd"):
        run_audit("defenses=top_k")
