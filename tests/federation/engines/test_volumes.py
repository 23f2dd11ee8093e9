import shutil

import pytest

from fedsim import InputError, Run
from fedsim.core.client_log import ClientLog, LogEntry
from fedsim.federation.engines.compose.volumes import mounted
from fedsim.runs.server_files import RoundLog


@pytest.fixture
def run(tmp_path):
    run = Run.create(tmp_path / "run", model_sha256="")
    run.server.add_round(RoundLog(round=0))
    return run


def rounds_charged(run):
    return [entry.round for entry in run.private.client_log(0).entries()]


def test_a_charge_made_after_the_runner_stopped_survives_the_resume(run, tmp_path):
    volumes = tmp_path / "volumes"
    with pytest.raises(KeyboardInterrupt), mounted(run, volumes, clients=1) as name:
        run.private.client_log(0).add(LogEntry(round=1, records=()))
        run.server.add_round(RoundLog(round=1))
        raise KeyboardInterrupt
    assert (rounds_charged(run), len(run.server.rounds())) == ([1], 2)

    ClientLog(volumes / "client-0" / name).add(LogEntry(round=2, records=()))
    with mounted(run, volumes, clients=1):
        assert rounds_charged(run) == [1, 2]
    assert rounds_charged(Run(run.path)) == [1, 2]
    assert list(volumes.glob("*/*")) == []


def test_resume_without_the_volumes_is_refused(run, tmp_path):
    with pytest.raises(KeyboardInterrupt), mounted(run, tmp_path / "volumes", clients=1):
        raise KeyboardInterrupt
    shutil.rmtree(tmp_path / "volumes")
    with pytest.raises(InputError, match="spent ε"), mounted(run, tmp_path / "volumes", clients=1):
        pass
