"""What a run on the user's own records lets out of its `private/`."""

import json
import re

import pytest

from fedsim.experiments.sweep.run import sweep

pytestmark = pytest.mark.usefixtures("blank_charts")

PLANTED = "My alarm code is 4711."
HALF_READER = """
from fedsim import Attack, Guess, Sentence, UpdateTransform

class HalfReader(Attack):
    def run(self, observation):
        text = "Patient number"
        return Guess(sequences=[Sentence(ids=observation.model.encode(text), text=text)])

class Quotes(UpdateTransform):
    def transform_round(self, update, context):
        if context.client == 1:
            raise ValueError("Patient number 3 has " + "zygomycosis")
        return update
"""


@pytest.fixture(scope="module")
def notes(tmp_path_factory):
    """Settings for a file in whose every record stands one word."""
    folder = tmp_path_factory.mktemp("notes")
    (folder / "mine.py").write_text(HALF_READER)
    (folder / "n.txt").write_text(
        "".join(f"Patient number {n} has zygomycosis.\n" for n in range(40))
    )
    return f"data.source={folder / 'n.txt'}", f"data.plant=['{PLANTED}']", "clients.count=2"


@pytest.fixture(scope="module")
def private_run(run_narrow, notes):
    plugins = notes[0].partition("=")[2].replace("n.txt", "mine.py")
    return run_narrow(
        *notes,
        *("clients.batch_size=20", "eavesdrop.keep=all", "data.candidates=4"),
        f"defenses=[dp_sgd, '{plugins}:Quotes']",
        f"attacks=['{plugins}:HalfReader', membership_tokens]",
    )


def outside_private(folder):
    files = (p for p in folder.rglob("*") if p.is_file() and "private" not in p.parts)
    return b"".join(p.read_bytes() for p in files if p.suffix != ".safetensors")


def test_report_shows_what_was_read_or_planted_and_counts_the_rest(private_run):
    page = private_run.report.read_text(encoding="utf-8")
    records = len(private_run.private.truths(1, (0,)))
    assert PLANTED in page
    assert "<mark>Patient number</mark>" in page
    assert f"0 of {records} exact" in page
    assert f"Not read: {records - 1} records." in page
    assert b"zygomycosis" not in outside_private(private_run.path)


def test_report_shows_records_that_were_read_but_not_members_that_were_found(
    run_small, run_narrow, notes
):
    run = run_small(*notes, "clients.batch_size=2", "eavesdrop.clients=[1]", "attacks=span_check")
    page = run.report.read_text(encoding="utf-8")
    read = {truth.text for _, truth in run.private.truths(1, (1,))}
    assert {n for n in range(40) if f"Patient number {n} has" in page} == {
        int(text.split()[2]) for text in read
    }
    found = run_narrow(*notes, "clients.batch_size=20", "attacks=membership_update")
    page = found.report.read_text(encoding="utf-8")
    assert "The most exposed records" in page
    assert "zygomycosis" not in page


def test_explorers_file_holds_no_more_than_the_report(private_run, command, tmp_path):
    assert command("explore", private_run.path, "--out", "page.html")[0] == 0
    page = (tmp_path / "page.html").read_text(encoding="utf-8")
    assert PLANTED in page
    assert "zygomycosis" not in page
    frames = json.loads(re.search(r'application/json">(.*?)</script>', page, re.S)[1])
    shown = ("".join(text for text, _ in t) for f in frames.values() for t in f.get("texts", ()))
    assert set(shown) <= {PLANTED}


def test_no_hash_or_size_of_private_data_lies_outside_private(private_run):
    shared = outside_private(private_run.path)
    assert (private_run.path / "private/data.sha256").read_bytes() not in shared
    assert private_run.manifest.data_sha256 is None
    listed = json.loads((private_run.path / "contents.json").read_bytes())
    assert {k: size for k, size in listed.items() if "private" in k} == {"private/contents.json": 0}


def test_sweeps_cell_is_not_named_by_a_hash_of_its_planted_sentence(narrow_folder, tmp_path):
    config = {"rounds": 1, "attacks": [], "data": {"max_records": 9, "plant": [PLANTED]}}
    config |= {"model": {"name": str(narrow_folder)}, "sweep": {"clients.count": [1]}}
    names = [sweep(config, out=tmp_path / out).outcomes[0].cell.name for out in "aab"]
    assert names[0] == names[1] != names[2]
