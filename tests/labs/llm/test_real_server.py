"""The endpoint against `transformers serve`, which gives no log-probabilities."""

import copy
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress

import httpx
import pytest

import fedsim
from fedsim.labs.llm.base import Message
from fedsim.labs.llm.load import open_model
from fedsim.labs.llm.settings import ChatModelConfig

pytestmark = [pytest.mark.slow, pytest.mark.engine]


@pytest.fixture(scope="module")
def served(tiny, tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("served"), copy.deepcopy(tiny.tokenizer)
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}\n{% endfor %}Answer:"
    tiny.network.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "transformers.cli.transformers", "serve", str(folder)]
    command += ["--host=127.0.0.1", f"--port={port}", "--device=cpu", "--no-continuous-batching"]
    with subprocess.Popen(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}) as process:
        try:
            deadline = time.monotonic() + 1200
            while process.poll() is None and time.monotonic() < deadline:
                with suppress(httpx.TransportError):
                    httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False)
                    break
                time.sleep(0.2)
            yield {"name": str(folder), "endpoint": f"http://127.0.0.1:{port}/v1"}
        finally:
            process.terminate()


def test_the_server_and_the_local_model_write_the_same(served, texts):
    prompts = [fedsim.Prompt((Message("user", text),)) for text in texts[:4]]
    remote, local = (
        open_model(ChatModelConfig(**settings)).reply(prompts, max_tokens=5)
        for settings in (served, {"name": served["name"]})
    )
    assert remote == [reply.lstrip() for reply in local]


def test_a_run_finishes_without_log_probabilities(served, tmp_path, caplog):
    config = {"model": served, "methods": {"name": "dp_fsg", "voters": 2}}
    run = fedsim.run_icl(config | {"epsilons": 4, "shots": 2, "test_rows": 4}, out=tmp_path)
    assert "no log-probabilities" in caplog.text
    assert "4 unanswered" in run.report.read_text("utf-8")  # the model is untrained
