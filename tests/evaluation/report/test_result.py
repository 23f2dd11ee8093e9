"""A result is a value, and `bounded` only if its ε holds for this very run."""

import json
import shutil
from typing import get_args

import pytest

from fedsim import Run
from fedsim.core.privacy import Flaw
from fedsim.core.run_result import Reason

pytestmark = pytest.mark.usefixtures("blank_charts")


def without_private(run, tmp_path):
    return Run(
        shutil.copytree(run.path, tmp_path / "copy", ignore=shutil.ignore_patterns("private"))
    )


def test_default_dp_run_is_bounded(dp_run, tmp_path):
    first, *_, last = (score.value for score in dp_run.scores if score.metric == "perplexity")
    assert dp_run.result == {
        "result": "bounded",
        "reason": "epsilon_holds",
        "epsilon": pytest.approx(7.99, abs=0.01),
        "delta": 1e-5,
        "unit": "record",
        "quality": {"metric": "perplexity", "value": last, "baseline": first},
    }
    assert without_private(dp_run, tmp_path).result == dp_run.result


def test_report_prints_only_the_result_as_json(leak_run, dp_run, command):
    status, output, _ = command("report", leak_run.path, "--json")
    result = json.loads(output)
    assert (status, result) == (0, leak_run.result)
    assert [*result.values()][:5] == ["leaked", "records_read", None, None, None]
    both = json.loads(command("report", leak_run.path, dp_run.path, "--json")[1])
    assert both == [leak_run.result, dp_run.result]


def test_run_prints_only_the_result_as_json_though_a_plugin_prints(
    command, narrow_folder, tmp_path
):
    (tmp_path / "loud.py").write_text(
        "from fedsim import UpdateTransform\n"
        "class Loud(UpdateTransform):\n"
        "    def transform(self, update, generator):\n"
        "        print('hello')\n"
        "        return update\n"
    )
    config = "{rounds: 1, attacks: [], data: {max_records: 20}, defenses: ['loud.py:Loud']}"
    (tmp_path / "c.yaml").write_text(config)
    status, output, progress = command(
        "run", "c.yaml", "--json", f"--set=model.name={narrow_folder}"
    )
    assert (status, json.loads(output)) == (0, Run("runs/c-1").result)
    assert json.loads(output)["reason"] == "not_measured"
    assert "Round 1" in progress


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        (["defenses.dp_sgd.noise=seeded"], "epsilon_simulated"),
        (["defenses.distributed_dp.noise=seeded"], "epsilon_simulated"),
        (["defenses.dp_sgd.delta=0.3"], "delta_too_large"),
        (["defenses=dp_fedavg"], "server_trusted"),
        (
            ["defenses=distributed_dp", "adversaries={name: min_max, clients: [0]}"],
            "adversary_has_records",
        ),
    ],
)
def test_epsilon_that_does_not_hold_bounds_nothing(settings, reason, run_small, tmp_path):
    run = run_small(*settings)
    assert (run.result["result"], run.result["reason"]) == ("unknown", reason)
    assert without_private(run, tmp_path).result == run.result
    page = run.report.read_text(encoding="utf-8")
    assert "is protected at" not in page
    assert ("(simulated)" in page) == (reason == "epsilon_simulated")


def test_adversary_with_only_its_own_records_leaves_the_others_bounded(run_small):
    run = run_small("defenses=dp_sgd", "adversaries={name: alie, clients: [0, 1]}")
    assert run.result["result"] == "bounded"


def test_seeded_epsilon_is_marked_in_the_terminal_and_a_sweeps_tables(
    command, narrow_folder, tmp_path
):
    (tmp_path / "s.yaml").write_text(
        "{rounds: 1, attacks: [], reference: false, data: {max_records: 20},"
        " sweep: {defenses.dp_sgd.noise: [seeded, cryptographic]}}"
    )
    output = command("sweep", "s.yaml", f"--set=model.name={narrow_folder}")[1]
    assert output.count("(simulated)") == 1
    assert (tmp_path / "runs/s/table.tex").read_text("utf-8").count("(simulated)") == 1
    rows = (tmp_path / "runs/s/results.csv").read_text("utf-8").splitlines()[1:]
    assert {tuple(row.split(",")[-2:]) for row in rows} == {
        ("unknown", "True"),
        ("bounded", "False"),
    }


def test_manual_explains_every_reason(root):
    page = (root / "docs/threat-model.md").read_text(encoding="utf-8")
    reasons = [reason for group in get_args(Reason) for reason in get_args(group)]
    assert set(get_args(Flaw)) < set(reasons)
    assert [reason for reason in reasons if f"`{reason}`" not in page] == []


def test_report_overwrites_only_a_page_that_fedsim_wrote(leak_run, command, tmp_path):
    (tmp_path / "mine.html").write_text("<p>My thesis</p>")
    assert command("report", leak_run.path, "--out", "mine.html")[0] == 2
    assert (tmp_path / "mine.html").read_text() == "<p>My thesis</p>"
    assert [command("report", leak_run.path, "--out", "new.html")[0] for _ in range(2)] == [0, 0]
