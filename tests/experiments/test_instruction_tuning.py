"""Runs on prompts and responses, from the loss to the report."""

import json

import pytest
import torch

from fedsim import load_model
from fedsim.evaluation.report.sentences import pairs
from fedsim.experiments.extract import extract

INSTRUCTIONS = "data.source=instructions", "clients.count=1", "clients.batch_size=2"


@pytest.fixture(scope="module")
def chat_run(run_small):
    return run_small(*INSTRUCTIONS, "data.loss=all", "attacks=sequences")


def test_loss_on_the_response_is_that_of_masked_labels():
    model = load_model(template="alpaca")
    example = model.example("It is blue.", prompt="Which colour?")
    labels = (ids := torch.tensor([example.ids])).clone()
    labels[:, : example.loss_from] = -100
    total, count = model.losses([example])
    assert model.decode(example.ids[example.loss_from :]).startswith("It is blue.")
    torch.testing.assert_close(total[0] / count[0], model.network(ids, labels=labels).loss)


@pytest.mark.slow
def test_prompts_responses_and_secrets_are_scored_apart_from_the_template(chat_run):
    scores = {s.metric: s for s in chat_run.scores if s.attack == "sequences"}
    for metric in ("rougeL", "prompt_rougeL", "response_rougeL", "secret_recall"):
        assert (scores[metric].value, scores[metric].baseline < 0.35) == (1, True)


@pytest.mark.slow
def test_report_shows_the_markers_but_not_as_recovered(chat_run):
    template = chat_run.private.data().template
    for pair in pairs(chat_run, chat_run.server.findings(1)[0]):
        assert pair.exact
        assert template.between.strip() in "".join(text for text, hit in pair.guess if not hit)


@pytest.mark.slow
@pytest.mark.parametrize("defense", ["secure_aggregation", "{dp_sgd: {noise_multiplier: 0.01}}"])
def test_flowertunes_recipe_learns_under_a_defense(defense, run_small, flowertune):
    run = run_small(*flowertune, "rounds=2", f"defenses={defense}")
    assert run.private.utility(2)["perplexity"] < run.private.utility(0)["perplexity"]


@pytest.mark.slow
def test_template_confirms_no_extracted_sample(run_small, flowertune):
    run = run_small(*flowertune, "data.template=alpaca", "data.canaries={repeats: [1], each: 1}")
    found = extract(run.path, samples=4, length=8)
    assert found.samples
    assert not any(s.confirmed or "instruction" in s.text for s in found.samples)


def test_data_command_counts_the_template_among_the_tokens(command, tmp_path):
    (tmp_path / "a.json").write_text('[{"instruction": "Hi", "input": "", "output": "Yes"}]')
    options = "--prompt=instruction", "--response=output", "--max-tokens=6", "--json"
    assert json.loads(command("data", "a.json", *options)[1])["cut"] == 1
