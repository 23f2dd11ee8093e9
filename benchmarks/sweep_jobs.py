"""A sweep of eight equal cells with `--jobs 2`, against one job. Both are the whole command."""

import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

CONFIG = {"attacks": ["embedding_tokens", "sequences"], "sweep": {"seed": list(range(8))}}


def seconds(jobs: int) -> float:
    with TemporaryDirectory() as folder:
        Path(folder, "cells.yaml").write_text(json.dumps(CONFIG))
        command = [sys.executable, "-m", "fedsim", "sweep", "cells.yaml", f"--jobs={jobs}"]
        start = time.perf_counter()
        subprocess.run(command, cwd=folder, stdout=subprocess.DEVNULL, check=True)
        return time.perf_counter() - start


if __name__ == "__main__":
    one, two = seconds(1), seconds(2)
    print(f"One job: {one:.0f} s. Two: {two:.0f} s. Ratio: {one / two:.2f}")
