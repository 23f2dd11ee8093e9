import gc
import json
import os
import random
import re
import shutil
import socket
import sys
from pathlib import Path

# Before torch loads. On so small a model, a second thread only doubles the CPU time.
os.environ.setdefault("OMP_NUM_THREADS", "1")
gc.disable()  # until the tests are collected

import numpy as np
import pytest
import torch
from hypothesis import settings
from torch.nn.utils.rnn import pad_sequence
from transformers import GPT2LMHeadModel

import fedsim
from fedsim.cli import main
from fedsim.data.messages import generate_messages
from fedsim.defenses.dp import noise
from fedsim.models.load import clone, quiet
from fedsim.models.tiny import architecture, initialize, tokenizer
from fedsim.runs import private_files

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")

ROOT = Path(__file__).parent.parent
SMALL = {
    "rounds": 1,
    "data": {"max_records": 60},
    "clients": {"batch_size": 4},
    "attacks": [],
    "reference": False,
    "eavesdrop": {"keep": "none"},
}

# Secret noise differs from one use to the next, and yet a test gets the same on every try.
ENTROPY = random.Random(0)
noise.new_secret = private_files.new_secret = lambda: ENTROPY.randbytes(32)


def pytest_addoption(parser):
    parser.addoption("--fail-skipped", action="store_true", help="count a skipped test as failed")


def pytest_collection_finish():
    """What has been imported stays to the end, so the garbage collector need not look at it."""
    gc.freeze()
    gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    ENTROPY.seed(item.path.name)  # for shared fixtures, whichever test is the first to want one


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--fail-skipped"):
        report.outcome, report.longrepr = (
            "failed",
            f"This test must run here. {report.longrepr[-1]}",
        )
    return report


@pytest.fixture(autouse=True)
def no_network(request, monkeypatch):
    """Fail any test that reaches out, unless its mark says that it will."""

    def refuse(*args, **kwargs):
        pytest.fail(f"the test tried to use the network: {args}")

    if not any(map(request.node.get_closest_marker, ("download", "engine", "docker"))):
        monkeypatch.setattr(socket, "getaddrinfo", refuse)
        monkeypatch.setattr(socket.socket, "connect", refuse)


@pytest.fixture(autouse=True)
def seeded(request):
    """So that no test depends on chance, or on which tests ran before it."""
    ENTROPY.seed(request.node.nodeid)
    random.seed(0)
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def root():
    return ROOT


@pytest.fixture(scope="session")
def tiny():
    """Shared, so a test must not change it."""
    return fedsim.load_model()


@pytest.fixture(scope="session")
def narrow_folder(tmp_path_factory):
    """`tiny` at a sixteenth of its width, which only attacks need. Give it as `model.name`."""
    folder, config = tmp_path_factory.mktemp("narrow"), architecture()
    config.update({"n_embd": 32, "n_inner": 64, "n_head": 2})
    with quiet(), torch.random.fork_rng(devices=[]):
        initialize(GPT2LMHeadModel(config)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def narrow(narrow_folder):
    """Shared, so a test must not change it."""
    return fedsim.load_model(str(narrow_folder))


@pytest.fixture(scope="session")
def on_narrow(narrow_folder):
    """The override for a run whose attacks need not succeed, or that is not `run_small`'s."""
    return f"model.name={narrow_folder}"


@pytest.fixture(scope="session")
def texts():
    return [record.text for record in generate_messages(64, seed=1)]


@pytest.fixture(scope="session")
def observe():
    """Train as another framework would, with Hugging Face's own loss and padding."""

    def observe(model, *batches, lr=0.01, optimizer=torch.optim.SGD):
        trained = clone(model)
        network = trained.network.train()
        step = optimizer(network.parameters(), lr=lr)
        torch.manual_seed(0)
        for batch in batches:
            rows = [torch.tensor(model.encode(text)) for text in batch]
            ids = pad_sequence(rows, batch_first=True, padding_value=-100)
            labels = ids if model.task == "causal_lm" else torch.arange(len(batch)) % 2
            inputs = ids.where(ids >= 0, network.config.pad_token_id)
            with torch.enable_grad():
                network(input_ids=inputs, attention_mask=ids >= 0, labels=labels).loss.backward()
            step.step()
            step.zero_grad()
        update = {k: p.detach() - model.parameter(k) for k, p in network.named_parameters()}
        return fedsim.Observation(model, update)

    return observe


@pytest.fixture(scope="session")
def run_small(tmp_path_factory, narrow_folder):
    """Run a quick experiment with some overrides.

    Unless they name a model, it trains `tiny` if an attack runs, and the narrow model if none does.
    """

    def run_small(*overrides, **options):
        options.setdefault("out", tmp_path_factory.mktemp("run"))
        model = "tiny" if fedsim.load_config(SMALL, overrides).attacks else str(narrow_folder)
        return fedsim.run(SMALL | {"model": {"name": model}}, overrides=overrides, **options)

    return run_small


@pytest.fixture(scope="session")
def flowertune():
    """FlowerTune's recipe, as overrides."""
    return (
        "data.source=instructions",
        "model.lora={rank: 4, dropout: 0.075}",
        "clients={optimizer: adamw, lr: 0.01, max_grad_norm: 1, schedule: cosine, local_steps: 2}",
        "clients.batch_size=4",
    )


@pytest.fixture(scope="session")
def six_each(tmp_path_factory):
    """The overrides for a file of forty people, with six records each."""
    file = tmp_path_factory.mktemp("people") / "people.jsonl"
    texts = sorted({record.text for record in generate_messages(400, seed=2)})[:240]
    rows = (json.dumps({"text": text, "who": f"p{n % 40}"}) for n, text in enumerate(texts))
    file.write_text("\n".join(rows), encoding="utf-8")
    return (f"data={{source: '{file}', person: who, max_records: 240}}",)


@pytest.fixture(scope="session")
def leak_run(run_small):
    return run_small(
        "rounds=2",
        "attacks=[embedding_tokens, last_layer_tokens, sequences]",
        "eavesdrop.keep=first",
        "data.plant=['<script>alert(1)</script> & [red]x[/red]']",
    )


@pytest.fixture(scope="session")
def secure_run(run_small):
    return run_small("attacks=sequences", "defenses=secure_aggregation", "eavesdrop.keep=all")


@pytest.fixture(scope="session")
def dp_run(run_small):
    return run_small("rounds=2", "attacks=sequences", "defenses.dp_sgd.epsilon=8", "reference=true")


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    names = ("chromium", "chromium-browser", "google-chrome")
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("Chromium is not installed")
    loopback_only = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    flags = ["--no-sandbox", "--disable-quic", loopback_only]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture(scope="session")
def barriers():
    """Return axe-core's serious findings on a page, in the light and in the dark."""
    from axe_playwright_python.sync_playwright import Axe

    def barriers(page):
        found = []
        for scheme in ("dark", "light"):
            page.emulate_media(color_scheme=scheme, reduced_motion="reduce")
            found += Axe().run(page).response["violations"]
        serious = (each for each in found if each["impact"] in ("serious", "critical"))
        return [(each["id"], each["nodes"][0]["html"]) for each in serious]

    return barriers


@pytest.fixture
def command(monkeypatch, capsys, tmp_path):
    """Run a command in an empty folder, and return its status, output and errors."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLUMNS", "200")

    def command(*arguments):
        monkeypatch.setattr(sys, "argv", ["fedsim", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, *capsys.readouterr()

    return command


@pytest.fixture
def installed_plugins(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests/fixtures/plugin_package")


@pytest.fixture(scope="session")
def documented(tmp_path_factory):
    """A file with the plug-ins that the manual shows."""
    pages = (ROOT / "docs" / page for page in ("plugins.md", "adversaries.md"))
    text = "".join(page.read_text(encoding="utf-8") for page in pages)
    examples = re.findall("```python\n(.*?)```", text, re.S)
    assert max(example.count("\n") for example in examples) < 40
    file = tmp_path_factory.mktemp("manual") / "mine.py"
    file.write_text("\n".join(examples), encoding="utf-8")
    return file


@pytest.fixture(scope="session")
def new_plugins(documented):
    """Two rounds with the manual's adversary, transform, trainer, check and metrics."""
    defenses = [f"{documented}:{name}" for name in ("ErrorFeedback", "NoisyInputs", "NoDeadLayer")]
    return (
        *("rounds=2", "clients.local_steps=2", "strategy=fedprox", f"defenses={defenses}"),
        f"adversaries=[{{name: '{documented}:InnerProduct', clients: [0, 1], scale: 0.2}}]",
        f"metrics=['{documented}:HardestRecord']",
    )
