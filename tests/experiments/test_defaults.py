import math

import pytest

import fedsim
from fedsim.evaluation.report.summary import Summary
from fedsim.evaluation.report.verdict import price
from fedsim.experiments.prepare import prepare

DP = "defenses.dp_sgd.epsilon=8"


def chosen(*overrides):
    return prepare(fedsim.load_config({}, overrides)).chosen["clients"]


def test_choice_follows_the_noise_and_not_the_records(tmp_path, texts):
    def on(lines, *overrides):
        (tmp_path / "lines.txt").write_text("\n".join(lines), encoding="utf-8")
        return chosen(f"data.source={tmp_path / 'lines.txt'}", DP, *overrides)

    usual = on(texts)
    assert on([f"Quite another line, number {n}." for n in range(len(texts))]) == usual
    assert on(texts, "defenses.dp_sgd.epsilon=0.5")["lr"] < usual["lr"] / 4


def test_what_the_user_sets_stays_and_the_rest_suits_it():
    small = chosen(DP, "clients.batch_size=4")
    assert small.keys() == {"lr"}
    assert small["lr"] < chosen(DP)["lr"]
    assert chosen(DP, "defenses.dp_sgd.clip=10")["lr"] == pytest.approx(chosen(DP)["lr"] / 10)


@pytest.mark.slow
def test_switching_dp_on_keeps_most_of_the_learning_and_states_the_price(command, root, tmp_path):
    config, quiet = root / "configs/leak.yaml", "attacks=[]"
    _, out, _ = command("run", config, "--set", DP, "--set", quiet, "--out", tmp_path / "run")
    summary = Summary.of(fedsim.Run(tmp_path / "run"))
    first, *_, last = summary.utility.values()
    assert math.log(first / last) > 0.8 * math.log(first / summary.reference.utility[-1])
    assert f"clients.batch_size = {summary.config.clients.batch_size}" in out
    assert "beside 8 records and" in price(summary)[0]


def test_choice_tells_no_clients_size_where_whole_clients_are_protected():
    head = "model={task: classification, head_only: true}", "defenses=[dp_sgd, dp_fedavg]"
    assert chosen(*head, "data.max_records=60") == chosen(*head, "data.max_records=90")
