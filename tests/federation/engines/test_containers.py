"""What each container runs, as processes on loopback that may open only their own volume."""

import json
import os
import subprocess
import sys

import pytest

from fedsim import Run
from fedsim.federation.engines.flower.processes import free_port

pytestmark = pytest.mark.engine

PARTIES = ("server", "client-0")
ENTRY = """
import sys
from pathlib import Path
from fedsim.federation.engines.compose import containers

_, top, port, role = sys.argv
containers.VOLUMES, containers.PROJECT = Path(top, "parties"), Path(top, "project")
containers.ADDRESS = "127.0.0.1", int(port)
from fedsim.cli.container import main

main(role)
"""
# Python runs it at the start of a party's every process. It stands in for the mounts.
SITECUSTOMIZE = """
import os, sys

def confine(event, arguments):
    if event == "open" and str(arguments[0]).startswith(os.environ["TOP"]):
        if not str(arguments[0]).startswith(os.environ["VOLUME"]):
            raise FileNotFoundError(2, "Not mounted", arguments[0])

sys.addaudithook(confine)
"""


@pytest.fixture
def up(tmp_path, fault_in_round_2):
    top, port = tmp_path / "top", str(free_port())
    for folder in ("project", *(f"parties/{party}" for party in PARTIES)):
        (top / folder).mkdir(parents=True)
    (tmp_path / "sitecustomize.py").write_text(SITECUSTOMIZE)
    (top / "project/faulty.py").write_text(fault_in_round_2("os.kill(os.getpid(), 9)"))

    def start(role, **variables):
        return subprocess.Popen(
            [sys.executable, "-c", ENTRY, top, port, role],
            env=os.environ | variables,
            stderr=subprocess.PIPE,
            text=True,
        )

    def up(**config):
        (top / "project/run.yaml").write_text(json.dumps(config))
        runner = start("runner", FEDSIM_CONFIG="run.yaml")
        mounts = {"PYTHONPATH": str(tmp_path), "TOP": str(top)}
        parties = [start(name, VOLUME=str(top / "parties" / name), **mounts) for name in PARTIES]
        try:
            error = runner.communicate(timeout=1200)[1]
        finally:
            runner.kill()
            assert [party.wait(600) for party in parties] == [0] * len(PARTIES)
        return runner.returncode, error, top / "project/runs/run-1"

    return up


def test_parties_need_only_their_own_folder_and_a_killed_client_is_named(
    up, root, narrow_folder, on_narrow, run_small
):
    attack = f"{root}/attacks/position_match.py:PositionMatch"
    status, error, path = up(
        model={"name": str(narrow_folder)},
        data={"max_records": 60},
        clients={"batch_size": 4},
        attacks=[attack],
        defenses=["faulty.py:Faulty"],
    )
    assert status == 1
    # The runner or the server may be the first to miss the client.
    assert error.splitlines()[-1].endswith(
        "Client 0 stopped (see runs/run-1/logs/client-0.log): "
        "killed by SIGKILL, perhaps for lack of memory"
    )
    assert "SuperNode" in (path / "logs/client-0.log").read_text()
    local = run_small(on_narrow, "clients.count=1", f"attacks={attack}")
    assert [score for score in Run(path).scores if score.round < 2] == local.scores
    assert Run(path).server.findings(1)[0].guess == local.server.findings(1)[0].guess


def test_runner_ends_with_the_error_of_a_superlink_that_cannot_start(up, narrow_folder, tmp_path):
    with (tmp_path / "sitecustomize.py").open("a") as site:
        site.write(
            "if 'superlink_process' in str(sys.orig_argv[:3]): sys.modules['uvicorn'] = None"
        )
    status, error, _ = up(attacks=[], model={"name": str(narrow_folder)})
    assert status == 1
    assert "The server could not start" in error.splitlines()[-1]
    assert "ModuleNotFoundError: import of uvicorn halted" in error.splitlines()[-1]
