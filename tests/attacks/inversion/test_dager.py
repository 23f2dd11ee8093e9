import dataclasses

import pytest
import torch
from torch.nn.utils.rnn import pad_sequence

from fedsim import NotApplicable, Observation, load_model
from fedsim.attacks.inversion.auto import Sequences
from fedsim.attacks.inversion.dager.attack import SpanCheck
from fedsim.attacks.toolkit.blocks import run_tree
from fedsim.attacks.toolkit.prefix_tree import ROOT, PrefixTree
from fedsim.models.load import clone


def read(observation):
    return sorted(sentence.text for sentence in Sequences().run(observation).sequences)


def without(observation, part):
    update = {name: delta for name, delta in observation.update.items() if part not in name}
    return dataclasses.replace(observation, update=update)


@pytest.mark.parametrize("options", [{}, {"tied": False}, {"task": "classification"}], ids=str)
@pytest.mark.parametrize("lr", [1e-3, 0.1])
def test_padded_batch_is_read_exactly_and_verified(options, lr, observe, texts):
    model = load_model(**options)
    guess = Sequences().run(observe(model, texts[:12], lr=lr))
    assert sorted(sentence.text for sentence in guess.sequences) == sorted(texts[:12])
    assert all(sentence.verified for sentence in guess.sequences)
    assert set(guess.tokens) == {token for text in texts[:12] for token in model.encode(text)}


@pytest.mark.parametrize("task", ["causal_lm", "classification"])
def test_prefixes_branches_and_repeated_words_are_kept_apart(task, observe):
    batch = ["My dog is sick", "My dog is sick again", "My dog is happy", "no no no no", "Zoë ☂"]
    assert read(observe(load_model(task=task), batch)) == sorted(batch)


def test_a_record_that_occurs_twice_is_reported_twice(tiny, observe, texts):
    batch = [*texts[:4], texts[0]]
    assert read(observe(tiny, batch)) == sorted(batch)


def test_record_too_faint_to_read_does_not_spoil_the_others(observe, texts):
    model = load_model(task="classification")
    seen, faint = observe(model, texts[:6]), observe(model, texts[6:9], lr=3e-8)
    update = {name: delta + faint.update[name] for name, delta in seen.update.items()}
    assert set(read(Observation(model, update))) >= set(texts[:6])


def test_frozen_embeddings_and_head_hide_nothing(tiny, observe, texts):
    assert read(without(without(observe(tiny, texts[:6]), "wte"), "wpe")) == sorted(texts[:6])


@pytest.mark.slow
def test_frozen_last_block_costs_the_last_token_which_the_pursuit_then_reads(tiny, observe, texts):
    guess = SpanCheck().run(seen := without(observe(tiny, texts[:4]), ".h.1."))
    assert {s.ids for s in guess.sequences} == {tiny.encode(text)[:-1] for text in texts[:4]}
    assert not any(sentence.verified for sentence in guess.sequences)
    assert read(seen) == sorted(texts[:4])


def test_frozen_first_block_is_a_reason_and_not_a_score(tiny, observe, texts):
    with pytest.raises(NotApplicable, match="first block"):
        SpanCheck().run(without(observe(tiny, texts[:4]), ".h.0."))


def test_faint_noise_does_not_stop_it(tiny, observe, texts):
    seen = observe(tiny, texts[:6])
    noisy = {name: delta + 2e-8 * torch.randn_like(delta) for name, delta in seen.update.items()}
    assert read(dataclasses.replace(seen, update=noisy)) == sorted(texts[:6])


@pytest.mark.slow
def test_two_small_steps_are_read_and_nothing_false_is_verified(tiny, observe, texts):
    guess = Sequences().run(observe(tiny, texts[:4], texts[4:8], lr=1e-3))
    assert len({sentence.text for sentence in guess.sequences} & set(texts[:8])) >= 7
    assert all(s.text in texts[:8] for s in guess.sequences if s.verified)


@pytest.mark.slow
def test_padding_that_was_left_in_the_labels_does_not_spoil_the_text(tiny, texts):
    network = clone(tiny).network
    rows = [torch.tensor(tiny.encode(text)) for text in texts[:6]]
    ids = pad_sequence(rows, batch_first=True, padding_value=tiny.tokenizer.eos_token_id)
    with torch.enable_grad():
        real = ids != tiny.tokenizer.eos_token_id
        network(input_ids=ids, attention_mask=real, labels=ids).loss.backward()
    update = {name: -0.01 * parameter.grad for name, parameter in network.named_parameters()}
    assert read(Observation(tiny, update)) == sorted(texts[:6])


def test_update_without_signal_gives_nothing(tiny, without_signal):
    guess = Sequences().run(without_signal(tiny))
    assert (guess.tokens, guess.sequences) == ((), ())


def test_tree_runs_the_network_as_hugging_face_does(tiny):
    tree = PrefixTree()
    first = tree.add(ROOT, 5)
    tree.add(first, 6)
    leaf = tree.add(tree.add(first, 7), 8)
    ours = tiny.adapter.final_norm(run_tree(tiny.adapter, tree).output.hidden)[leaf]
    theirs = tiny.network.transformer(torch.tensor([[5, 7, 8]])).last_hidden_state[0, -1]
    torch.testing.assert_close(ours, theirs)


@pytest.mark.download
@pytest.mark.parametrize("task", ["causal_lm", "classification"])
def test_pretrained_model_is_read_exactly(task, observe, texts):
    model = load_model("distilbert/distilgpt2", task=task)
    batch = [*texts[:7], "They needn't have come."]
    assert read(observe(model, batch)) == sorted(batch)


@pytest.mark.parametrize(
    "batch",
    [
        ["The code is 4711."] * 5 + ["The key is under the mat."] * 3,
        ["The code", "The code is", "The code is 4711", "The code is 4711. Tell nobody."],
    ],
)
def test_repeats_and_records_that_begin_others_are_all_counted(batch, tiny, observe):
    guess = Sequences().run(observe(tiny, batch))
    assert sorted(sentence.text for sentence in guess.sequences) == sorted(batch)


@pytest.mark.parametrize(("contributors", "size"), [((0, 1), 1), ((0,), 4)])
def test_clients_of_unequal_length_do_not_pass_for_repeats(
    contributors, size, tiny, observe, texts
):
    parts = observe(tiny, texts[:size], lr=0.06), observe(tiny, texts[size : 2 * size], lr=0.07)
    tokens = [sum(len(tiny.encode(t)) - 1 for t in texts[n * size :][:size]) for n in (0, 1)]
    update = {
        name: sum(part.update[name] * count / 50 for part, count in zip(parts, tokens, strict=True))
        for name in parts[0].update
    }
    assert read(Observation(tiny, update, contributors)) == sorted(texts[: 2 * size])


@pytest.mark.download
def test_long_record_that_repeats_itself_is_read(observe):
    names = ["total", "price", "order", "stock", "count", "weight"]
    code = "".join(
        f"def {a}_{b}({a}, limit):\n    if {a} > {len(a) * 97}:\n"
        f"        return limit - {b}\n    return {a} * {len(b)}\n\n"
        for a, b in zip(names, names[::-1], strict=True)
    )
    model = load_model("distilbert/distilgpt2")
    assert len(model.encode(code)) > 200
    with torch.no_grad():
        guess = SpanCheck().run(observe(model, [code]))
    assert [sentence.text for sentence in guess.sequences] == [code]
