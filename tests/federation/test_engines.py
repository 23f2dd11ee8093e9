import signal
import subprocess
import sys
import time

import psutil
import pytest

from fedsim import Run

SETTINGS = (
    "clients.count=2",
    "attacks=sequences",
    "model.dropout=0.1",
    "defenses={dp_sgd: {noise_multiplier: 1.0e-4}, secure_aggregation: true}",
)


def outcome(run):
    guesses = [finding.guess for finding in run.server.findings(1)]
    return run.manifest.final_model_sha256, run.scores, guesses


@pytest.mark.engine
@pytest.mark.parametrize("engine", ["processes", "ray"])
def test_engine_gives_the_local_result_and_leaves_nothing_behind(engine, run_small):
    started = set()
    run = run_small(
        *SETTINGS,
        f"engine={engine}",
        on_round=lambda *_: started.update(psutil.Process().children(recursive=True)),
    )
    assert outcome(run) == outcome(run_small(*SETTINGS))
    assert started
    assert not still_alive(started)
    assert not list(run.path.rglob("handover"))


@pytest.mark.engine
def test_ctrl_c_ends_every_process(root, tmp_path):
    command = ["run", root / "configs/leak.yaml", "--set", "engine=processes", "--out", tmp_path]
    process = psutil.Popen([sys.executable, "-m", "fedsim", *command])
    while process.poll() is None and len(started := process.children(recursive=True)) < 10:
        time.sleep(0.2)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) != 0
    assert not still_alive(started)
    assert Run(tmp_path).manifest.status == "failed"


def test_keeper_ends_even_a_detached_grandchild_when_its_parent_is_gone():
    child = (
        "import subprocess, sys, time;"
        "subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(99)'],"
        " start_new_session=True); print(flush=True); time.sleep(99)"
    )
    command = [
        sys.executable,
        "-m",
        "fedsim.federation.engines.keeper",
        sys.executable,
        "-c",
        child,
    ]
    keeper = psutil.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    keeper.stdout.readline()
    family = keeper.children(recursive=True)
    keeper.communicate(timeout=20)
    assert (len(family), still_alive(family)) == (2, [])


def test_key_exchanges_need_no_torch():
    modules = "fedsim.federation.deployed.client, fedsim.federation.secure.plugin"
    code = f"import sys, {modules}; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def still_alive(processes):
    _, alive = psutil.wait_procs(processes, timeout=3)
    return [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]
