"""DP in-context learning on a real local model: the shipped config's time, and all three tasks."""

import argparse
import time
from pathlib import Path

import fedsim
from fedsim.evaluation.report.formats import interval
from fedsim.labs.icl.result_tables import accuracies, synthetic_quality
from fedsim.labs.icl.results import NON_PRIVATE, Results
from fedsim.labs.icl.verdict import evidence, judge

CONFIG = Path(__file__).parent.parent / "configs/labs/icl.yaml"
FAST = "model.dtype=bfloat16"
LARGE = [FAST, "model.name=HuggingFaceTB/SmolLM2-1.7B-Instruct"]
PAPERS_METHODS = "methods=[pate_ctgan, {name: dp_fsg, voters: 6}, {name: dp_opt, votes: 5}]"
TUNING = [FAST, "seed=77", "methods=[]", "shots=[8, 32]", "test_rows=30"]  # on other rows
ROWS = {
    "age_income": [],  # the shipped config
    "large": [*LARGE, "shots=8", PAPERS_METHODS],
    "gender_product": [FAST, "tasks=gender_product", "shots=16"],
    "icu": [FAST, "tasks=icu", "shots=8", "methods=[pate_ctgan, {name: dp_opt, votes: 3}]"],
    "tune-completion": TUNING,
    "tune-chat": [*TUNING, "format=chat"],
    "tune-uncalibrated": [*TUNING, "calibration_rows=0"],
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("rows", nargs="*", help=f"default: all of {', '.join(ROWS)}")
    parser.add_argument("--out", type=Path, default=Path("runs/icl-benchmark"))
    options = parser.parse_intermixed_args()
    for row in options.rows or ROWS:
        start, overrides = time.monotonic(), [*ROWS[row], f"eicu={options.data / 'eicu_demo'}"]
        overrides.append("noise=seeded")  # so that the published figures can be made again
        run = fedsim.run_icl(CONFIG, overrides=overrides, out=options.out / row, resume=True)
        [task] = Results.read(run).tasks
        print(f"{row}: {time.monotonic() - start:.0f} s, unless it resumed")
        for headings, lines in accuracies(task), synthetic_quality(task):
            print(*(f"| {' | '.join(line)} |" for line in [headings, *lines]), sep="\n")
        for cell in task.cells:
            print(f"  {cell.variant}, {cell.method}, {cell.shots}: {interval(cell.accuracy)}")
        print("No DP:", evidence(task, NON_PRIVATE))
        for method in task.methods:
            print(f"{method}: {judge(task, method)}")


if __name__ == "__main__":
    main()
