"""What a release offered still works, and what it wrote still opens."""

import json
import runpy
import tarfile
from ast import literal_eval
from pathlib import Path

import pytest

import fedsim
from fedsim.core import registry
from fedsim.evaluation.scoring.scorer import RunScorer

HERE = Path(__file__).parent


def test_every_released_name_argument_flag_and_key_is_still_offered():
    released = (HERE / "released.txt").read_text(encoding="utf-8").splitlines()
    offered = runpy.run_path(str(HERE / "surface.py"))["facts"]()
    missing = set(released) - set(offered)
    then, now = (
        dict(f.split(" requires ") for f in facts if " requires " in f)
        for facts in (missing, offered)
    )
    for name, arguments in then.items():  # one may become optional, and none may become required
        assert set(literal_eval(now[name])) <= set(literal_eval(arguments))
    assert sorted(fact for fact in missing if " requires " not in fact) == []


def test_only_what_the_manual_shows_is_frozen_at_a_release():
    shown = set(runpy.run_path(str(HERE / "surface.py"))["facts"](only_shown=True))
    assert {"Eavesdropper(on_finding=)", "Model.encode", "Published.prefixes"} <= shown
    assert not {"Eavesdropper.wants", "Model.sample_name", "Published(4: prefixes)"} & shown


@pytest.mark.parametrize("kind", ["attacks", "defenses", "strategies", "methods"])
def test_released_entry_point_groups_are_read(kind, monkeypatch):
    asked = []
    monkeypatch.setattr(registry, "_installed", lambda group, _: asked.append(group) or [])
    registry.available(kind)
    assert asked == [f"fedsim.{kind}"]


@pytest.fixture(params=[1, 2])
def old_runs(request, command, tmp_path):
    """The folders that 5b34f51 and 0690613 wrote, in the working directory."""
    with tarfile.open(HERE / f"format-{request.param}.tar.xz") as tar:
        tar.extractall(tmp_path, filter="data")


def report_of(kind, command):
    """Check that an old run opens whole, and return its rebuilt report."""
    run = fedsim.Run(kind)
    stored = [json.loads(line) for line in Path(kind, "scores.jsonl").read_text().splitlines()]
    assert (run.manifest.kind, run.manifest.status) == (kind, "completed")
    assert [score.model_dump(exclude_defaults=True) for score in run.scores] == stored != []
    assert command("report", kind)[0] == 0
    return run.report.read_text(encoding="utf-8")


def test_old_runs_report_has_every_part_and_is_not_bounded_by_seeded_noise(old_runs, command):
    page = report_of("federated", command)
    for part in ("Was this record used?", "Planted secrets", "without DP", "Token F1", "ε"):
        assert part in page
    assert "only simulated" in page
    assert fedsim.Run("federated").result["result"] != "bounded"


def test_old_labs_get_reports_in_which_epsilon_is_simulated(old_runs, command):
    assert report_of("probe", command)
    assert "only simulated" in report_of("icl", command)
    if Path("diffusion").exists():  # format 1 had no such lab
        assert command("report", "diffusion")[0] == 0
        assert "only simulated" in fedsim.Run("diffusion").report.read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "attack",
    ["embedding_tokens", "sequences", "membership_tokens", "membership_model", "extraction"],
)
def test_old_run_replays_to_the_guesses_that_it_stored(attack, old_runs):
    (replayed,) = fedsim.attack_run("federated", attack)
    findings = fedsim.Run("federated").server.findings(replayed.round)
    (stored,) = (finding.guess for finding in findings if finding.attack == attack)
    for part in ("tokens", "sequences", "secrets"):
        assert getattr(replayed.guess, part) == getattr(stored, part)
    assert list(replayed.guess.evidence or ()) == pytest.approx(stored.evidence or (), abs=1e-4)


def test_old_run_is_scored_as_it_was(old_runs):
    stored = fedsim.Run("federated").scores
    Path("federated/scores.jsonl").unlink()
    scorer = RunScorer(run := fedsim.Run("federated"))
    for log in run.server.rounds():
        scorer.score(log)
    newer = {"read_so_far", "guess_rougeL"}
    assert [score for score in run.scores if score.metric not in newer] == stored


@pytest.mark.parametrize(
    "name",
    [
        *("scores.jsonl", "server/events.jsonl", "server/guesses/round-0001.jsonl"),
        *("private/data.json", "private/client-0/000001.json"),
    ],
)
def test_old_run_with_a_file_missing_is_refused(name, old_runs, command):
    path = Path("federated", name)
    path.unlink()
    status, _, errors = command("report", "federated")
    assert status == 2
    assert path.is_relative_to(errors.split(": ")[1])
