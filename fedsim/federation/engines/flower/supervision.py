"""Following a run in other processes to its end, and naming the party that made it fail."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias

from fedsim.core.errors import RunError
from fedsim.federation.engines.flower import party_config
from fedsim.runs.folder import Run
from fedsim.runs.server_files import RoundLog

Failures: TypeAlias = Callable[[], Mapping[str, str]]
"""Returns the own error of each program that has ended, by the name of its log."""

_log = logging.getLogger("fedsim")
_POLL_SECONDS = 0.2
_LAST_WORDS_SECONDS = 2  # a port closes before its program's supervisor has noted why


def follow(
    run: Run,
    *,
    running: Callable[[], bool],
    failures: Failures,
    on_poll: Callable[[], None] = lambda: None,
) -> Iterator[RoundLog]:
    """Yield each round that the server logs, until it has ended the run.

    A run goes on without a client whose program has ended, as long as another is left.

    Raises:
        RunError: Unless the server completed the run.
    """
    outcome = run.server.folder / party_config.FOLDER / party_config.OUTCOME
    clients = [f"client-{client}" for client in range(run.server.config().clients.count)]
    lost: dict[str, str] = {}
    seen, ended = 0, False
    while not ended:
        stopped = not running()
        time.sleep(_LAST_WORDS_SECONDS if stopped and not outcome.exists() else _POLL_SECONDS)
        ended = outcome.exists()  # before the rounds are read, so that none can come after
        on_poll()
        for log in run.server.rounds(start=seen):
            seen += 1
            yield log
        if stopped and not ended:
            raise _server_failure(run, failures)
        for name, error in failures().items():
            if name in clients and name not in lost:
                lost[name] = _last_words(run, name, error)
                _log.warning(lost[name])
        if len(lost) == len(clients) and not ended:
            raise RunError(f"No client is left. {lost[clients[0]]}")
    if error := outcome.read_text(encoding="utf-8"):
        raise RunError("\n".join([error, *lost.values()]))


def _server_failure(run: Run, failures: Failures) -> RunError:
    """Return the error of a server that ended with no outcome."""
    found = failures()
    for name in ("superlink", "server"):  # the second cannot outlive the first
        if name in found:
            return RunError(_last_words(run, name, found[name]))
    return RunError("The server no longer answers. Its container was stopped or killed.")


def _last_words(run: Run, name: str, error: str) -> str:
    party = {"superlink": "The SuperLink", "server": "The server"}.get(name)
    party = party or name.replace("-", " ").capitalize()
    return f"{party} stopped (see {run.path / 'logs' / name}.log): {error}"
