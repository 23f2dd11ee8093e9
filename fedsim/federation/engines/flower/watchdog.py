"""Runs a command, and ends it and all that it started once standard input closes.

The pipe closes however the parent dies, so even `kill -9` leaves nothing behind. This file is run
as a script, with the seconds that the command gets to end by itself, and then the command. It ends
by a signal, so the command's exit status goes to any file that `FEDSIM_STATUS_FILE` names.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path

import psutil


def main(grace: float, command: list[str]) -> None:
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    over = threading.Event()

    def watch_parent() -> None:
        os.read(0, 1)
        over.set()

    threading.Thread(target=watch_parent, daemon=True).start()
    # Remember descendants as they appear: one whose parent dies can no longer be found.
    family: set[psutil.Process] = set()
    while not over.wait(0.5) and child.poll() is None:
        family = {p for p in family if p.is_running()} | set(psutil.Process().children(True))
    family |= set(psutil.Process().children(recursive=True))
    if (status := child.poll()) is not None and status < 0:  # it had no chance to say so itself
        print(f"\nERROR: killed by {signal.Signals(-status).name}", file=sys.stderr, flush=True)
    if status is not None and (path := os.environ.get("FEDSIM_STATUS_FILE")):
        Path(path).write_text(str(status), encoding="ascii")
    if grace:
        child.terminate()
        with suppress(subprocess.TimeoutExpired):
            child.wait(grace)
    for process in family:
        with suppress(psutil.Error):
            process.kill()
    child.wait()
    if hasattr(os, "killpg") and os.getpgrp() == os.getpid():
        os.killpg(0, signal.SIGKILL)  # any that started in the last instant, and this script


if __name__ == "__main__":
    main(float(sys.argv[1]), sys.argv[2:])
