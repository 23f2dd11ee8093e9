import copy
import runpy

import pytest
import torch
import transformers

import fedsim
from fedsim.core.config.schema import ClientsConfig
from fedsim.models.load import load_model
from fedsim.models.model import Example
from fedsim.models.training.job import Job
from fedsim.models.training.optimizer import learning_rate, make_optimizer
from fedsim.models.training.sgd import train_minibatches


@pytest.fixture(autouse=True)
def narrower_tiny(monkeypatch):
    monkeypatch.setattr("fedsim.models.tiny._WIDTH", 64)


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_steps_get_the_rates_of_hugging_faces_schedule(schedule):
    settings = ClientsConfig(
        lr=0.1, local_steps=7, schedule=schedule, schedule_over="steps", warmup=2
    )
    theirs = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    scheduler = transformers.get_scheduler(schedule, theirs, 2, 7)
    for step in range(7):
        ours = learning_rate(settings, step=step, server_round=3, rounds=5)
        assert ours == pytest.approx(scheduler.get_last_lr()[0])
        theirs.step()
        scheduler.step()


def test_each_round_has_one_rate_that_falls_toward_the_least():
    settings = ClientsConfig(lr=0.5, min_lr=0.1, schedule="cosine")
    rates = [learning_rate(settings, step=9, server_round=n, rounds=2) for n in (1, 2)]
    assert rates == pytest.approx([0.5, 0.3])


def test_step_clips_the_gradient_and_decays_only_matrices():
    matrix, bias = (torch.nn.Parameter(torch.ones(shape)) for shape in ((1, 1), (1,)))
    matrix.grad, bias.grad = torch.full((1, 1), 30.0), torch.full((1,), 40.0)
    settings = ClientsConfig(lr=0.1, weight_decay=2, max_grad_norm=5)
    make_optimizer([matrix, bias], settings, server_round=1, rounds=1).step()
    assert (matrix.item(), bias.item()) == pytest.approx((1 - 0.3 - 0.2, 1 - 0.4))


def test_under_bfloat16_the_adapter_keeps_steps_that_it_would_round_away():
    model = load_model(dtype="bfloat16", lora={"dropout": 0.1})
    assert {model.parameter(name).dtype for name in model.base} == {torch.bfloat16}
    before, settings = (
        model.weights(model.own),
        ClientsConfig(lr=1e-6, optimizer="adamw", local_steps=2),
    )
    train_minibatches(Job(model, [Example((5, 9, 7))], settings, rounds=1, seed=0))
    assert all((array != before[name]).any() for name, array in model.weights(model.own).items())


@pytest.mark.slow
def test_whole_model_learns_in_bfloat16_and_the_verdict_can_name_it(run_small):
    settings = "model.dtype=bfloat16", "clients={count: 1, batch_size: 2}", "attacks=span_check"
    run = run_small(*settings, "data.max_held_out=2")
    before, after = (score.value for score in run.scores if score.metric == "perplexity")
    assert after < before
    assert "bfloat16 rounds" in run.server.findings(1)[0].remark
    assert fedsim.load_model(str(run.path / "model")).network.dtype == torch.float32


@pytest.mark.slow
def test_client_trains_the_adapter_that_hugging_faces_trainer_does(root, tmp_path):
    model = load_model()
    tokenizer = copy.deepcopy(model.tokenizer)
    tokenizer.pad_token = tokenizer.eos_token
    for part in (model.network, tokenizer):
        part.save_pretrained(tmp_path)
    benchmark = runpy.run_path(str(root / "benchmarks/trainer_parity.py"))
    difference, change = benchmark["compare"](str(tmp_path), benchmark["EVERYTHING"])
    assert difference < 1e-5 < change / 10
