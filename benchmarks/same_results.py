"""Whether two checkouts give the same model and scores on the shipped configs.

python benchmarks/same_results.py OTHER_CHECKOUT FOLDER

Runs that are already in FOLDER/other are kept, so only this checkout's are made again.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent.parent
NEEDS_OTHER_MACHINES = {"classroom"}
SEEDED = ["--set=defenses.dp_sgd.noise=seeded"]  # or no two runs are alike
SETTINGS = dict.fromkeys(("both_defenses", "dp_sgd", "private_learning"), SEEDED)


def results(checkout: Path, name: str, out: Path) -> tuple[str, list[str]]:
    command = ["run", f"configs/{name}.yaml", "--out", out, "--resume", *SETTINGS.get(name, [])]
    subprocess.run(
        [sys.executable, "-m", "fedsim", *command],
        cwd=checkout,
        env=os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"},
        stdout=subprocess.DEVNULL,
        check=True,
    )
    manifest = json.loads((out / "manifest.json").read_bytes())
    return manifest["final_model_sha256"], (out / "scores.jsonl").read_text("utf-8").splitlines()


def main(other: Path, folder: Path) -> bool:
    shutil.rmtree(folder / "this", ignore_errors=True)
    same = True
    for name in sorted({p.stem for p in other.glob("configs/*.yaml")} - NEEDS_OTHER_MACHINES):
        old_model, old = results(other, name, folder / "other" / name)
        new_model, new = results(HERE, name, folder / "this" / name)
        equal = sum(a == b for a, b in zip(old, new, strict=False))
        model = "same" if old_model == new_model else "DIFFERENT"
        print(f"{name}: {model} model, {equal} of {max(len(old), len(new))} scores the same")
        same &= (old_model, old) == (new_model, new)
    return same


if __name__ == "__main__":
    sys.exit(not main(*(Path(argument).resolve() for argument in sys.argv[1:])))
