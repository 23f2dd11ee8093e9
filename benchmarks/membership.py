"""Membership inference on distilgpt2 and WikiText: from updates, from the model, and controls."""

import random
import time
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import common
import numpy as np

import fedsim
from fedsim.attacks.runner import attempt, choose_attacks
from fedsim.evaluation.report import formats
from fedsim.evaluation.report.membership import Membership
from fedsim.evaluation.report.summary import Summary
from fedsim.evaluation.scoring.roc import Roc
from fedsim.models.model import Example, Model

MODEL, TOKENS = "distilbert/distilgpt2", 32
ON_UPDATES = ["membership_tokens", "membership_update"]
UPDATES = {"16": (16, 0.0), "128": (128, 0.0), "dropout-16": (16, 0.1), "dropout-128": (128, 0.1)}

# Four clients of 128 records take three epochs. All but 12 of their records are candidates.
TRAINING = {
    "rounds": 3,
    "model": {"name": MODEL},
    "data": {"max_tokens": TOKENS, "max_records": 1112, "max_held_out": 100, "candidates": 500},
    "clients": {"count": 4, "batch_size": 16, "local_steps": 8, "optimizer": "adamw", "lr": 2e-4},
    "eavesdrop": {"rounds": [3], "keep": "none"},
    "reference": False,
}
RUNS = {
    "model": [],
    # The same candidates and shadows, while the clients train on 512 other records.
    "control": ["data.withhold_members=true", "data.max_records=1612", "eavesdrop.clients=[0]"],
    "dp": [
        *("defenses.dp_sgd.epsilon=1", "rounds=1", "eavesdrop.rounds=[1]"),
        *("clients.batch_size=128", "clients.local_steps=1"),
    ],
}


def paragraphs(data: Path, split: str, model: Model) -> dict[tuple[int, ...], str]:
    """Return paragraphs by their first tokens. All are as long, so length tells nothing."""
    starts = {model.encode(text)[:TOKENS]: text for text in common.wikitext(data, split)}
    return {ids: text for ids, text in starts.items() if len(ids) == TOKENS}


def from_updates(data: Path, split: str, rows: list[str]) -> None:
    """Score each of 512 members, and as many non-members, by one update alone."""
    model, generator = fedsim.load_model(MODEL), random.Random(0)
    candidates = tuple(map(Example, generator.sample(list(paragraphs(data, split, model)), 1024)))
    members, others = np.split(np.array(generator.sample(range(1024), 1024)), 2)
    start = fedsim.Observation(model, {}, candidates=candidates)
    for row in rows:
        size, dropout = UPDATES[row]
        client, seconds = fedsim.load_model(MODEL, dropout=dropout), defaultdict(list)
        scores: dict[str, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
        for inside, outside in zip(
            members.reshape(-1, size), others.reshape(-1, size), strict=True
        ):
            update, _ = common.client_step(client, [candidates[i] for i in inside], lr=1e-3)
            for name, attack in choose_attacks(ON_UPDATES).items():
                found = attempt(
                    name, attack, replace(start, update=update), server_round=1, target=0
                )
                seconds[name].append(found.cpu_seconds)
                for pool, indices in zip(scores[name], (inside, outside), strict=True):
                    pool += [found.evidence[name][index] for index in indices]
        for name, pools in scores.items():
            print(f"{line(f'{row}: {name}', Roc.of(*pools))} {np.median(seconds[name]):.1f} s |")


def from_run(data: Path, split: str, row: str, out: Path, shadows: int) -> None:
    """Run a whole federation, with every attack that the row is about."""
    source = out / f"{split}.txt"
    texts = paragraphs(data, split, fedsim.load_model(MODEL)).values()
    source.write_text("\n".join(texts), encoding="utf-8")
    shared = {"models": 2 if row == "dp" else shadows, "cache": str(out.resolve() / "shadows")}
    attacks = [*ON_UPDATES * (row != "model"), "membership_model"]
    attacks += [{"name": name} | shared for name in ("membership_shadow", "membership_lira")]
    overrides = [f"data.source={source}", *RUNS[row]]
    run = fedsim.run(
        TRAINING | {"attacks": attacks},
        overrides=overrides,
        out=out / f"{split}-{row}",
        resume=True,
    )
    summary = Summary.of(run)
    results = Membership.of(summary)
    first, *_, last = summary.utility.values()
    spent = formats.epsilon(max(summary.epsilon.values(), default=None))
    print(f"{row}: held-out perplexity {first:.1f} to {last:.1f}, ε {spent}")
    level = 1 - 0.05 / len(results.curves)
    for curve in results.curves:
        together = curve.roc.auc(level)
        check = f"simultaneous [{together.low:.3f}, {together.high:.3f}]"
        if curve.limit:
            check += f", ε ≥ {curve.measured(level).epsilon:.2f}"
        print(f"{line(f'{row}: {curve.name}', curve.roc)} {check} |")


def line(name: str, roc: Roc) -> str:
    """A table row. A blind guess has AUC 0.5 and finds 1%."""
    rates = formats.interval(roc.auc()), formats.interval(roc.tpr_at(), percent=True)
    return f"| {name} | {len(roc.members)} + {len(roc.others)} | {' | '.join(rates)} |"


def main() -> None:
    parser = common.arguments(__doc__, fixed_settings=True)
    parser.add_argument("rows", nargs="*", help=f"default: all of {', '.join([*UPDATES, *RUNS])}")
    parser.add_argument("--out", type=Path, default=Path("runs/membership-benchmark"))
    parser.add_argument("--shadows", type=int, default=4)
    options = parser.parse_intermixed_args()
    rows = options.rows or [*UPDATES, *RUNS]
    if unknown := set(rows) - {*UPDATES, *RUNS}:
        parser.error(f"there is no row {min(unknown)}")
    if single := [row for row in rows if row in UPDATES]:
        from_updates(options.data, options.split, single)
    for row in (row for row in rows if row in RUNS):
        options.out.mkdir(parents=True, exist_ok=True)
        from_run(options.data, options.split, row, options.out, options.shadows)
    print(f"{time.process_time() / 60:.0f} CPU minutes")


if __name__ == "__main__":
    main()
