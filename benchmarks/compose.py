"""`docker compose up` after the build, against `fedsim demo`. Run it in the clone."""

import re
import subprocess
import sys
import threading
import time
from tempfile import TemporaryDirectory

_UNITS = {"B": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


def docker(*arguments: str) -> str:
    return subprocess.run(["docker", *arguments], capture_output=True, text=True).stdout


def memory() -> float:
    """Return the bytes that this project's containers use now, as `docker stats` counts them."""
    if not (ids := docker("compose", "ps", "--quiet").split()):
        return 0
    usage = docker("stats", "--no-stream", "--format", "{{.MemUsage}}", *ids)
    return sum(float(n) * _UNITS[unit] for n, unit in re.findall(r"([\d.]+)(\w+) /", usage))


def main() -> None:
    subprocess.run(["docker", "compose", "build", "--quiet"], check=True)
    with TemporaryDirectory() as out:
        start, demo = time.monotonic(), [sys.executable, "-m", "fedsim", "demo", "--out", out]
        subprocess.run(demo, stdout=subprocess.DEVNULL, check=True)
        in_one_process = time.monotonic() - start
    start, first, samples = time.monotonic(), float("nan"), []
    command = ["docker", "compose", "up", "--exit-code-from", "runner"]
    up = subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    def sample() -> None:
        while up.poll() is None:
            samples.append(memory())

    threading.Thread(target=sample, daemon=True).start()
    for line in up.stdout or ():
        seconds = time.monotonic() - start
        print(f"{seconds:4.0f} s  {line}", end="", flush=True)
        if re.search(r"[1-9]\d* of \d+ sentences read", line):
            first = min(seconds, first)
    status = up.wait()
    print(f"Status {status} after {(whole := time.monotonic() - start):.0f} s")
    print(f"fedsim demo takes {in_one_process:.0f} s. Ratio: {whole / in_one_process:.2f}")
    print(f"First sentence after {first:.0f} s")
    print(f"Peak memory {max(samples) / 1e9:.2f} GB, in {len(samples)} samples")
    sys.exit(status)


if __name__ == "__main__":
    main()
