"""What a model keeps under DP: with the defaults, after tuning, for people, and with DP-FTRL.

Usage: python benchmarks/private_learning.py DATA [defaults|tune|plain|lora|people|ftrl]...
"""

import json
import math
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import fmean

import yaml
from common import rotten_tomatoes, wikitext

import fedsim
from fedsim.evaluation.report.membership import Membership
from fedsim.evaluation.report.summary import Summary

CONFIGS = Path(__file__).parent.parent / "configs"
SEEDS = (1, 2, 3)  # the defaults were fitted on seed 0, and on WikiText's validation part
UNWATCHED = ("attacks=[]", "eavesdrop={keep: none, rounds: []}", "reference=false")


def train(folder: Path, config: Path | dict, *overrides: str) -> Summary:
    out = Path(tempfile.mkdtemp(dir=folder))
    return Summary.of(fedsim.run(config, overrides=[*UNWATCHED, *overrides], out=out))


def last(summary: Summary) -> float:
    return summary.utility[max(summary.utility)]


def over_seeds(name: str, folder: Path, config: Path | dict, *overrides: str) -> None:
    figures = [last(train(folder, config, *overrides, f"seed={seed}")) for seed in SEEDS]
    print(f"{name}: {fmean(figures):.4g}, from {[float(f'{x:.4g}') for x in figures]}", flush=True)


def write(file: Path, rows: list[dict]) -> str:
    file.write_text("\n".join(map(json.dumps, rows)), encoding="utf-8")
    return str(file)


def wiki(data: Path, folder: Path) -> str:
    return write(folder / "wiki.jsonl", [{"text": text} for text in wikitext(data, "report")])


def reviews(data: Path, folder: Path) -> dict:
    """Five clients, and 2,000 reviews to test on."""
    records = rotten_tomatoes(data, "report") + rotten_tomatoes(data, "tune")
    random.Random(0).shuffle(records)
    rows = [{"text": text, "label": str(label)} for text, label in records]
    files = {"source": rows[2000:], "test": rows[:2000]}
    return {
        "model": {"name": "sentence-transformers/all-MiniLM-L6-v2", "task": "classification"},
        "data": {key: write(folder / f"{key}.jsonl", some) for key, some in files.items()}
        | {"label": "label", "classes": ["0", "1"], "max_records": len(rows)},
        "clients": {"count": 5},
    }


def tuned(folder: Path, config: dict, *options: str) -> Path:
    (source := folder / "config.yaml").write_text(yaml.safe_dump(config), encoding="utf-8")
    start, out = time.monotonic(), folder / "tuned"
    command = [sys.executable, "-m", "fedsim", "tune", source, "--out", out, *options]
    subprocess.run(command, check=True)
    print(f"Tuning took {(time.monotonic() - start) / 60:.1f} minutes", flush=True)
    return out / "config.yaml"


def defaults(data: Path, folder: Path) -> None:
    for name, source in {"built-in": "messages", "WikiText": wiki(data, folder)}.items():
        for seed in SEEDS:
            common = CONFIGS / "leak.yaml", f"data.source={source}", f"seed={seed}"
            plain, private = (
                train(folder, *common),
                train(folder, *common, "defenses.dp_sgd.epsilon=8"),
            )
            first = plain.utility[0]
            kept = math.log(first / last(private)) / math.log(first / last(plain))
            print(
                f"{name}: from {first:.0f} to {last(plain):.0f}, or {last(private):.0f} with DP. "
                f"{kept:.0%} of the gain, with {private.run.server.chosen()}",
                flush=True,
            )


def tune(data: Path, folder: Path) -> None:
    config = tuned(folder, reviews(data, folder), "--epsilon", "3")
    for epsilon in (1, 3, 8):
        # Another ε needs another rate, which a run picks if it is left out.
        settings = yaml.safe_load(config.read_text(encoding="utf-8"))
        settings["defenses"]["dp_sgd"]["epsilon"] = epsilon
        if epsilon != 3:
            del settings["clients"]["lr"]
        over_seeds(f"ε = {epsilon}", folder, settings)


def plain(data: Path, folder: Path) -> None:
    """Without DP: the head alone, and one epoch on all weights."""
    config = reviews(data, folder)
    over_seeds(
        "head", folder, config, "model.head_only=true", "rounds=10", "clients.local_steps=40"
    )
    steps = "clients={optimizer: adamw, lr: 2.0e-4, batch_size: 16, local_steps: 36}"
    over_seeds("all weights", folder, config, "model.pooled=true", "rounds=3", steps)


def lora(data: Path, folder: Path) -> None:
    config = {
        "model": {"name": "distilbert/distilgpt2", "lora": {}},
        "data": {"source": wiki(data, folder), "max_tokens": 32, "max_records": 2000},
    }
    found = tuned(folder, config, "--epsilon", "8", "--public")
    print(found.read_text(encoding="utf-8"))
    private = train(folder, found)
    steps = "clients={optimizer: adamw, lr: 2.0e-3, batch_size: 16, local_steps: 6}"
    print(
        f"From {private.utility[0]:.1f} to {last(private):.1f}, "
        f"or {last(train(folder, config, 'rounds=5', steps)):.1f} without DP"
    )


def people(data: Path, folder: Path) -> None:
    """Six messages for each of 600 people, which all hold that person's own made-up code."""
    from fedsim.data.messages import generate_messages

    generator, texts = random.Random(1), (r.text for r in generate_messages(3600, seed=1))
    codes = ["".join(generator.choices("bcdfghjklmnpqrstvwxz", k=12)) for _ in range(600)]
    rows = [{"text": f"{code}: {next(texts)}", "who": code} for code in codes for _ in range(6)]
    source = write(folder / "people.jsonl", rows)
    config = {
        "rounds": 1,
        "data": {"source": source, "person": "who", "max_records": 3600, "candidates": 250},
        "clients": {"count": 1},
    }
    watched = "attacks=[membership_update]", "eavesdrop={rounds: [1]}"
    for name, defense, size in (
        ("no DP", "{}", 1),
        ("record", "{dp_sgd: {epsilon: 4, unit: record}}", 1),
        ("person", "{dp_sgd: {epsilon: 4}}", 6),
    ):
        # What one step on everyone gives away, and what 30 steps on 120 records each learn.
        common = config, f"defenses={defense}"
        members = Membership.of(
            train(folder, *common, *watched, f"clients.batch_size={3600 // size}")
        )
        learned = train(folder, *common, f"clients={{batch_size: {120 // size}, local_steps: 30}}")
        print(
            f"{name}: AUC {members.curves[0].auc}, measured {members.measured}, allowed "
            f"{members.claimed}; perplexity {learned.utility[0]:.0f} to {last(learned):.0f}",
            flush=True,
        )


def ftrl(data: Path, folder: Path) -> None:
    """400 clients in fixed cohorts of 20, for 60 rounds at ε = 8."""
    config = reviews(data, folder) | {"rounds": 60, "clients": {"count": 400, "fraction": 0.05}}
    head = "model.head_only=true", "clients.local_steps=1"
    for name, buffers in {"correlated": 3, "independent": 0}.items():
        defense = f"defenses.dp_ftrl={{epsilon: 8, buffers: {buffers}}}"
        over_seeds(name, folder, config, *head, defense)


if __name__ == "__main__":
    for part in sys.argv[2:] or ("defaults", "tune", "plain", "lora", "people", "ftrl"):
        with tempfile.TemporaryDirectory() as scratch:
            globals()[part](Path(sys.argv[1]), Path(scratch))
