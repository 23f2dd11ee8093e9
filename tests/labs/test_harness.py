"""What the labs share with federated runs: paths in a config, and resuming."""

import json
import shutil

import pytest

import fedsim
from fedsim.core.config.load import load_settings
from fedsim.labs.dialogue.config import DialogueConfig
from fedsim.labs.icl.config import IclConfig

pytestmark = pytest.mark.usefixtures("blank_charts")


def test_paths_are_relative_to_the_file_and_an_endpoints_model_is_no_path(tmp_path):
    (tmp_path / "mine").mkdir()
    (file := tmp_path / "c.yaml").write_text(
        "models: [mine, {name: mine, endpoint: 'http://127.0.0.1:1/v1'}, on/the-hub]\n"
        "monitor: {encoder: mine}\nfacts: mine"
    )
    chat, folder = load_settings(DialogueConfig, file), str(tmp_path / "mine")
    assert [model.name for model in chat.models] == [folder, "mine", "on/the-hub"]
    assert (chat.monitor.encoder, chat.facts) == (folder, ("mine",))
    file.write_text("tasks: {name: mine, source: t.csv, template: '{x}'}\nmethods: m.py:M")
    icl = load_settings(IclConfig, file)
    assert (icl.tasks[0].name, icl.tasks[0].source) == ("mine", str(tmp_path / "t.csv"))
    assert icl.methods[0].name == f"{tmp_path / 'm.py'}:M"


def test_lab_resumes_only_with_its_own_settings_and_its_private_folder(stand_ins, tmp_path):
    def run(*overrides):
        config, model = {"methods": [], "shots": 2, "test_rows": 4}, stand_ins["prior"]
        return fedsim.run_icl(config, overrides=overrides, model=model, out=tmp_path, resume=True)

    first, stored = run().scores, tmp_path / "private/config.json"
    assert run("model.timeout=5").scores == first
    earlier = json.loads(stored.read_bytes())
    del earlier["noise"]  # as in format 2, where it was always seeded
    stored.write_text(json.dumps(earlier))
    with pytest.raises(fedsim.InputError, match="because noise changed"):
        run()
    shutil.rmtree(tmp_path / "private")
    with pytest.raises(fedsim.InputError, match="private/ is gone"):
        run()


def test_run_of_an_unknown_kind_is_refused(command, tmp_path):
    fedsim.Run.create(tmp_path / "run", model_sha256="", kind="later")
    status, _, error = command("report", "run")
    assert (status, "knows no run of kind later" in error) == (2, True)
