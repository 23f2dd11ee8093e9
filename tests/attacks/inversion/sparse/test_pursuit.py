import runpy
from dataclasses import replace
from itertools import pairwise

import pytest
import torch
from markupsafe import escape

from fedsim import Hints, Model, NotApplicable, Observation, load_model
from fedsim.attacks.inversion.auto import Sequences
from fedsim.attacks.inversion.sparse.pursuit.attack import Pursuit
from fedsim.attacks.inversion.sparse.pursuit.cached_tree import CachedTermTree
from fedsim.attacks.inversion.sparse.pursuit.dictionary import Layer
from fedsim.attacks.inversion.sparse.pursuit.plain_tree import PlainTermTree
from fedsim.attacks.inversion.sparse.pursuit.sketch import as_lora
from fedsim.attacks.toolkit import record_terms
from fedsim.models.families.base import Adapter
from fedsim.models.lora import lora_pair


def test_in_the_last_block_the_terms_add_up_to_the_gradient(texts):
    model = load_model(lora={"rank": 8})
    matrix = lora_pair(model.adapter.blocks[-1]["attention_in"][0])[1]
    records = [model.example(text) for text in texts[:3]]
    tree = CachedTermTree(model, [Layer(1, matrix)])
    terms = tree.edge_terms(tree.edges_of([record.ids for record in records]))
    (ours,) = terms.total(torch.ones(len(terms)))
    (exact,) = record_terms(model, [matrix], records).total(torch.ones(3))
    queries, _, values = (ours - exact).chunk(3, dim=1)  # earlier keys are what a term leaves out
    assert max(queries.norm(), values.norm()) < 1e-4 * exact.norm()


def test_update_with_no_signal_gives_nothing(without_signal):
    assert Pursuit().run(without_signal(load_model(lora={"rank": 32}))).sequences == ()


def test_update_that_it_does_not_cover_is_named(tiny):
    with pytest.raises(NotApplicable, match="no linear layer"):
        Pursuit().run(Observation(tiny, {}))


def step_of(root, model, *batches, lr=0.01, **options):
    step = runpy.run_path(str(root / "benchmarks/common.py"))["client_step"]
    return Observation(model, step(model, *batches, lr=lr, **options)[0])


@pytest.mark.slow
@pytest.mark.parametrize(("steps", "size"), [(1, 3), (2, 2)])
def test_first_steps_sentences_are_read_after_adamw(steps, size, root, texts):
    model = load_model(lora={"rank": 32})
    batches = [model.examples(texts[step * size :][:size]) for step in range(steps)]
    seen = step_of(root, model, *batches, lr=5e-5, optimizer=torch.optim.AdamW)
    found = Pursuit(passes=2).run(replace(seen, hints=Hints(local_steps=steps))).sequences
    assert set(texts[:size]) <= {sentence.text for sentence in found} <= set(texts[: steps * size])


@pytest.mark.slow
def test_stand_in_for_the_prompts_is_no_part_of_the_answer(root, texts):
    model = load_model(lora={"rank": 32}, template="Q: {prompt} A: {response}", loss="response")
    prompt = "Tell me what you know about it."  # the stand-in, as `tiny` knows no likeness of texts
    seen = step_of(root, model, [model.example(text, prompt=prompt) for text in texts[:2]])
    found = Pursuit(passes=2).run(seen).sequences
    assert {s.ids for s in found} == {model.example(text, prompt="").ids for text in texts[:2]}


def test_sequences_names_the_slow_attacks_on_responses_and_does_not_run_them(root, texts):
    model = load_model(lora={"rank": 8}, loss="response")
    with torch.no_grad():
        guess = Sequences().run(step_of(root, model, [model.example(texts[0])]))
    assert guess.status == "not_covered"
    assert "Try pursuit" in guess.note


@pytest.mark.download
def test_tokens_three_times_a_low_rank_are_read_and_verified(root):
    model = load_model("HuggingFaceTB/SmolLM2-135M", lora={"rank": 8})
    notes = [
        "The spare key to the garden shed is under the old piano.",
        "We owe the bank far more money than my father thinks.",
    ]
    found = Sequences().run(step_of(root, model, [model.example(n) for n in notes])).sequences
    assert sorted((s.text, s.verified) for s in found) == sorted((note, True) for note in notes)


@pytest.mark.download
def test_responses_are_read_though_their_prompts_are_unknown(root):
    template = "Q: {prompt} A: {response}"
    model = load_model(
        "HuggingFaceTB/SmolLM2-135M", lora={"rank": 32}, template=template, loss="response"
    )
    turns = [
        ("Where did you hide it?", "The spare key to the garden shed is under the old piano."),
        ("What worries you most?", "We owe the bank far more money than my father thinks."),
        ("Is anyone ill?", "My sister has been hiding her diagnosis since last winter."),
    ]
    found = Pursuit(passes=1, max_tokens=16).run(step_of(root, model, model.examples(turns)))
    read = " ".join(sentence.text for sentence in found.sequences)
    # The first word follows the unknown prompt most closely, and may be wrong.
    assert sum(response.partition(" ")[2] in read for _, response in turns) >= 2


def unknown_family(model):
    return Model(model.network, model.tokenizer, Adapter)


def test_terms_of_an_unknown_family_add_up_to_the_gradient_in_every_block(texts):
    model = unknown_family(load_model(lora={"rank": 8}))
    matrices = [pair[1] for pair in map(lora_pair, model.network.modules()) if pair]
    records = [model.example(text) for text in texts[:3]]
    tree = PlainTermTree(model, [Layer(*each) for each in enumerate(matrices)])
    terms = tree.edge_terms(tree.edges_of([record.ids for record in records]))
    exact = record_terms(model, matrices, records).total(torch.ones(3))
    for ours, true in zip(terms.total(torch.ones(len(terms))), exact, strict=True):
        assert (ours - true).norm() < 1e-4 * true.norm()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"lora": {"rank": 32}}, {}])
def test_unknown_family_is_read_with_or_without_lora(options, observe, texts):
    notes, model = sorted(texts[:3]), load_model(**options)
    seen = replace(observe(model, notes), model=unknown_family(model))
    with torch.no_grad():
        assert sorted(s.text for s in Sequences().run(seen).sequences) == notes


def test_sketch_of_a_trained_layer_is_the_update_of_an_adapter(tiny, observe, texts):
    sketch = as_lora(observe(tiny, texts[:2]))
    as_if_trained = observe(sketch.model, texts[:2]).update
    assert sketch.update
    for name, update in sketch.update.items():
        assert (update - as_if_trained[name]).norm() < 0.01 * update.norm()


@pytest.mark.slow
def test_search_that_is_cut_short_gives_fragments_that_are_scored_and_shown(run_small):
    attack = "attacks=[{name: pursuit, passes: 1}]"
    run = run_small("model.lora={rank: 16}", "clients={count: 1, batch_size: 8}", attack)
    (score,) = (score for score in run.scores if score.metric == "phrase_recall")
    assert score.value > score.baseline
    fragments = run.server.findings(1)[0].guess.fragments
    true = {pair for _, record in run.private.truths(1, (0,)) for pair in pairwise(record.ids)}
    right = [pair in true for part in fragments for pair in pairwise(part.ids)]
    assert sum(right) > 0.7 * len(right)
    assert f"…{escape(fragments[0].text)}…" in (run.path / "report.html").read_text(
        encoding="utf-8"
    )
