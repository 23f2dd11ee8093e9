import pytest
from flwr.app import Message, RecordDict

from fedsim import LocalGrid, Run, RunError, load_config
from fedsim.core.io import write_text
from fedsim.federation.engines.flower import supervision
from fedsim.federation.engines.flower.polling_grid import PollingGrid
from fedsim.federation.engines.flower.processes import last_error

TRACEBACK = """\x1b[91mERROR \x1b[0m:     ServerApp raised an exception
Traceback (most recent call last):
  File "server.py", line 24, in main
    setup = read()
            ^^^^^^
FileNotFoundError: no setup.json
\x1b[91mERROR \x1b[0m:     Exit Code: 201
An unhandled exception occurred in the ServerApp.
INFO :      All logs for run ID `7` returned
"""


@pytest.mark.parametrize(
    ("output", "error"),
    [
        (TRACEBACK, "FileNotFoundError: no setup.json"),
        (f"{TRACEBACK}\nERROR: killed by SIGSEGV\n", "killed by SIGSEGV"),
        ("12:00Z ERROR [uvicorn.error] address in use\nINFO: bye", "address in use"),
        ("usage: superlink\nerror: no such option\n", "error: no such option"),
        ("INFO : All logs for run ID `7` returned", "it left no error, as when it is killed"),
    ],
)
def test_a_programs_own_error_is_found_in_its_output(output, error):
    assert last_error(output).startswith(error)


@pytest.fixture
def follow(tmp_path, monkeypatch):
    run = Run.create(tmp_path, model_sha256="")
    run.server.write_settings(load_config({"clients": {"count": 2}}).public(), {}, [])
    monkeypatch.setattr(supervision.time, "sleep", lambda _: None)

    def follow(failures, *, outcome=None, running=False):
        def on_poll():
            if outcome is not None:
                write_text(tmp_path / "server/handover/outcome.txt", outcome)

        running |= outcome is not None
        list(
            supervision.follow(
                run, running=lambda: running, failures=lambda: failures, on_poll=on_poll
            )
        )

    return follow


def test_run_goes_on_without_one_client_and_says_why(follow, caplog):
    follow({"client-1": "MemoryError"}, outcome="")
    assert [message.split("): ")[1] for message in caplog.messages] == ["MemoryError"]


def test_run_ends_once_no_client_is_left(follow):
    with pytest.raises(RunError, match=r"^No client is left\. Client 0 stopped .*: MemoryError$"):
        follow({"client-0": "MemoryError", "client-1": "OSError"}, running=True)


@pytest.mark.parametrize(
    ("failures", "outcome", "message"),
    [
        ({"client-1": "MemoryError"}, "Too few.", "Too few.\nClient 1 stopped .*: MemoryError$"),
        ({"server": "ImportError"}, None, "The server stopped .*server.log.: ImportError$"),
        ({"server": "refused", "superlink": "OSError"}, None, "The SuperLink .*: OSError$"),
        ({}, None, "container was stopped or killed"),
    ],
)
def test_failed_run_ends_with_the_partys_own_error(follow, failures, outcome, message):
    with pytest.raises(RunError, match=message):
        follow(failures, outcome=outcome)


def test_message_lives_as_long_as_its_round_may_take():
    lifetimes = []

    class Inner:
        def get_node_ids(self):
            return [5]

        def push_messages(self, messages):
            lifetimes.extend(message.metadata.ttl for message in messages)
            return []

    LocalGrid(None, clients=1)  # which gives messages a run to belong to
    list(PollingGrid(Inner()).send_and_receive([Message(RecordDict(), 5, "train")], timeout=90_000))
    assert lifetimes[0] > 90_000
