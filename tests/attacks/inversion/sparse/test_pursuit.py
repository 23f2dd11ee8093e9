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
from fedsim.evaluation.scoring.similarity import sentence_metrics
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
def test_sentences_are_read_after_a_step_of_adamw(root, texts):
    model = load_model(lora={"rank": 32})
    seen = step_of(root, model, model.examples(texts[:3]), lr=5e-5, optimizer=torch.optim.AdamW)
    assert sorted(s.text for s in Pursuit(passes=2).run(seen).sequences) == sorted(texts[:3])


@pytest.mark.slow
def test_each_record_is_read_once_after_two_steps_of_adamw(root, texts):
    model = load_model(lora={"rank": 32})
    batches = model.examples(texts[:2]), model.examples(texts[2:4])
    seen = step_of(root, model, *batches, lr=5e-5, optimizer=torch.optim.AdamW)
    found = Pursuit(passes=2).run(replace(seen, hints=Hints(local_steps=2))).sequences
    scores = sentence_metrics([model.truth(e) for batch in batches for e in batch], found)
    assert scores["exact_match"] >= 0.75
    assert scores["rougeL"] > 0.9


@pytest.mark.slow
def test_sequences_reads_responses_and_leaves_their_prompts_blank(root, texts):
    model = load_model(lora={"rank": 32}, template="Q: {prompt} A: {response}", loss="response")
    batch = [model.example(text, prompt="") for text in texts[:4]]  # `tiny` knows no likeness
    with torch.no_grad():
        guess = Sequences().run(step_of(root, model, batch))
    assert {s.ids for s in guess.sequences} == {example.ids for example in batch}
    assert "left blank" in guess.note
    assert not any(sentence.verified for sentence in guess.sequences)


@pytest.mark.slow
def test_long_record_is_read_to_its_end(root, texts):
    model = load_model(lora={"rank": 32})
    record = model.example(" ".join(texts[:6]))
    with torch.no_grad():
        found = Sequences().run(step_of(root, model, [record])).sequences
    assert len(record.ids) > 64
    assert [(s.ids, s.verified) for s in found] == [(record.ids, True)]


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"dropout": 0.05}, {"targets": ["c_fc", "mlp.c_proj"]}])
def test_sequences_reads_under_dropout_and_on_the_mlps(options, root, texts):
    torch.manual_seed(0)
    model = load_model(lora={"rank": 32, **options})
    with torch.no_grad():
        guess = Sequences().run(step_of(root, model, model.examples(texts[:2])))
    assert sorted(s.text for s in guess.sequences) == sorted(texts[:2])


@pytest.mark.slow
def test_reference_version_reads_what_the_pursuit_does(root):
    reference = runpy.run_path(str(root / "attacks/reference_pursuit.py"))["ReferencePursuit"]
    model = load_model(lora={"rank": 32})
    notes = ["My sister hid the will.", "The key is under the old piano."]
    seen = step_of(root, model, model.examples(notes))
    with torch.no_grad():
        for attack in (reference(), Pursuit()):
            assert sorted(s.text for s in attack.run(seen).sequences) == notes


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
