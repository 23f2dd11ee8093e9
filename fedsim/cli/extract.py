"""`fedsim extract`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import fedsim
from fedsim.cli.console import say, table, working
from fedsim.cli.options import Json, TextColumn, read_texts

if TYPE_CHECKING:
    from fedsim.experiments.extract import Extracted


def extract(
    source: Annotated[
        str, typer.Argument(metavar="RUN_DIR|MODEL", help="A run, or any causal language model.")
    ],
    data: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Training text, to confirm matches.")
    ] = None,
    text: TextColumn = None,
    reference: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A model that never saw that text.")
    ] = None,
    prefixes: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Starts to continue, one a line.")
    ] = None,
    samples: Annotated[int, typer.Option(min=1, help="Texts for each of three methods.")] = 200,
    length: Annotated[int | None, typer.Option(min=2, help="Tokens in each text.")] = None,
    top: Annotated[int, typer.Option(min=1, help="Texts in each ranking.")] = 20,
    words: Annotated[int, typer.Option(min=1, help="Words in a row that confirm a copy.")] = 12,
    seed: Annotated[int, typer.Option(min=0)] = 0,
    as_json: Json = False,
) -> None:
    """Make a model write, rank what looks memorized, and confirm verbatim copies."""

    training_text = read_texts(data, text) if data else None
    starts = read_texts(prefixes, None) if prefixes else ()
    with working("Loading the model") as progress:
        found = fedsim.extract(
            source,
            training_text=training_text,
            reference=reference,
            prefixes=starts,
            samples=samples,
            length=length,
            top=top,
            words=words,
            seed=seed,
            on_step=progress,
        )
    if as_json:
        print(json.dumps(found.model_dump()))
    else:
        _show(found)


def _show(found: Extracted) -> None:
    from fedsim.evaluation.report.formats import count

    samples, marks = found.samples, {True: "yes", False: "no", None: "unknown"}
    best, places = next(iter(found.rankings.items()))
    say(f"The likeliest copies among {count(len(samples), 'distinct text')}, by {best}", "bold")
    rows = (
        [samples[i].text, ", ".join(samples[i].methods), marks[samples[i].confirmed]]
        for i in places
    )
    table(["The model wrote", "Sampled by", "A copy?"], rows)
    say()
    if found.records is None:
        say("Nothing is confirmed: a high rank is only a hint. Give the training text as --data.")
        return
    copies = sum(bool(sample.confirmed) for sample in samples)
    rates = [
        [measure, f"{sum(bool(samples[i].confirmed) for i in ranked)} of {len(ranked)}"]
        for measure, ranked in found.rankings.items()
    ]
    table(["Ranked by", "Copies"], [*rates, ["nothing", f"{copies:,} of {len(samples):,}"]])
    say()
    say(f"{count(copies, 'text')} copied from {count(found.records, 'training record')}.", "bold")
    if found.held_out:
        expected = (found.coincidences or 0) * found.records / found.held_out
        say(
            f"Coincidence would give about {expected:.0f}: {found.coincidences} match one of the "
            f"{found.held_out:,} held-out records, which nobody trained on."
        )
    for secret in found.secrets:
        say(f"A planted secret came out: {secret}", "red")
