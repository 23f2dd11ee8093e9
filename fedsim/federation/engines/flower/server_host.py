"""A process that imports torch once, and then forks the ServerApp of each run.

The SuperLink starts it with Flower's options for a ServerApp, and writes a line for each run: the
file with that task's token.
"""

import os
import signal
import sys
from importlib import import_module

from fedsim.federation import flower_internals as flower
from fedsim.federation.engines.flower.preload import preload


def main(*options: str) -> None:
    flower.shorten_waits()
    import_module("flwr.superlink.cli")
    preload("fedsim.federation.server.app", "fedsim.attacks.inversion.auto")
    for line in sys.stdin:
        # Windows cannot fork. There this process serves one run, and is started anew.
        if hasattr(os, "fork"):
            signal.signal(signal.SIGCHLD, signal.SIG_IGN)
            if os.fork():
                continue
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        flower.run_server_app("--token-file", line.rstrip("\n"), *options)
        return


if __name__ == "__main__":
    main(*sys.argv[1:])
