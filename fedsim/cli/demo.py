"""`fedsim demo`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedsim.cli.options import Out

if TYPE_CHECKING:
    from fedsim.evaluation.report.summary import Summary

_ACTS: dict[str, tuple[str, dict[str, Any]]] = {
    "no-defense": ("No defense: each client sends its update as it is", {}),
    "dp-sgd": (
        "DP-SGD: each client clips its gradients and adds noise",
        {"dp_sgd": {"epsilon": 8}},
    ),
    "secure-aggregation": (
        "Secure aggregation: the server gets masked uploads, and their sum",
        {"secure_aggregation": {}},
    ),
}
_SENTENCES_SHOWN = 4
_HELD_OUT = 48
_RECORDS_EACH = 64


def demo(
    model: Annotated[
        str, typer.Option(help="tiny, a folder, or a GPT-2 or Llama model on the Hugging Face hub.")
    ] = "tiny",
    text: Annotated[
        list[str] | None, typer.Option(help="Your own sentence, for client 0 to train on.")
    ] = None,
    clients: Annotated[int, typer.Option(min=2, help="The number of clients.")] = 3,
    engine: Annotated[str, typer.Option(help="local, processes or ray.")] = "local",
    out: Out = None,
) -> None:
    """Attack the same clients with no defense, with DP-SGD and with secure aggregation."""
    from fedsim.cli import console, terminal
    from fedsim.core.errors import InputError
    from fedsim.core.io import make_private_folder
    from fedsim.evaluation.report.page import write_report
    from fedsim.evaluation.report.summary import Summary
    from fedsim.federation.engines.loopback import sharing_parties
    from fedsim.runs.paths import fresh_path, require_unused

    if engine not in ("local", "processes", "ray", "compose"):
        raise InputError("--engine: must be local, processes or ray.")
    out = out or fresh_path("demo")
    require_unused(out)
    console.say(f"{clients} clients train a language model on private messages. They send only")
    console.say("weight updates. What can the server read?")
    records = _RECORDS_EACH * clients + _HELD_OUT
    data: dict[str, Any] = {"max_records": records, "held_out": _HELD_OUT / records}
    data |= {"max_tokens": 128, "plant": text or []}
    summaries = []
    with sharing_parties():
        for name, (heading, defenses) in _ACTS.items():
            console.say()
            console.say(heading, "bold underline")
            config = {
                "model": {"name": model},
                "engine": engine,
                "clients": {"count": clients},
                "data": data,
                "defenses": defenses,
                "reference": False,  # the first act is that run
                "attacks": ["embedding_tokens", "sequences"],
            }
            try:
                run = terminal.Progress(brief=True).follow(config, out=out / name)
            except InputError as error:
                why = (
                    str(error).replace("model.name:", "--model:").replace(" (data.max_tokens)", "")
                )
                raise InputError(why.replace("data.plant:", "--text:")) from None
            make_private_folder(out)  # only now, so that bad input leaves nothing behind
            summaries.append(Summary.of(run))
            if "dp_sgd" in defenses:
                ours, usual = (summaries[n].config.clients.batch_size for n in (-1, 0))
                takes = f"a step takes {ours} records, not {usual}"
                console.say(f"The price: to learn through the noise, {takes}.")
            _show_sentences(summaries[-1], own=text or [])
            terminal.show_verdict(summaries[-1])

    write_report([summary.run for summary in summaries], out / "report.html")
    console.say()
    terminal.show_comparison(summaries)
    console.say("To see how the server does it, step by step, run: fedsim explore", "dim")
    console.say_path("Report", out / "report.html")


def _show_sentences(summary: Summary, *, own: list[str]) -> None:
    """Show a few sentences, the user's own first."""
    from fedsim.cli import console, terminal
    from fedsim.core.escape import printable
    from fedsim.evaluation.report.sentences import pairs, plain

    findings = terminal.sentence_findings(summary)
    rows = [pair for finding in findings for pair in pairs(summary.run, finding) if pair.truth]
    by_text = {plain(row.truth): row for row in rows}
    mine = [by_text.pop(text) for text in map(printable, own) if text in by_text]
    console.say()
    terminal.show_pairs([*mine, *by_text.values()][: max(_SENTENCES_SHOWN, len(mine))])
    console.say()
    if len(mine) < len(set(own)):
        console.say("Not all of your sentences were drawn for training in these rounds.", "dim")
