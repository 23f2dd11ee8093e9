"""`fedsim assess` itself: its arguments, its processes, and apps on Flower's own runtime."""

import json
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import psutil
import pytest

import fedsim
from fedsim.experiments.assess.launch import Training
from fedsim.experiments.replay import base_weights
from fedsim.models import four_bit

PROJECT = """
[tool.flwr.app.components]
serverapp = "older:server"
clientapp = "older:client"
[tool.flwr.app.config]
model.folder = ""
[tool.flwr.federations]
default = "here"
here.options.num-supernodes = 3
"""
OLDER_APP = """
import torch
from flwr.client import ClientApp, NumPyClient
from flwr.server import ServerApp, ServerAppComponents, ServerConfig
from flwr.server.strategy import FedAvg
from transformers import AutoModelForCausalLM, AutoTokenizer

NOTES = open("notes.txt").read().splitlines()

class Client(NumPyClient):
    def __init__(self, context):
        self.folder, self.node = context.run_config["model.folder"], context.node_config
        self.model = AutoModelForCausalLM.from_pretrained(self.folder)

    def get_parameters(self, config):
        return [p.detach().numpy() for p in self.model.parameters()]

    def fit(self, parameters, config):
        for parameter, array in zip(self.model.parameters(), parameters):
            parameter.data = torch.tensor(array)
        (note,) = NOTES[self.node["partition-id"] :: self.node["num-partitions"]]
        ids = AutoTokenizer.from_pretrained(self.folder)(note, return_tensors="pt").input_ids
        self.model(ids, labels=ids).loss.backward()
        torch.optim.SGD(self.model.parameters(), lr=0.01).step()
        return self.get_parameters({}), 1, {}

client = ClientApp(lambda context: Client(context).to_client())
strategy = FedAvg(fraction_evaluate=0, min_fit_clients=3, min_available_clients=3)
parts = ServerAppComponents(strategy=strategy, config=ServerConfig(1))
server = ServerApp(server_fn=lambda context: parts)
"""
FOUR_BITS = """
import peft, torch, transformers
rounding = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
base = transformers.AutoModelForCausalLM.from_pretrained("llama", quantization_config=rounding)
model, ids = peft.get_peft_model(base, peft.LoraConfig(r=4)), torch.arange(8)[None]
model(ids, labels=ids).loss.backward()
torch.optim.SGD(model.parameters(), lr=0.1).step()
"""


@pytest.fixture
def app(tmp_path):
    (folder := tmp_path / "app").mkdir()
    (folder / "pyproject.toml").write_text(PROJECT)
    return folder


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nowhere"], "nowhere: is neither a Flower app's folder nor a program"),
        (["."], "pyproject.toml: is not a Flower app's"),
        (["nowhere", "--clients", "2"], "are for a Flower app's folder, and this is none"),
        (["app", "--python", "nowhere"], "--python: nowhere is no program"),
        (["app", "--run-config", "model.foldr='x'"], "Did you mean 'model.folder'?"),
        (["app", "--run-config", "model.folder=x"], "with quotes around a text"),
        (["app", "--seconds", "0"], "--seconds: give a number above 0"),
        (["app", "--set", "data.text=note"], "--set: only says how to read --data"),
        (["app", "--data", "missing.csv"], "missing.csv"),
    ],
)
def test_bad_arguments_are_refused_before_anything_runs(command, app, arguments, message):
    status, _, errors = command("assess", *arguments)
    assert (status, message in errors) == (2, True), errors
    assert not Path("runs").exists()


def test_a_command_that_fails_gives_its_own_error_and_leaves_no_process(command):
    code = "import subprocess; print(subprocess.Popen(['sleep', '99']).pid); {}['no such key']"
    status, _, errors = command("assess", "--require", "bounded", "--", sys.executable, "-c", code)
    assert (status, "The training failed: KeyError: 'no such key'" in errors) == (1, True)
    log = Path("runs/assess-1/private/training.log").read_text()
    pid = int(next(line for line in log.splitlines() if line.isdecimal()))
    assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_the_app_keeps_its_home_and_its_own_sitecustomize_and_nothing_calls_out(
    tmp_path, monkeypatch
):
    (tmp_path / "sitecustomize.py").write_text("print('theirs')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    code = "import os, sys; print('torch' in sys.modules, *map(os.environ.get, sys.argv[1:]))"
    names = "HOME", "FLWR_TELEMETRY_ENABLED", "RAY_USAGE_STATS_ENABLED", "RAY_AUTH_MODE"
    training = Training.of_command([sys.executable, "-c", code, *names])
    training.record(tmp_path / "recording", log := tmp_path / "log", disk=1, on_poll=lambda: None)
    assert log.read_text().splitlines()[-2:] == ["theirs", f"False {Path.home()} 0 0 token"]


@pytest.mark.slow
def test_ray_asks_no_cloud_where_it_runs(tmp_path):
    code = (
        "from ray._common.usage import usage_lib as usage\n"
        "usage.requests = None\n"  # so that a broken guard fails here, and sends nothing
        "print(usage.get_cluster_config_to_report('no such file').cloud_provider)\n"
        "print(usage.get_cloud_from_metadata_requests.__module__)"
    )
    training = Training.of_command([sys.executable, "-c", code])
    training.record(tmp_path / "recording", log := tmp_path / "log", disk=1, on_poll=lambda: None)
    assert log.read_text().split()[-1] == "fedsim_recorder.hooks"
    assert "unknown" in log.read_text()


@pytest.mark.engine
def test_a_numpy_client_is_read_on_flowers_runtime_with_its_config(command, app, tiny, texts):
    tiny.save(app / "tiny")
    (app / "older.py").write_text(OLDER_APP)
    (app / "notes.txt").write_text("\n".join(texts[:3]))
    status, out, errors = command("assess", app, "--run-config", "model.folder='tiny'", "--json")
    assert (status, json.loads(out or "{}").get("reason")) == (0, "records_read"), errors
    run = fedsim.Run("runs/assess-1")
    read = [f.guess.sequences[0].text for f in run.server.findings(1) if f.attack == "sequences"]
    assert read == texts[:3]
    assert run.manifest.final_model_sha256


@pytest.fixture(scope="module")
def other_python(tmp_path_factory):
    """An environment with transformers 4 and no fedsim. It borrows our large packages, by links."""
    venv.create(folder := tmp_path_factory.mktemp("environment"), symlinks=True)
    ours = Path(sysconfig.get_path("purelib"))
    theirs = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    own = "transformers<5", "huggingface-hub<1", "tokenizers<0.23", "peft<0.19", "bitsandbytes"
    install = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"
    subprocess.run([*install, "--target", theirs, *own], check=True)
    replaced = "fedsim", "transformers", "huggingface_hub", "tokenizers", "peft", "kernels", "trl"
    for package in ours.iterdir():
        if not (any(name in package.name for name in replaced) or (theirs / package.name).exists()):
            (theirs / package.name).symlink_to(package)
    python = folder / "bin/python"
    assert subprocess.run([python, "-I", "-c", "import fedsim"], capture_output=True).returncode
    return python


@pytest.mark.download
@pytest.mark.engine
def test_the_classifier_example_leaks_in_its_own_environment(command, root, other_python):
    options = "--python", other_python, "--run-config", "num-server-rounds=1", "--seconds", 30
    example = root / "examples/flower-classifier"
    status, _, errors = command("assess", example, *options, "--require", "bounded")
    assert (status, "the result is leaked" in errors) == (3, True), errors
    run = fedsim.Run("runs/assess-1")
    assert run.server.recorded().versions["transformers"].startswith("4.")
    assert run.result["quality"]["metric"] == "accuracy"
    assert run.private.data().records == (96, 96)


@pytest.mark.download
@pytest.mark.engine
def test_a_four_bit_base_is_stored_as_the_client_computed_with_it(command, other_python):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}
    llama = LlamaForCausalLM(LlamaConfig(vocab_size=64, num_hidden_layers=1, **sizes))
    llama.save_pretrained("llama")
    status, _, errors = command("assess", "--seconds", 1, "--", other_python, "-c", FOUR_BITS)
    assert status == 0, errors
    run = fedsim.Run("runs/assess-1")
    stored = base_weights(run)["model.layers.0.mlp.up_proj.weight"]
    four_bit.round_base(llama, "nf4")
    error = stored - llama.model.layers[0].mlp.up_proj.weight.detach().numpy()
    assert (abs(error) < 1e-4).mean() > 0.999  # a value between two levels may go to either
