import json
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

from fedsim.experiments.assess.launch import recorder_path
from fedsim.experiments.assess.run import assess


@pytest.fixture(scope="session")
def start_trainer(tiny, narrow_folder, texts, tmp_path_factory):
    """Start `trainings.py`, and yield a function that has it run one training."""
    tiny.save(folder := tmp_path_factory.mktemp("tiny"))
    script = Path(__file__).with_name("trainings.py")
    command = [sys.executable, script, folder, narrow_folder, json.dumps(texts)]
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}

    @contextmanager
    def start_trainer(*, recorded):
        path = {"PYTHONPATH": recorder_path(tmp_path_factory.mktemp("path"))} if recorded else {}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=offline | path, **pipes) as process:

            def train(into, name, disk=1e9, **options):
                print(json.dumps([str(into), disk, name, options]), file=process.stdin, flush=True)
                status = process.stdout.readline()
                assert status == "0\n", (into.parent / "training.log").read_text()
                return (into.parent / "weights").read_text()

            yield train

    return start_trainer


@pytest.fixture(scope="session")
def train(start_trainer):
    with start_trainer(recorded=True) as train:
        yield train


@pytest.fixture(scope="session")
def assessed(train, tmp_path_factory):
    """Assess one of the trainings."""

    def assessed(name, *, seconds=600, disk=1e9, file=(), out=None, **options):
        def record(into, log, *, disk, on_poll):
            into.mkdir(parents=True)
            train(into, name, disk, **options)

        out = out or tmp_path_factory.mktemp("assessed")
        training = SimpleNamespace(record=record)
        return assess(training, out=out, seconds=seconds, disk=disk, file=file)

    return assessed
