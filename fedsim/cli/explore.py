"""`fedsim explore`."""

import sys
import time
import webbrowser
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

import fedsim
from fedsim.cli import console
from fedsim.cli.options import html_file
from fedsim.core.errors import InputError
from fedsim.core.io import write_page


def explore(
    folder: Annotated[
        Path | None,
        typer.Argument(
            metavar="[RUN_DIR]", help="A recorded or running experiment to step through."
        ),
    ] = None,
    text: Annotated[
        list[str] | None,
        typer.Option(help="A sentence to start with. The clients get them in turn."),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write one offline HTML file, and stop.")
    ] = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="Default: any free port.")] = 0,
    browser: Annotated[bool, typer.Option(help="Open the page, if run from a terminal.")] = True,
) -> None:
    """Type sentences, and watch the server read them back from a round's updates."""
    if folder and text:
        raise InputError("--text: a recorded run has its own sentences. Leave out one of the two.")
    out, run = out and html_file(out), folder and fedsim.Run(folder)
    with console.working("Loading") as progress:
        from fedsim.labs.explorer.document import document
        from fedsim.labs.explorer.recorded_run import RecordedRun
        from fedsim.labs.explorer.server import serving
        from fedsim.labs.explorer.typed_round import TypedRound, seated

        source = RecordedRun(run, for_file=bool(out)) if run else TypedRound(seated(text or ()))
        frames = {"overview": source.frame("overview", progress)}
        keys = list(source.frame_keys()) if out else []
        for done, key in enumerate(keys):
            progress(f"Frame {done + 1} of {len(keys)}")
            frames[key] = source.frame(key, lambda doing: None)
    if out:
        write_page(out, document(frames))
        console.say_path("Written, with its sentences in it", out)
        return
    with serving(source, port=port) as address, suppress(KeyboardInterrupt):
        console.say_path("Open", address)
        console.say("Only this machine can reach it. Press Ctrl-C to stop.", "dim")
        if browser and sys.stdout.isatty():
            webbrowser.open(address)
        while True:
            time.sleep(3600)
