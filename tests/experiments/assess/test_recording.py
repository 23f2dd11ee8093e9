"""What the recorder sees of trainings that know nothing of it."""

import json

import pytest

import fedsim
from fedsim import RunError
from fedsim.data.records import Record
from fedsim.evaluation.report.summary import Summary
from fedsim.labs.explorer.recorded_run import RecordedRun


def trained_on(run, server_round=1, client=0):
    return [truth.text for _, truth in run.private.truths(server_round, (client,))]


def scores(run, metric):
    return [score for score in run.scores if score.metric == metric and score.attack]


def statuses(run):
    return {finding.attack: finding.status for finding in Summary.of(run).findings}


@pytest.fixture(scope="module")
def app_run(assessed, texts):
    rows = [Record(t, secret=t.split()[-1], person=f"p{n // 2}") for n, t in enumerate(texts)]
    return assessed("wrapped_app", file=rows)


@pytest.mark.parametrize(
    ("name", "count"), [("wrapped_classifier", 10), ("wrapped_language_model", 10), ("packed", 4)]
)
def test_one_step_is_read_through_a_wrapper_left_padding_or_packing(assessed, texts, name, count):
    run = assessed(name)
    assert trained_on(run) == texts[:count]
    assert [(score.value, score.baseline) for score in scores(run, "exact_match")] == [(1, 0)]
    assert run.result["reason"] == "records_read"
    assert all(0 < score.baseline < 0.5 for score in scores(run, "token_f1"))


def test_a_flower_app_that_sends_nameless_lists_gives_an_ordinary_run_folder(app_run, texts):
    assert [trained_on(app_run, 1, client) for client in (0, 1)] == [texts[4:8], texts[12:16]]
    assert [score.value for score in scores(app_run, "exact_match")] == [1, 1]
    assert texts[4] in app_run.report.read_text().replace("&#39;", "'")
    again = [s.text for f in fedsim.attack_run(app_run, "span_check") for s in f.guess.sequences]
    assert sorted(again) == sorted(texts[4:8] + texts[12:16])
    explorer = RecordedRun(app_run)
    frames = {key: explorer.frame(key, lambda _: None) for key in explorer.frame_keys()}
    assert frames["reading/1/0"]["spans"]
    assert not (app_run.private.folder / "recording").exists()


def test_the_server_side_holds_no_record_that_was_not_read(app_run, texts):
    files = [path for path in app_run.server.folder.rglob("*.json*") if "guesses" not in path.parts]
    assert not [text for path in files for text in texts if text in path.read_text()]


def test_the_users_file_adds_people_secrets_and_unused_records(app_run, texts):
    data = app_run.private.data()
    assert [truth.person for _, truth in app_run.private.truths(1, (0, 1))] == [
        0,
        0,
        1,
        1,
        2,
        2,
        3,
        3,
    ]
    assert {score.value for score in scores(app_run, "secret_recall")} == {1}
    unused = {*texts[:4], *texts[8:12], *texts[16:]}
    assert data.held_out
    assert all(any(text.startswith(r.text) for text in unused) for r in data.held_out)


def test_what_is_attacked_is_the_reply_after_the_mods_and_a_failed_client_is_named(assessed, texts):
    run = assessed("wrapped_app", fails=[0], sends_change=True)
    assert [(score.target, score.value) for score in scores(run, "exact_match")] == [(1, 1)]
    assert "cannot read" in Summary.of(run).rounds[1].dropped[0]
    assert texts[0] not in run.server.events.read_text() + run.report.read_text()


def test_a_trainer_with_peft_and_accumulation_gives_its_steps_mask_and_test_set(assessed, texts):
    run = assessed("trainer_with_lora")
    config, data = run.server.config(), run.private.data()
    assert sorted(trained_on(run)) == sorted(texts[:16])
    assert (config.clients.batch_size, config.clients.local_steps) == (4, 4)
    assert (config.clients.optimizer, config.model.lora.rank) == ("adamw", 4)
    assert sorted(record.text for record in data.held_out) == sorted(texts[16:32])
    assert {candidate.loss_from for candidate in data.candidates} == {3}
    assert run.result["quality"]["value"] < run.result["quality"]["baseline"]
    assert statuses(run)["membership_update"] == statuses(run)["membership_model"] == "finished"
    (finding,) = fedsim.attack_run(run, "membership_model")
    assert finding.guess == run.server.findings(1)[-1].guess


@pytest.mark.parametrize(
    ("kind", "task"),
    [
        ("BertForTokenClassification", "label each word"),
        ("BertForMaskedLM", "fill in hidden words"),
        ("T5ForConditionalGeneration", "turn one text into another"),
    ],
)
def test_other_heads_get_the_attacks_that_apply_and_the_report_names_the_rest(assessed, kind, task):
    run = assessed("with_other_head", kind=kind)
    found = statuses(run)
    assert (found["embedding_tokens"], found["membership_tokens"]) == ("finished", "finished")
    assert (found["membership_update"], found["sequences"]) == ("not_covered", "not_covered")
    assert "membership_update has no score" in (page := run.report.read_text())
    assert task in page
    assert "failed. " not in page
    assert kind.startswith("T5") or run.result["result"] == "leaked"


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("only_evaluates", {}, "Nothing was trained"),
        ("wrapped_app", {"fails": [0, 1]}, "No client finished its training.*cannot read"),
    ],
)
def test_a_training_that_trained_nothing_is_an_error(assessed, tmp_path, name, options, message):
    with pytest.raises(RunError, match=message):
        assessed(name, out=tmp_path, **options)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    assert manifest["status"] == "failed"
    assert "cannot read" not in manifest["error"]


def test_steps_with_closures_are_whole_and_a_second_model_loses_nothing(assessed, texts):
    run = assessed("with_closures", seconds=1e-6)
    assert (trained_on(run), run.server.config().clients.local_steps) == (texts[:8], 2)
    assert "Not attacked: 1 of 2 updates" in run.server.recorded().untested[0]


def test_non_members_of_another_kind_raise_the_baseline_and_show_no_leak(assessed):
    run = assessed("evaluated_on_other_text", seconds=1e-6)
    assert min(score.baseline for score in scores(run, "auc")) > 0.95
    assert run.result["result"] == "unknown"


@pytest.mark.slow
def test_a_model_that_is_compiled_whole_trains_on_unrecorded(assessed):
    with pytest.raises(RunError, match=r"The recorder failed: .* fullgraph=True"):
        assessed("compiled_whole")


def test_the_recording_stays_within_its_disk_and_says_what_it_left_out(train, assessed, tmp_path):
    (folder := tmp_path / "recording").mkdir()
    train(folder, "private_app", disk := 1.6e6)
    assert 0 < len(list(folder.glob("reply-*"))) < 4
    assert sum(path.stat().st_size for path in folder.rglob("*.*")) < disk
    assert (
        "after --disk was full" in assessed("private_app", disk=disk).server.recorded().untested[0]
    )
    tight = assessed("private_app", disk=1e5)
    assert "needs a --disk of over" in tight.server.recorded().untested[0]
    assert tight.result["result"] == "bounded"


def test_membership_runs_though_the_time_is_spent_and_the_other_attacks_say_so(assessed):
    run = assessed("with_other_head", kind="BertForMaskedLM", seconds=1e-6)
    found = statuses(run)
    assert (found["membership_tokens"], found["embedding_tokens"]) == ("finished", "out_of_time")
    assert run.result["reason"] == "members_found"


def test_a_recorder_that_cannot_write_lets_the_training_end_as_it_would(train, tmp_path):
    (tmp_path / "recording").mkdir()
    weights = train(tmp_path / "recording", "private_app")
    assert train(tmp_path / "missing", "private_app") == weights
    assert "fedsim's recorder failed" in (tmp_path / "training.log").read_text()


@pytest.mark.slow
def test_the_recorder_changes_no_weight_and_draws_no_random_number(train, start_trainer, tmp_path):
    names = "wrapped_language_model", "trainer_with_lora", "private_script", "private_app"
    (folder := tmp_path / "recording").mkdir()
    with start_trainer(recorded=False) as plain:
        unrecorded = [plain(folder, name) for name in names]
    assert not list(folder.iterdir())
    assert [train(folder, name) for name in names] == unrecorded


@pytest.mark.slow
def test_the_instruction_tuning_example_is_followed_through_trl(assessed, root, tiny, tmp_path):
    tiny.save(tmp_path)
    settings = {"model.name": str(tmp_path), "num-server-rounds": 1, "train.max-steps": 3}
    folder = str(root / "examples/flower-instruction-tuning")
    run = assessed("example_app", folder=folder, seconds=10, **settings)
    assert run.server.recorded().task == "write text"
    assert run.private.data().records == (12, 12)
    assert all(candidate.loss_from > 5 for candidate in run.private.data().candidates)
    assert run.result["result"] == "leaked"
