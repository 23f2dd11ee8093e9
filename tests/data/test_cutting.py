"""What `data.max_tokens` does to records is said, and public text is no record."""

import json

import pytest

from fedsim import InputError, load_config
from fedsim.experiments.prepare import prepare

LONG = "The kettle is on the shelf by the door. " * 12


@pytest.fixture(autouse=True)
def narrower_tiny(monkeypatch):
    monkeypatch.setattr("fedsim.models.tiny._WIDTH", 64)


@pytest.fixture
def source(tmp_path):
    def source(*pairs):
        rows = [{"prompt": prompt, "response": response} for prompt, response in pairs]
        (tmp_path / "pairs.json").write_text(json.dumps(rows))
        return {"source": str(tmp_path / "pairs.json"), "max_tokens": 64}

    return source


@pytest.mark.parametrize("limit", [5, 16, 17, 64])
def test_records_that_end_inside_the_template_are_refused(limit, source):
    data = source(*[("Who?", "Ada.")] * 3) | {
        "template": "alpaca",
        "loss": "all",
        "max_tokens": limit,
    }
    with pytest.raises(InputError, match=r"fill data\.max_tokens"):
        prepare(load_config({"data": data, "clients": {"count": 1}}))


@pytest.mark.parametrize(
    ("loss", "note"), [("response", "were left out"), ("all", "have no response")]
)
def test_long_prompt_is_named_as_the_cause(loss, note, source):
    data = source((LONG, "Yes."), *[("Who?", "Ada.")] * 3) | {"template": "chat", "loss": loss}
    dataset = prepare(load_config({"data": data, "clients": {"count": 1}})).dataset
    assert dataset.too_short == 0
    assert dataset.notes[0].startswith(f"1 of the records {note}")


def test_records_that_cutting_made_equal_are_all_read_and_that_is_said(source, run_small):
    data = source(*[(LONG, f"It is {n}.") for n in range(6)]) | {"max_tokens": 8}
    run = run_small(
        f"data={json.dumps(data)}", "clients={count: 1, batch_size: 5}", "attacks=span_check"
    )
    page = run.report.read_text("utf-8")
    assert "5 of 5 private sentences" in page
    assert "6 of the records became equal" in page
