import json
import shutil
from pathlib import Path

import pytest

from fedsim import InputError, Run
from fedsim.evaluation.report.summary import Summary


@pytest.mark.parametrize(
    ("manifest", "message"),
    [(json.dumps({"format_version": 99}), "Upgrade fedsim"), ("{", "damaged")],
)
def test_newer_or_damaged_folder_is_refused(manifest, message, tmp_path):
    (tmp_path / "manifest.json").write_text(manifest)
    with pytest.raises(InputError, match=message):
        Run(tmp_path)


RESULTS = [
    *("contents.json", "scores.jsonl", "server/events.jsonl", "server/claims.json"),
    *("server/protections.json", "server/guesses/round-0002.jsonl", "private/data.json"),
    *("private/contents.json", "private/reference.json", "private/client-1/000002.json"),
]


def without_last_line(path):
    path.write_bytes(b"".join(path.read_bytes().splitlines(keepends=True)[:-1]))


@pytest.mark.parametrize("damage", [Path.unlink, without_last_line])
@pytest.mark.parametrize("name", RESULTS)
def test_missing_or_cut_file_is_named_and_the_old_report_stays(name, damage, dp_run, command):
    copy = Path(shutil.copytree(dp_run.path, "run", ignore=shutil.ignore_patterns("*.safetensors")))
    damage(copy / name)
    status, _, errors = command("report", copy)
    assert (status, errors.startswith(f"Error: {copy / name}: ")) == (2, True)
    assert (copy / "report.html").read_bytes() == dp_run.report.read_bytes()


def test_copy_with_windows_line_endings_and_no_weights_is_whole(dp_run, tmp_path):
    copy = shutil.copytree(dp_run.path, tmp_path / "run", ignore=shutil.ignore_patterns("model"))
    for path in copy.rglob("*.json*"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert Summary.of(Run(copy)).epsilon == Summary.of(dp_run).epsilon != {}


def test_resuming_nothing_says_that_it_starts_afresh(command, narrow_folder, tmp_path):
    (tmp_path / "c.yaml").write_text("{rounds: 1, attacks: [], data: {max_records: 20}}")
    arguments = "c.yaml", "--resume", "--out=typo", f"--set=model.name={narrow_folder}"
    status, *printed = command("run", *arguments)
    assert status == 0
    assert "no run to resume in typo, so it starts afresh" in "".join(printed)
