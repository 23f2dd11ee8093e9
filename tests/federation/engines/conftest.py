import time
from contextlib import suppress

import psutil
import pytest


@pytest.fixture(scope="session")
def still_alive():
    def lives(process):
        with suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    def still_alive(processes):
        deadline = time.monotonic() + 30  # a killed process may wait long for its turn to end
        while (alive := list(filter(lives, processes))) and time.monotonic() < deadline:
            time.sleep(0.1)
        return alive

    return still_alive


@pytest.fixture(scope="session")
def outcome():
    def outcome(run):
        guesses = [f.guess for log in run.server.rounds() for f in run.server.findings(log.round)]
        return run.manifest.final_model_sha256, run.scores, guesses

    return outcome


@pytest.fixture(scope="session")
def ports():
    def ports(program):
        """Return the ports on which this test's own processes of that name listen."""
        found = []
        for process in psutil.Process().children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                if program in str(process.cmdline()[:3]):
                    sockets = process.net_connections()
                    found += [s.laddr.port for s in sockets if s.status == psutil.CONN_LISTEN]
        return found

    return ports


@pytest.fixture(scope="session")
def fault_in_round_2():
    def fault_in_round_2(statement):
        """Return the source of `Faulty`, a defense with which each client runs that statement."""
        return (
            "import os, time, fedsim\n"
            "class Faulty(fedsim.UpdateTransform):\n"
            "    def transform_round(self, update, context):\n"
            f"        if context.round == 2: {statement}\n"
            "        return update\n"
        )

    return fault_in_round_2
