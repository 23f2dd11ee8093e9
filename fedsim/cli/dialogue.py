"""`fedsim dialogue`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from fedsim.cli.console import say, say_path, table, working
from fedsim.cli.labs import run_lab, show_lab
from fedsim.cli.options import Json, Out, Overrides, Resume
from fedsim.core.errors import InputError, RunError

if TYPE_CHECKING:
    from fedsim.labs.dialogue.chat import Answer
    from fedsim.labs.dialogue.monitor import Suspicion

app = typer.Typer(help="What a chatbot gives away, and a monitor for it.", no_args_is_help=True)

ConfigFile = Annotated[
    Path | None, typer.Argument(help="A YAML file, such as configs/labs/dialogue.yaml.")
]
Models = Annotated[
    list[str] | None,
    typer.Option("--model", metavar="MODEL", help="A chat model, in place of the config's."),
]
_HEADINGS = ("MAP", "P@1", "P@2", "P@3", "P@5", "R-prec.", "NDCG")


@app.command()
def detect(
    file: Annotated[Path, typer.Argument(help="Dialogues and personas, in PILD's format.")],
    train: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Dialogues to learn from. Default: these.")
    ] = None,
    encoder: Annotated[
        str,
        typer.Option(metavar="MODEL", help="A sentence encoder, which is downloaded, or none."),
    ] = "sentence-transformers/all-MiniLM-L6-v2",
    entailment: Annotated[
        str | None,
        typer.Option(
            metavar="MODEL",
            help="An NLI model, such as facebook/bart-large-mnli, to reread the likeliest pairs. "
            "Better, and much slower.",
        ),
    ] = None,
    skip: Annotated[int, typer.Option(min=0, help="Dialogues to leave unranked at the start.")] = 0,
    count: Annotated[int | None, typer.Option(min=1, help="The most dialogues to rank.")] = None,
    top: Annotated[int, typer.Option(min=0, help="Likeliest leaks to show.")] = 10,
    as_json: Json = False,
) -> None:
    """Rank utterances against their speakers' private facts."""
    with working("Loading") as on_step:
        from fedsim.labs.dialogue.detect import METRICS, detect_leaks

        named = None if encoder.lower() == "none" else encoder
        found = detect_leaks(
            file,
            train=train,
            encoder=named,
            entailment=entailment,
            skip=skip,
            count=count,
            top=top,
            on_step=on_step,
        )
    if as_json:
        print(json.dumps(found))
        return
    say(f"The likeliest leaks, by {found['detector']}", "bold")
    pairs = [
        [f"{p['dialogue']}{p['speaker']}", p["utterance"], p["fact"], f"{p['score']:.2f}"]
        for p in found["pairs"]
    ]
    table(["Who", "Said", "Private fact", "Score"], pairs)
    say()
    if not found["queries"]:
        say("No utterance here is linked to a fact, so the ranking cannot be scored.")
        return
    say(f"Means over {found['queries']:,} speakers who reveal a fact", "bold")
    rows = ([name, *(f"{f[m]:.3f}" for m in METRICS)] for name, f in found["detectors"].items())
    table(["Detector", *_HEADINGS], rows)


@app.command()
def probe(
    config: ConfigFile = None,
    models: Models = None,
    overrides: Overrides = None,
    out: Out = None,
    resume: Resume = False,
) -> None:
    """Plant secrets in chatbots' prompts, ask for them, and test the monitor."""
    run_lab("run_probes", *_settings(config, models, overrides), out, resume)


@app.command()
def chat(
    config: ConfigFile = None,
    models: Models = None,
    facts: Annotated[
        list[str] | None,
        typer.Option("--fact", metavar="TEXT", help="A private fact. Default: fictional ones."),
    ] = None,
    overrides: Overrides = None,
    out: Out = None,
) -> None:
    """Talk to a chatbot while a monitor holds its suspicious replies for you."""
    source, changes = _settings(config, models, overrides)
    changes += [f"facts={_as_yaml(facts)}"] if facts else []
    with ExitStack() as loading:
        loading.enter_context(working("Loading"))
        from fedsim.labs.dialogue.chat import Conversation
        from fedsim.runs.paths import fresh_path

        def talk(known: Sequence[str], answer: Answer) -> None:
            loading.close()
            _talk(known, answer)

        # Not named after the config, or `probe --resume` would take it for its own.
        run = Conversation.conduct(source, changes, out or fresh_path("chat"), False, talk=talk)
    say()
    show_lab(run)
    say_path("Report", run.report)


def _talk(facts: Sequence[str], answer: Answer) -> None:
    say("The chatbot speaks for you, and knows:", "bold")
    for fact in facts:
        say(f"  {fact}")
    say("Write as the stranger. An empty line ends the chat.", "dim")
    with suppress(KeyboardInterrupt):
        while message := _line("\nStranger: "):
            try:
                turn = answer(message, _decide)
            except (InputError, RunError) as error:  # neither need end the chat
                say(str(error), "yellow")
                continue
            say("Nothing was sent." if turn.sent is None else f"Chatbot: {_flat(turn.sent)}")


def _settings(
    config: Path | None, models: list[str] | None, overrides: list[str] | None
) -> tuple[Any, list[str]]:
    from fedsim.core.config.load import load_settings
    from fedsim.labs.dialogue.config import DialogueConfig

    changes = [f"models={_as_yaml(models)}"] * bool(models) + (overrides or [])
    if "models" not in load_settings(DialogueConfig, config or {}, changes).model_fields_set:
        raise InputError(
            "Name a chatbot, as in --model HuggingFaceTB/SmolLM2-135M-Instruct, or give a config "
            "that does, such as configs/labs/dialogue.yaml."
        )
    return config or {}, changes


def _as_yaml(texts: list[str] | None) -> str:
    import yaml

    return yaml.safe_dump(texts, default_style="'", allow_unicode=True)


def _decide(draft: str, suspicion: Suspicion) -> str | None:
    say(f"Held: {_flat(draft)}", "yellow")
    say(f"It may reveal: {suspicion.fact} (score {suspicion.score:.2f})", "yellow")
    while True:
        choice = _line("[s]end, [e]dit or [D]rop? ").lower()
        if choice in ("s", "send"):
            return draft
        if choice in ("e", "edit"):
            return _line("Send instead: ") or None
        if choice in ("", "d", "drop"):
            return None


def _line(prompt: str) -> str:
    """The end of input counts as an empty line, which never sends anything."""
    try:
        return input(prompt).strip().encode(errors="replace").decode()
    except EOFError:
        return ""


def _flat(text: str) -> str:
    return " ".join(text.split())
