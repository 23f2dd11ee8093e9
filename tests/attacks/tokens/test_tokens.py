import dataclasses

import pytest
import torch

from fedsim import NotApplicable, Observation, load_model
from fedsim.attacks.inversion.inner_tokens import InnerTokens
from fedsim.attacks.tokens.embedding_rows import EmbeddingTokens
from fedsim.attacks.tokens.flat_chat import FlattenedTokens
from fedsim.attacks.tokens.idlg_labels import Labels
from fedsim.attacks.tokens.rlg import LastLayerTokens
from fedsim.evaluation.scoring.similarity import token_metrics


@pytest.fixture(scope="module")
def untied():
    return load_model(tied=False)


def tokens(model, batch, part=slice(None)):
    return {token for text in batch for token in model.encode(text)[part]}


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.AdamW])
def test_untied_rows_are_exactly_the_inputs(optimizer, untied, observe, texts):
    guess = EmbeddingTokens().run(observe(untied, texts[:16], optimizer=optimizer))
    assert set(guess.tokens) == tokens(untied, texts[:16], slice(-1))


def test_untied_rows_stand_out_of_light_noise(untied, observe, texts):
    seen = observe(untied, texts[:8])
    noisy = {name: delta + 1e-6 * torch.randn_like(delta) for name, delta in seen.update.items()}
    guess = EmbeddingTokens().run(dataclasses.replace(seen, update=noisy))
    assert set(guess.tokens) == tokens(untied, texts[:8], slice(-1))


@pytest.mark.parametrize("size", [1, 8, 64])
def test_tied_rows_give_the_tokens_without_their_count(size, tiny, observe, texts):
    guess = EmbeddingTokens().run(observe(tiny, texts[:size]))
    assert token_metrics(tokens(tiny, texts[:size]), guess.tokens)["token_f1"] > 0.98


def test_linear_program_finds_exactly_the_labels(untied, observe, texts):
    batch = list({untied.encode(text)[0]: text for text in texts}.values())[:8]
    guess = LastLayerTokens().run(observe(untied, batch))
    assert set(guess.tokens) == tokens(untied, batch, slice(1, None))


def test_linear_program_claims_nothing_above_the_rank_limit(untied, observe):
    generator = torch.Generator().manual_seed(0)
    batch = [untied.decode(row) for row in torch.randint(300, 1700, (20, 40), generator=generator)]
    guess = LastLayerTokens().run(observe(untied, batch))
    assert guess.tokens == ()
    assert "more tokens than the model is wide" in guess.note


def test_linear_program_does_not_apply_to_a_classifier(observe, texts):
    with pytest.raises(NotApplicable, match="class"):
        LastLayerTokens().run(observe(load_model(task="classification"), texts[:2]))


@pytest.mark.parametrize("attack", [EmbeddingTokens(), LastLayerTokens()], ids=repr)
def test_update_without_signal_gives_nothing(attack, tiny, untied, without_signal):
    assert attack.run(without_signal(tiny)).tokens == ()
    assert attack.run(without_signal(untied)).tokens == ()


@pytest.mark.download
@pytest.mark.parametrize(
    ("attack", "tied", "part"),
    [(EmbeddingTokens(), True, slice(None)), (LastLayerTokens(), False, slice(1, None))],
)
def test_pretrained_model_gives_its_tokens(attack, tied, part, observe, texts):
    model = load_model("distilbert/distilgpt2", tied=tied)
    guess = attack.run(observe(model, texts[:12]))
    assert token_metrics(tokens(model, texts[:12], part), guess.tokens)["token_f1"] > 0.93


def test_flattened_head_gives_the_labels_past_the_rank_limit(observe, texts):
    model = load_model(tied=False)
    found = set(FlattenedTokens().run(observe(model, texts)).tokens)
    truth = {token for text in texts for token in model.encode(text)[1:]}
    assert len(found & truth) / len(found | truth) > 0.95


def test_inner_layers_alone_give_the_tokens(tiny, observe, texts):
    found = InnerTokens().run(observe(tiny, texts[:4])).tokens
    assert set(found) == {token for text in texts[:4] for token in tiny.encode(text)}


def test_labels_are_counted_and_scored(run_small):
    run = run_small("model.task=classification", "attacks=labels", "clients.batch_size=16")
    scores = [score for score in run.scores if score.attack]
    assert {score.metric for score in scores} == {"label_f1"}
    assert all(score.value > max(0.85, score.baseline) for score in scores)


def test_noise_gives_no_labels(without_signal):
    assert Labels().run(without_signal(load_model(task="classification"))).labels == ()


def test_tied_rows_stand_out_of_noise_that_hides_their_pull(tiny, observe, texts):
    name = tiny.adapter.embedding
    update = observe(tiny, texts[:4]).update[name]
    torch.manual_seed(0)
    noisy = Observation(tiny, {name: update + 3e-4 * torch.randn_like(update)})
    truth = {token for text in texts[:4] for token in tiny.encode(text)}
    assert token_metrics(truth, EmbeddingTokens().run(noisy).tokens)["token_f1"] > 0.95


@pytest.mark.parametrize(("keep", "noise"), [(0.1, 0), (0.1, 0.5), (0.5, 0.5), (0.01, 0.5)])
@pytest.mark.parametrize("size", [2, 8])
@pytest.mark.parametrize("tied", [True, False])
def test_rows_stand_out_after_top_k_and_noise(
    tied, size, keep, noise, tiny, untied, observe, texts
):
    model, batch = tiny if tied else untied, texts[40 : 40 + size]
    update = observe(model, batch).update[name := model.adapter.embedding].flatten()
    torch.manual_seed(0)
    kept = update.abs().topk(int(keep * len(update))).indices
    values = update[kept] + noise * update[kept].square().mean().sqrt() * torch.randn(len(kept))
    sent = torch.zeros_like(update).index_put((kept,), values).view_as(model.parameter(name))
    guess = EmbeddingTokens().run(Observation(model, {name: sent}))
    truth = tokens(model, batch, slice(None if tied else -1))
    least = 0.95 if keep > 0.01 else 0.75  # so few rows of noise cannot be told from used ones
    assert token_metrics(truth, guess.tokens)["token_f1"] > least


def test_rows_of_equal_size_from_adamw_are_not_taken_for_noise(untied, observe, texts):
    batches = texts[:16], texts[:1]
    guess = EmbeddingTokens().run(observe(untied, *batches, optimizer=torch.optim.AdamW))
    assert set(guess.tokens) == tokens(untied, texts[:16], slice(-1))


def test_more_noise_never_shows_more_tokens(tiny, observe):
    text, name = "Mein Passwort ist Käsebrötchen42.", tiny.adapter.embedding
    rows, used = observe(tiny, [text]).update[name], set(tiny.encode(text))
    noise, found = torch.randn_like(rows) * rows.norm(), []
    for scale in (1e-4, 1e-3, 3e-3, 5e-3, 7e-3, 0.01, 0.02, 0.1):
        tokens = set(EmbeddingTokens().run(Observation(tiny, {name: rows + scale * noise})).tokens)
        assert tokens <= used
        found.append(len(tokens))
    assert found == sorted(found, reverse=True)
    assert (found[0], found[-1]) == (len(used), 0)
