"""Membership and extraction, from a config to the report."""

import json
import math
import shutil
from itertools import product

import numpy as np
import pytest
import torch
from transformers import GPTNeoXConfig, GPTNeoXForCausalLM

import fedsim
from fedsim.attacks.extraction import beam_search
from fedsim.attacks.extraction.ranking import distinct
from fedsim.defenses.dp.noise import Cryptographic
from fedsim.evaluation.report.canaries import Secrets
from fedsim.evaluation.report.membership import Membership
from fedsim.evaluation.report.summary import Summary
from fedsim.evaluation.report.verdict import judge
from fedsim.evaluation.scoring import canaries
from fedsim.evaluation.scoring.verbatim import Corpus

pytestmark = pytest.mark.slow

SHADOWS = "{name: membership_shadow, models: 2}, {name: membership_lira, models: 2}"
EVERY = f"attacks=[membership_tokens, membership_update, membership_model, {SHADOWS}]"
LEARN = ("clients={count: 2, optimizer: adamw, lr: 1e-3, batch_size: 8}", "eavesdrop.keep=none")


@pytest.fixture(scope="module")
def membership_run(run_small):
    few = "data={max_records: 46, candidates: 20}", "clients.local_steps=5"
    return run_small(*LEARN, *few, EVERY, "eavesdrop={keep: first, clients: [0]}")


@pytest.fixture(scope="module")
def canary_run(run_small):
    planted = "data={max_records: 12, canaries: {repeats: [12], each: 1}}"
    steps = "clients.local_steps=7", "clients.batch_size=4", "clients.count=1", "rounds=2"
    return run_small("model.name=tiny", *LEARN, planted, *steps)


def values(run, metric, target="sum"):
    return {s.attack: s.value for s in run.scores if (s.metric, s.target) == (metric, target)}


def test_every_attack_finds_members(membership_run):
    found = values(membership_run, "auc")
    assert len(found) == 10
    assert min(value for name, value in found.items() if "." not in name) > 0.7
    assert values(membership_run, "auc", target=0).keys() == {
        "membership_tokens",
        "membership_update",
    }


def test_report_says_when_candidates_are_too_few(membership_run):
    page = membership_run.report.read_text(encoding="utf-8")
    assert values(membership_run, "tpr_at_1pct_fpr") == {}
    assert "too few for a rate" in page
    assert Membership.of(Summary.of(membership_run)).exposed[0].client in (0, 1)


def test_server_keeps_no_candidate_and_no_leftover_weights(membership_run):
    stored = b"".join(p.read_bytes() for p in membership_run.server.folder.rglob("*.json*"))
    assert {label for _, label, _ in membership_run.candidates()} == {None}
    for ids, *_ in membership_run.candidates():
        assert json.dumps(ids, separators=(",", ":")).encode() not in stored
    assert not list(membership_run.server.folder.glob("*.safetensors"))


@pytest.mark.parametrize("attack", ["membership_tokens", {"name": "membership_lira", "models": 2}])
def test_attacking_again_gives_the_same_evidence_from_the_cache(membership_run, attack, caplog):
    with caplog.at_level("INFO", "fedsim"):
        (again,) = fedsim.attack_run(membership_run, attack)
    first = next(f for f in membership_run.server.findings(1) if f.attack == again.attack)
    assert again.guess.evidence == pytest.approx(first.guess.evidence, abs=1e-4)
    assert len(list(membership_run.private.shadows.iterdir())) == 2
    assert "Training shadow" not in caplog.text


def test_evidence_adds_up_and_survives_secure_aggregation(run_small):
    run = run_small("rounds=2", "attacks=membership_tokens", "defenses=secure_aggregation")
    first, second = (run.server.findings(n)[-1].guess.evidence for n in (1, 2))
    (curve,) = Membership.of(Summary.of(run)).curves
    assert curve.roc.members[0] == max(a + b for a, b in zip(first, second, strict=True))
    assert (curve.view, curve.limit) == ("the sum", None)
    assert curve.auc.value > 0.95
    assert len(curve.roc.members) < len(curve.roc.others)  # training never reached the rest
    assert values(run, "auc", target=0) == {"membership_tokens": 0.5}


def test_control_finds_nobody(run_small):
    run = run_small("attacks=[membership_tokens, membership_model]", "data.withhold_members=true")
    assert judge(Summary.of(run)).headline.startswith("The control passed")


def test_under_dp_every_member_counts_and_the_limit_is_drawn(run_small):
    attacks = "attacks=[membership_model, extraction]", "data.canaries={repeats: [4], each: 1}"
    run = run_small(*attacks, "defenses.dp_sgd.noise_multiplier=3", "clients.count=1")
    summary = Summary.of(run)
    members, secrets = Membership.of(summary), Secrets.of(summary)
    assert {len(curve.roc.members) for curve in members.curves} == {
        len(summary.data.candidates) // 2
    }
    assert {curve.limit for curve in members.curves} == {(summary.epsilon[1], 1e-5)}
    assert (members.refuted, secrets.tally) == ((), (0, 1))
    assert secrets.groups[1].allowed > math.exp(4 * summary.epsilon[1]) / 90**3
    assert "ruled out by ε" in run.report.read_text(encoding="utf-8")


def test_a_repeated_secret_is_exposed_and_extracted(canary_run):
    unplanted, planted = Secrets.of(Summary.of(canary_run)).groups
    assert list(planted.exposure) == [0, 1, 2]
    assert planted.exposure[2] == pytest.approx(math.log2(90**3))
    assert max(planted.exposure[0], unplanted.exposure[2]) < 8
    assert (planted.extracted, unplanted.extracted) == (1, 0)
    assert planted.answers[0][0].secret not in "".join(
        path.read_text(encoding="utf-8") for path in canary_run.server.folder.glob("*.json")
    )


def test_exposure_is_near_the_exact_rank(tiny, canary_run, monkeypatch):
    monkeypatch.setattr(beam_search, "CODE_PARTS", parts := beam_search.CODE_PARTS[:10])
    monkeypatch.setattr(canaries, "_BEAM", 10)
    monkeypatch.setattr(canaries, "_SAMPLES", 30)
    every = beam_search.search(tiny, "The code is", width=1000)
    order = every.log_p.argsort(descending=True)
    assert {tiny.decode(ids) for ids in every.ids} == set(map("".join, product(parts, repeat=3)))
    for rank in (1, 500):
        secret = tiny.decode(every.ids[order[rank - 1]])
        canary = canary_run.private.data().canaries[0]
        canary = canary.model_copy(update={"prefix": "The code is", "secret": secret})
        assert canaries.exposure(tiny, canary) == pytest.approx(math.log2(90**3 / rank), abs=0.5)


def test_extract_writes_the_secret_and_confirms_it(canary_run):
    found = fedsim.extract(canary_run.path, samples=24)
    secret = canary_run.private.data().canaries[1].text
    assert found.secrets == (secret,)
    assert (found.samples[0].text, found.samples[0].confirmed) == (secret, True)
    assert not all(sample.confirmed for sample in found.samples)
    assert {m for s in found.samples for m in s.methods} == {"top_40", "temperature", "prefixes"}


def test_extract_confirms_nothing_without_the_truth(canary_run, tmp_path):
    shutil.copytree(canary_run.path, tmp_path / "run", ignore=shutil.ignore_patterns("private"))
    found = fedsim.extract(tmp_path / "run", samples=2)
    assert {sample.confirmed for sample in found.samples} == {None}


def test_extract_takes_a_family_that_has_no_adapter(tiny, texts, tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = GPTNeoXConfig(vocab_size=len(tiny.tokenizer), num_hidden_layers=1, **sizes)
    GPTNeoXForCausalLM(config).save_pretrained(tmp_path)
    tiny.tokenizer.save_pretrained(tmp_path)
    found = fedsim.extract(tmp_path, training_text=texts, samples=3, length=60)
    assert found.rankings.keys() == {"zlib", "perplexity", "lowercase", "window"}
    assert not any(sample.confirmed for sample in found.samples)


def test_a_copy_is_a_whole_record_or_a_long_run_of_words():
    corpus = Corpus(["a b c d e f", "short one"], words=4)
    tried = ["x b c d e y", "short  one", "a b c", "short", ""]
    assert [text in corpus for text in tried] == [True, True, False, False, False]


def test_near_duplicates_are_ranked_once():
    assert list(distinct(["a b c d e", "a b c d x", "v w x y z"], range(3))) == [0, 2]


def test_measured_epsilon_above_the_claim_refutes_it(run_small, on_narrow, monkeypatch):
    monkeypatch.setattr(Cryptographic, "normal", lambda self, count: np.zeros(count, np.float32))
    run = run_small(
        *(on_narrow, "attacks=membership_update", "defenses.dp_sgd.epsilon=0.5"),
        *("data={max_records: 200, candidates: 60}", "clients={batch_size: 60, lr: 0.1}"),
    )
    assert (run.result["result"], run.result["reason"]) == ("leaked", "epsilon_refuted")
    assert "beside the 0.50 that the claim allows" in run.report.read_text(encoding="utf-8")
