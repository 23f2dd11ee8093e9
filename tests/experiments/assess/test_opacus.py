"""An app's ε, from what Opacus really did."""

from copy import deepcopy

import pytest
from opacus.accountants import PRVAccountant
from transformers import BertConfig, BertModel

from fedsim.evaluation.report.summary import Summary
from fedsim.evaluation.report.verdict import judge


def opacus_epsilon(noise, rate, steps, delta):
    accountant = PRVAccountant()
    accountant.history = [(noise, rate, steps)]
    return accountant.get_epsilon(delta)


def test_a_script_is_bounded_at_the_epsilon_and_delta_that_it_asked_opacus_for(assessed):
    run = assessed("private_script")
    own = float((run.private.folder / "epsilon").read_text())
    assert run.result["result"] == "bounded"
    assert (run.result["epsilon"], run.result["delta"]) == (pytest.approx(own, rel=0.01), 1e-6)
    assert "afresh" not in " ".join(judge(Summary.of(run)).details)


def test_rounds_compose_although_the_apps_accountant_starts_afresh(assessed):
    run = assessed("private_app")
    details = " ".join(judge(Summary.of(run)).details)
    assert run.result["result"] == "bounded"
    assert run.result["epsilon"] == pytest.approx(opacus_epsilon(1.5, 1 / 3, 6, 1e-6), rel=0.01)
    assert "accountant starts afresh each round" in details
    assert "No ε covers the other values that clients send: loss, num-examples." in details
    assert run.server.config().clients.batch_size == 8  # and no batch's own size


@pytest.mark.parametrize("way", ["ghost", "token_means_of_each_record"])
def test_the_right_ways_to_do_what_is_often_done_wrong_are_bounded(assessed, way):
    assert assessed("private_script", mistake=way, seconds=1e-6).result["result"] == "bounded"


def test_a_head_on_features_from_before_is_bounded_for_all_their_records(assessed):
    run = assessed("private_head_on_features")
    assert (run.result["result"], run.private.data().records) == ("bounded", (32,))
    assert run.result["epsilon"] == pytest.approx(opacus_epsilon(1.5, 1 / 4, 4, 1e-5), rel=0.01)


@pytest.mark.parametrize(
    ("name", "mistake", "reason"),
    [
        ("private_script", "seeded", "epsilon_simulated"),
        ("private_script", "own_loader", "not_poisson_sampled"),
        ("private_script", "token_mean", "loss_mixes_records"),
        ("private_script", "skips_a_batch", "not_poisson_sampled"),
        ("private_script", "token_sum", "loss_mixes_records"),
        ("private_script", "token_padding", "loss_mixes_records"),
        ("private_script", "class_weights", "loss_mixes_records"),
        ("private_script", "ghost_with_own_loss", "update_without_noise"),
        ("private_script", "step_by_hand", "update_without_noise"),
        ("private_app", "arrays_in_evaluation", "update_without_noise"),
        ("private_script", "plain_step", "update_without_noise"),
        ("private_app", "same_noise", "epsilon_simulated"),
        ("private_app", "counts_in_a_buffer", "update_without_noise"),
    ],
)
def test_a_mistake_that_opacus_does_not_notice_is_never_bounded(assessed, name, mistake, reason):
    result = assessed(name, mistake=mistake, seconds=1e-6).result
    assert (result["result"], result["reason"]) == ("unknown", reason)
    assert (result["epsilon"] is None) == (reason != "epsilon_simulated")


@pytest.mark.slow
def test_the_classifier_example_with_noise_passes_the_gate(assessed, command, root, tiny, tmp_path):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    BertModel(BertConfig(vocab_size=len(tiny.tokenizer), **sizes)).save_pretrained(tmp_path)
    (tokenizer := deepcopy(tiny.tokenizer)).pad_token = tiny.tokenizer.eos_token
    tokenizer.save_pretrained(tmp_path)
    settings = {"model-name": str(tmp_path), "noise-multiplier": 1.0, "seed": 0x5EED_9E37_79B9_7F4A}
    run = assessed("example_app", folder=str(root / "examples/flower-classifier"), **settings)
    assert run.result["epsilon"] == pytest.approx(opacus_epsilon(1, 1 / 6, 12, 1e-5), rel=0.01)
    assert command("report", run.path, "--require", "bounded", "--max-epsilon", 8)[0] == 0
