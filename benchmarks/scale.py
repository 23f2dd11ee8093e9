"""Time and peak memory of one round on the `local` engine, with 20 and with 200 clients."""

import multiprocessing
import resource
import time
from tempfile import TemporaryDirectory

import fedsim


def measure(clients: int) -> tuple[float, int]:
    """Return the round's seconds, and the process's peak memory."""
    config = {
        "rounds": 1,
        "data": {"max_records": 2000},  # a full batch for every client
        "clients": {"count": clients},
        "attacks": [],
        "eavesdrop": {"keep": "none"},
    }
    marks: list[float] = []
    with TemporaryDirectory() as out:
        fedsim.run(config, out=out, on_round=lambda *_: marks.append(time.perf_counter()))
    return marks[1] - marks[0], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def main() -> None:
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        few, many = pool.map(measure, (20, 200), chunksize=1)
    print(f"Time: {few[0]:.1f} s to {many[0]:.1f} s, {many[0] / few[0]:.1f} times")
    print(f"Peak memory: {many[1] / few[1]:.2f} times")


if __name__ == "__main__":
    main()
