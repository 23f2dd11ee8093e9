"""The whole protocol, through Flower messages."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
from flwr.app import ConfigRecord, RecordDict
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsim import InputError, RunError
from fedsim.federation.aggregation.ckks.plugin import Homomorphic
from fedsim.federation.aggregation.collector import RoundAborted
from fedsim.federation.aggregation.secagg.messages import KEY, MASKED, PAYLOAD, Stage
from fedsim.federation.aggregation.secagg.plugin import SecureAggregation
from fedsim.federation.aggregation.staged import StagedCollector
from fedsim.federation.serde import to_record


def check_round(federation, drops):
    assert federation.error(federation.round()) < 1e-4
    uploaded = [n for n in range(len(federation.clients)) if drops.get(n) in (None, Stage.UNMASK)]
    assert federation.stats.contributors == tuple(uploaded)
    assert federation.stats.dropped.keys() == drops.keys()


def test_every_pattern_of_dropouts_among_three_gives_the_mean_or_nothing(federate):
    for pattern in product([None, *Stage], repeat=3):
        drops = {client: stage for client, stage in enumerate(pattern) if stage}
        federation = federate(drops, count=3)
        if len(drops) < 2:
            check_round(federation, drops)
            continue
        with pytest.raises(RoundAborted):
            federation.round()
        assert all(upload.masked for upload in federation.heard)


@given(st.dictionaries(st.integers(0, 4), st.sampled_from(Stage), max_size=2))
def test_masked_mean_equals_the_plain_one_with_dropouts_down_to_the_threshold(federate, drops):
    check_round(federate(drops), drops)


@settings(max_examples=6)
@given(st.dictionaries(st.integers(0, 19), st.sampled_from(Stage), min_size=2, max_size=2))
def test_sparse_graph_gives_the_mean_within_its_dropout_bound(federate, drops):
    federation = federate(drops, protocol=SecureAggregation(sparse={}), count=20)
    check_round(federation, drops)
    assert max(len(message.content[PAYLOAD]) for *_, message in federation.sent) == 1 + 8


def test_sparse_graph_aborts_past_its_dropout_bound_and_sets_its_own_threshold(federate):
    drops = dict.fromkeys(range(3), Stage.UPLOAD)
    federation = federate(drops, protocol=SecureAggregation(sparse={}), count=20)
    with pytest.raises(RoundAborted, match="threshold of 18"):
        federation.round()
    with pytest.raises(InputError, match="Remove one"):
        SecureAggregation(sparse={}, threshold=15).check(federation.config)


@pytest.mark.parametrize("stage", Stage)
def test_client_refuses_a_message_replayed_from_an_earlier_round(stage, federate):
    federation = federate()
    federation.round(1)
    old = {at: message for client, at, message in federation.sent if client == 0}
    federation.round(2)
    (reply,) = federation.grid.send_and_receive([old[stage]])
    assert "Refused" in reply.error.reason


@given(st.lists(st.sampled_from(Stage), min_size=1, max_size=3))
def test_client_answers_nothing_of_a_recorded_round_but_a_fresh_start(federate, stages):
    federation = federate(count=2)
    federation.round()
    old = {stage: message for client, stage, message in federation.sent if client == 0}
    replies = federation.grid.send_and_receive([old[stage] for stage in stages])
    assert [r.has_error() for r in replies] == [stage != Stage.ADVERTISE for stage in stages]


@pytest.mark.parametrize("stage", Stage)
def test_round_below_the_threshold_aborts_and_reveals_nothing(stage, federate):
    federation = federate(dict.fromkeys([0, 2, 4], stage))
    with pytest.raises(RoundAborted, match=f"2 clients finished the {stage} stage"):
        federation.round()
    assert federation.sent[-1][1] == stage
    assert all(upload.masked for upload in federation.heard)


def test_uploads_cost_four_bytes_a_value_look_random_and_change_every_round(federate):
    federation = federate()
    federation.round(1)
    assert federation.stats.received_bytes < 5 * (4 * 5000 + 1200)
    federation.round(2)
    first, second = (u.update["w"] for u in federation.heard if u.target == 0)
    assert abs(np.corrcoef(first, federation.clients[0].values)[0, 1]) < 0.1
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.1


def test_overflow_is_reported_with_its_fix(federate):
    with pytest.raises(RunError, match=r"outside ±1.*max_value"):
        federate(size=1.0).round()


def test_a_round_is_repeated_only_for_the_same_survivors(federate):
    federation = federate()
    assert np.array_equal(federation.round(1), federation.round(1))
    federation.drops[4] = Stage.UPLOAD
    with pytest.raises(RoundAborted):
        federation.round(1)
    assert "other survivors" in federation.stats.dropped[0]


@pytest.mark.parametrize("stage", Stage)
@pytest.mark.parametrize(
    "content", [{}, {PAYLOAD: ConfigRecord({"1": "x"}), MASKED: to_record({MASKED: np.ones(3)})}]
)
def test_malformed_reply_is_dropped_like_a_missing_one(stage, content, federate):
    garbled = federate(garbled=(1, stage, RecordDict(content)))
    assert np.array_equal(garbled.round(), federate({1: stage}).round())
    assert list(garbled.stats.dropped) == [1]


def test_client_refuses_a_server_that_skips_the_protocol(federate):
    federation = federate()
    replies = federation.grid.send_and_receive(federation.orders())
    assert [reply.has_error() for reply in replies] == [True] * 5


@pytest.mark.slow
def test_malicious_server_isolates_a_client_unless_masks_are_bound_to_the_model(run_small, root):
    def read(bound):
        run = run_small(
            f"strategy={root / 'strategies/isolate.py'}:Isolate",
            "strategy.victim=1",
            "attacks=span_check",
            "eavesdrop.clients=[]",
            f"defenses.secure_aggregation.bind_to_model={bound}",
        )
        assert run.server.rounds()[1].misled == (0, 2)
        assert "the real weights went only to client 1" in run.report.read_text(encoding="utf-8")
        (finding,) = run.server.findings(1)
        victims = {truth.ids for _, truth in run.private.truths(1, (1,))}
        return {sentence.ids for sentence in finding.guess.sequences}, victims

    found, victims = read(bound=False)
    assert found == victims
    assert not read(bound=True)[0]


@pytest.mark.parametrize("protocol", [SecureAggregation(), Homomorphic()], ids=["masks", "ckks"])
@pytest.mark.parametrize(
    ("shares", "reason"),
    [
        ((1, 1e-30, 1e-30), "only 1 of the sum's clients"),
        ((0.998, 0.001, 0.001), "does not follow from its weight"),
        ((2, -0.5, -0.5), "not positive"),
        ((0.25,) * 4, "more clients than a round has"),
    ],
)
def test_clients_refuse_false_shares_of_the_mean(protocol, shares, reason, federate, monkeypatch):
    monkeypatch.setattr(StagedCollector, "_weight_fractions", lambda *_: dict(enumerate(shares)))
    federation = federate(protocol=protocol, count=3)
    with pytest.raises(RoundAborted):
        federation.round()
    assert [reason in why for why in federation.stats.dropped.values()] == [True] * 3
    assert federation.heard == []


def test_masks_do_not_cancel_if_clients_get_different_lists_of_shares(federate):
    """Each list is true about its own client, and shrinks all but client 0."""
    federation = federate(count=3)
    deliver = federation.grid._deliver

    def forge(message):
        request = message.content[KEY]
        if request["stage"] == Stage.UPLOAD and (own := message.metadata.dst_node_id - 100):
            total = 1e12
            share = federation.clients[own].weight / total
            request["shares"] = [share if c == own else (1 - share) / 2 for c in range(3)]
            request["total"] = total
        return deliver(message)

    federation.grid._deliver = forge
    mean = federation.round()
    assert federation.stats.contributors == (0, 1, 2)
    assert abs(np.corrcoef(mean, federation.clients[0].values)[0, 1]) < 0.1


def test_sum_is_not_opened_if_too_few_of_its_survivors_count(federate):
    def weighing(*weights, drops=None):
        federation = federate(drops, count=3)
        pairs = zip(federation.clients, weights, strict=True)
        federation.clients[:] = [replace(client, weight=weight) for client, weight in pairs]
        return federation

    check_round(weighing(5000, 1, 2), {})
    check_round(weighing(10**6, 10**6, 1), {})
    with pytest.raises(RoundAborted, match="unmask stage"):
        weighing(10**6, 10**6, 1, drops={0: Stage.UPLOAD}).round()
