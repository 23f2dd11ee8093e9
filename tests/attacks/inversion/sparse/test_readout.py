import dataclasses

import pytest
import torch

from fedsim import Hints, NotApplicable, Observation, load_model
from fedsim.attacks.inversion.auto import Sequences
from fedsim.attacks.inversion.dager.attack import SpanCheck
from fedsim.attacks.inversion.sparse.readout import search
from fedsim.attacks.inversion.sparse.readout.attack import Readout
from fedsim.attacks.runner import attempt
from fedsim.attacks.toolkit.prefix_cache import PrefixCache
from fedsim.data.messages import generate_messages
from fedsim.defenses.heuristics import Quantize, TopK


def share_read(guess, batch):
    assert all(sentence.text in batch for sentence in guess.sequences if sentence.verified)
    return len({sentence.text for sentence in guess.sequences} & set(batch)) / len(batch)


def test_edges_add_up_to_the_last_mlps_update(tiny, observe, texts):
    records = [tiny.encode(text) for text in texts[:3]]
    cache = PrefixCache(tiny, torch.arange(10))
    terms = cache.terms(edges := cache.edges_of(records))
    update = observe(tiny, texts[:3], lr=1.0).update["transformer.h.1.mlp.c_proj.weight"]
    torch.testing.assert_close(
        terms.total(torch.ones(len(edges))) / len(edges), update, atol=1e-6, rtol=1e-3
    )


@pytest.mark.slow
def test_it_reads_a_batch_with_more_tokens_than_the_model_is_wide(tiny, observe):
    texts = [record.text for record in generate_messages(80, seed=2)]
    seen = observe(tiny, texts)
    assert share_read(SpanCheck().run(seen), texts) < 0.5
    guess = Sequences().run(seen)
    assert share_read(guess, texts) > 0.9
    assert sum(sentence.verified for sentence in guess.sequences) > 0.8 * len(texts)


@pytest.mark.slow
def test_it_reads_the_signs_that_adamw_leaves(tiny, observe, texts):
    guess = Sequences().run(observe(tiny, texts[:4], lr=5e-5, optimizer=torch.optim.AdamW))
    assert share_read(guess, texts[:4]) == 1
    assert set(guess.tokens) == {token for text in texts[:4] for token in tiny.encode(text)}


@pytest.mark.slow
def test_it_reads_through_dropout(observe, texts):
    seen = observe(load_model(dropout=0.1), texts[:6])
    guess = Sequences().run(dataclasses.replace(seen, hints=Hints(dropout=0.1)))
    assert share_read(guess, texts[:6]) >= 0.5
    assert "dropout" in guess.note


@pytest.mark.slow
def test_it_reads_several_steps_from_halfway_and_counts_a_heavy_record_once(
    tiny, observe, texts, monkeypatch
):
    models, start = [], search.start
    monkeypatch.setattr(search, "start", lambda *given: models.append(given[1]) or start(*given))
    short = sorted(texts, key=len)[:1]
    seen = observe(tiny, *[texts[:2], texts[2:4], short] * 2, lr=0.003)
    assert sorted(s.text for s in Sequences().run(seen).sequences) == sorted(texts[:4] + short)
    (halfway,) = models  # the search started again, at other weights
    name = tiny.sample_name
    moved = halfway.parameter(name) - tiny.parameter(name)
    assert 0.3 < moved.norm() / seen.update[name].norm() < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("defense", [TopK(keep=0.1), Quantize(bits=4)], ids=str)
def test_it_reads_through_pruning_and_quantization(defense, tiny, observe, texts):
    plain = {name: delta.numpy() for name, delta in observe(tiny, texts[:3]).update.items()}
    update = {k: torch.from_numpy(a) for k, a in defense.transform(plain, None).items()}
    guess = Readout(passes=3).run(Observation(tiny, update))
    assert share_read(guess, texts[:3]) > 0.6
    assert set(guess.tokens) == {token for text in texts[:3] for token in tiny.encode(text)}


@pytest.mark.slow
def test_it_needs_only_the_last_mlp(tiny, observe, texts):
    seen = observe(tiny, texts[:4])
    last = {name: delta for name, delta in seen.update.items() if ".h.1.mlp" in name}
    assert share_read(Sequences().run(dataclasses.replace(seen, update=last)), texts[:4]) == 1


@pytest.mark.slow
def test_it_reads_records_between_start_and_end_tokens(tiny, texts):
    end = tiny.tokenizer.eos_token_id
    records = {(end, *tiny.encode(text), end) for text in texts[:4]}
    with torch.enable_grad():
        loss = sum(tiny.network(x, labels=x).loss for x in (torch.tensor([r]) for r in records))
        names, parameters = zip(*tiny.network.named_parameters(), strict=True)
        update = {k: -g for k, g in zip(names, torch.autograd.grad(loss, parameters), strict=True)}
    assert {s.ids for s in Readout().run(Observation(tiny, update)).sequences} == records


def test_when_time_is_up_it_says_so(tiny, observe, texts):
    found = attempt(
        "readout", Readout(seconds=1e-3), observe(tiny, texts[:4]), server_round=1, target=0
    )
    assert found.guess.tokens
    assert (found.status, "time ran out" in found.remark) == ("out_of_time", True)


def test_update_without_signal_gives_nothing(tiny, without_signal):
    assert Readout().run(without_signal(tiny)).sequences == ()


def test_classifier_is_a_reason_and_not_a_score(observe, texts):
    with pytest.raises(NotApplicable, match="classifier"):
        Readout().run(observe(load_model(task="classification"), texts[:2]))


@pytest.mark.slow
@pytest.mark.parametrize("noise", [0.0005, 0.002])
def test_it_reads_a_long_record_that_clipping_made_lighter_than_a_short_one(noise, tiny, observe):
    texts = ["Mein Passwort ist Käsebrötchen42.", "Please don't tell Omar about my insomnia."]
    update = {k: noise * torch.randn_like(p) for k, p in tiny.network.named_parameters()}
    for own in (observe(tiny, [text]).update for text in texts):
        norm = torch.stack([part.norm() for part in own.values()]).norm()
        update = {name: part + own[name] / norm for name, part in update.items()}
    hints = Hints(optimizer="sgd", local_steps=1, defenses={"dp_sgd": {}})
    assert share_read(Sequences().run(Observation(tiny, update, hints=hints)), texts) == 1


def test_false_records_from_another_method_do_not_set_the_weight(tiny, observe, texts):
    seen, false = observe(tiny, texts[:2]), tiny.encode(texts[0])[::-1]
    assert share_read(Readout().continue_from(seen, [false]), texts[:2]) == 1
