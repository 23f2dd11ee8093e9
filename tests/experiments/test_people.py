import json

import pytest
import torch

from fedsim import InputError, load_config
from fedsim.defenses.dp.clipping import clipped_gradient_sum, clipped_person_sum
from fedsim.evaluation.report.membership import Membership
from fedsim.evaluation.report.summary import Summary
from fedsim.evaluation.report.verdict import judge
from fedsim.experiments.prepare import prepare
from fedsim.models.load import clone

DP = "defenses.dp_sgd.epsilon=2"


def test_a_person_adds_their_mean_gradient_and_at_most_the_clip(narrow, texts):
    model = clone(narrow)
    parameters, person = list(model.network.parameters()), list(map(model.example, texts[:40]))
    whole = clipped_gradient_sum(model, parameters, person, clip=1e6)
    mean = torch.cat([part.flatten() for part in whole]) / 40
    for clip, expected in ((1e6, mean), (0.01, 0.01 * mean / mean.norm())):
        parts = clipped_person_sum(model, parameters, [person], clip=clip)
        torch.testing.assert_close(torch.cat([part.flatten() for part in parts]), expected)


def test_nobody_is_split_among_clients_the_test_and_the_candidates(six_each, on_narrow):
    dataset = prepare(load_config({}, (*six_each, on_narrow, "data.candidates=8"))).dataset
    others = [c for c in dataset.candidates if c.client is None]
    groups = [*(shard.examples for shard in dataset.shards), dataset.held_out, others]
    people = [{record.person for record in group} for group in groups]
    assert [len(group) for group in groups] == [6 * len(each) for each in people]
    assert sum(map(len, people)) == len(set().union(*people)) == 40
    assert len(people[-1]) == 8


@pytest.mark.parametrize(("unit", "limit"), [("person", 2), ("record", 12)])
def test_run_names_its_unit_and_tests_people_against_what_it_allows(
    unit, limit, run_small, six_each, on_narrow
):
    choice = ["defenses.dp_sgd.unit=record"] * (unit == "record")
    run = run_small(*six_each, on_narrow, DP, *choice, "attacks=membership_model")
    summary = Summary.of(run)
    members, verdict = Membership.of(summary), judge(summary)
    assert (run.result["unit"], members.unit) == (unit, "person")
    assert members.claimed.epsilon == pytest.approx(limit, rel=0.01)
    assert members.measured.delta == 1e-5  # six records together have a δ that hides everything
    assert len(members.curves[0].roc.others) == len(summary.data.candidates) / 12
    assert f"{unit} is protected at ε = 2.00" in " ".join([verdict.headline, *verdict.details])
    (entry,) = run.private.client_log(0).entries()
    sampled_from = summary.data.records[0] / (6 if unit == "person" else 1)
    assert entry.charge.sample_rate == 4 / sampled_from


def test_person_at_two_clients_is_refused(run_small, tmp_path, texts):
    rows = [{"text": text, "who": n % 5, "site": n % 2} for n, text in enumerate(texts)]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(InputError, match="records at several clients"):
        run_small(f"data={{source: '{file}', person: who, client: site}}", DP)


def test_protecting_people_needs_their_column(run_small):
    with pytest.raises(InputError, match=r"data\.person: is needed"):
        run_small(DP, "defenses.dp_sgd.unit=person")
