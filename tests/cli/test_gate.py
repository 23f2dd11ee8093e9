import json
import shutil

import pytest

from fedsim import Run


def test_a_leak_fails_with_one_line_for_each_unmet_condition(command, leak_run):
    conditions = "--require", "bounded", "--max-epsilon", "8", "--min-quality", "2"
    status, out, errors = command("report", leak_run.path, "--json", *conditions)
    first, second, third = errors.splitlines()[-3:]
    assert (status, json.loads(out)["result"]) == (3, "leaked")
    assert first.startswith("--require bounded is not met: the result is leaked. The server read")
    assert second.startswith("--max-epsilon 8 is not met: the run has no ε")
    assert third.startswith("--min-quality 2 is not met: perplexity is")


@pytest.mark.parametrize(("epsilon", "status"), [(8, 0), (7, 3)])
def test_a_bounded_run_passes_within_its_limits(command, dp_run, epsilon, status):
    conditions = "--require", "bounded", "--max-epsilon", epsilon, "--min-quality", 1e5
    ended, _, errors = command("report", dp_run.path, *conditions)
    assert (ended, errors.count("is not met")) == (status, status // 3)


def test_a_run_that_did_not_finish_passes_nothing(command, dp_run, tmp_path):
    (run := Run(shutil.copytree(dp_run.path, tmp_path / "run"))).mark("failed")
    status, _, errors = command("report", run.path, "--max-epsilon", 8)
    assert (status, errors) == (3, "--max-epsilon 8 is not met: the run did not finish.\n")


@pytest.mark.parametrize(
    ("defense", "why"),
    [("dp_sgd={epsilon: 4, noise: seeded}", "simulated"), ("dp_fedavg={epsilon: 30}", "server")],
)
def test_an_epsilon_that_does_not_hold_meets_no_limit(command, root, on_narrow, defense, why):
    settings = on_narrow, "rounds=1", "attacks=[]", "reference=false", f"defenses.{defense}"
    overrides = [word for setting in settings for word in ("--set", setting)]
    status, _, errors = command("run", root / "configs/leak.yaml", *overrides, "--max-epsilon", 50)
    assert status == 3
    assert "is no guarantee" in errors
    assert why in errors


@pytest.mark.parametrize("limit", ["nan", "inf", "-1"])
def test_a_limit_that_every_run_or_none_would_meet_is_refused(command, dp_run, limit):
    status, _, errors = command("report", dp_run.path, f"--max-epsilon={limit}")
    assert (status, errors) == (2, "Error: --max-epsilon: give a number of 0 or more.\n")
