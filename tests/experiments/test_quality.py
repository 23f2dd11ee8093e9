import json

import pytest
from sklearn import metrics

import fedsim
from fedsim import InputError, Model
from fedsim.evaluation.report.summary import Summary
from fedsim.evaluation.report.verdict import worst_client
from fedsim.experiments.prepare import prepare
from fedsim.experiments.reference_training import baseline_configs
from fedsim.models import pooling
from fedsim.models.model import Example


@pytest.fixture
def files(tmp_path, texts):
    """The override for two sites' notes, and a test file in which site b has a class of its own."""

    def files(**changed):
        rows = [{"text": t, "label": "xy"[n % 2], "site": "ab"[n % 2]} for n, t in enumerate(texts)]
        tested = [row | {"label": "x"} | changed for row in rows[50:]] + rows[41:42]
        for name, some in {"train": rows[:40], "test": tested}.items():
            (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, some)))
        paths = f"source: '{tmp_path}/train.jsonl', test: '{tmp_path}/test.jsonl'"
        return f"data={{{paths}, client: site, label: label}}", "model.task=classification"

    return files


def test_figures_are_those_of_the_saved_model_on_the_test_file(run_small, files, tmp_path):
    run = run_small(*files(), "model.head_only=true", "clients.local_steps=20", "clients.lr=0.3")
    summary, model = (
        Summary.of(run),
        fedsim.load_model(str(run.path / "model"), task="classification"),
    )
    assert (sum(summary.data.records), len(summary.data.held_out)) == (40, 15)
    rows = [json.loads(line) for line in (tmp_path / "test.jsonl").read_text().splitlines()]
    chances = model.predict([Example(model.encode(r["text"]), 0) for r in rows])[0][:, 0].softmax(1)
    truth, answers = [r["label"] == "y" for r in rows], (chances.argmax(1) == 1).tolist()
    found = {s.metric: s.value for s in run.scores if s.round == 1}
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(truth, answers))
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(truth, answers, average="macro"))
    assert found["mcc"] == pytest.approx(metrics.matthews_corrcoef(truth, answers))
    assert found["auroc"] == pytest.approx(metrics.roc_auc_score(truth, chances[:, 1].tolist()))
    right = {site: [] for site in "ab"}
    for row, true, answer in zip(rows, truth, answers, strict=True):
        right[row["site"]].append(true == answer)
    by_site = [sum(each) / len(each) for each in right.values()]
    assert list(summary.by_client.values()) == pytest.approx(by_site)
    assert f"Client {by_site.index(min(by_site))} fares worst" in worst_client(summary)[0]


def test_baseline_without_dp_is_tested_on_the_same_records(files, on_narrow):
    settings = *files(), on_narrow, "data.classes=[x, y]", "defenses=dp_sgd"
    plan = prepare(fedsim.load_config({}, settings))
    assert [config.data.max_held_out for config in (plan.config, *baseline_configs(plan))] == [
        10_000
    ] * 2


def test_test_file_with_another_class_is_refused(run_small, files):
    with pytest.raises(InputError, match=r"data\.test: has the label 'z'"):
        run_small(*files(label="z"))


def test_frozen_backbone_reads_each_record_once(run_small, files, monkeypatch):
    read, embed = [], Model._embed
    monkeypatch.setattr(pooling, "_features", {})
    monkeypatch.setattr(Model, "_embed", lambda self, ids: read.extend(ids) or embed(self, ids))
    run_small(*files(), "model.head_only=true", "rounds=3", "clients.batch_size=20")
    assert len(read) == len(set(read)) >= 50


@pytest.mark.parametrize(("key", "mode"), [("cls_token", "first"), ("mean_tokens", "mean")])
def test_sentence_encoder_pools_as_its_files_say(key, mode, tmp_path):
    (tmp_path / "1_Pooling").mkdir()
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps({f"pooling_mode_{key}": True}))
    assert pooling.pooling_of(str(tmp_path)) == mode


def test_responses_are_scored_before_and_after_training(run_small):
    steps = "clients={optimizer: adamw, lr: 0.01, local_steps: 120}", "clients.count=1"
    before, after = (
        score.value
        for score in run_small("data.source=instructions", *steps).scores
        if score.metric == "answer_rougeL"
    )
    assert after > before + 0.05
