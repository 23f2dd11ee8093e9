"""`fedsim ctf`."""

import json
from pathlib import Path
from typing import Annotated, Literal

import typer

from fedsim.cli.console import say, say_path, table
from fedsim.cli.options import Json, TextColumn, data_settings, read_texts
from fedsim.core.errors import InputError, suggest

app = typer.Typer(help="A capture-the-flag exercise for a class.", no_args_is_help=True)


@app.command()
def make(
    students: Annotated[Path, typer.Argument(help="Their names, one a line or in a table.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new folder.")] = Path("ctf"),
    level: Annotated[
        Literal["update", "sum", "dropout", "shifted"],
        typer.Option(
            help="One update, a secure sum, dropout, or shifted rows. Grade only the last."
        ),
    ] = "update",
    text: TextColumn = None,
) -> None:
    """Record a different round for each student, with no truth in it."""
    from fedsim.labs import ctf

    names = read_texts(students, text)
    ctf.make(names, out, level=level, on_student=lambda name: say(f"Recording for {name}"))
    say_path("Give each student their own folder from", out / "handouts")
    say_path("Keep to yourself", out / "key.json")


@app.command()
def check(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="What `make` wrote.")],
    answers: Annotated[Path, typer.Argument(help="A table of names and answers.")],
    student: Annotated[str, typer.Option(metavar="COLUMN", help="The names' column.")] = "student",
    answer: Annotated[str, typer.Option(metavar="COLUMN", help="The answers' column.")] = "answer",
    as_json: Json = False,
) -> None:
    """Mark the students' answers."""
    from fedsim.data.readers.sources import read_columns
    from fedsim.labs import ctf

    columns = [int(name) if name.isdecimal() else name for name in (answer, student)]
    try:
        rows, _ = read_columns(data_settings(source=str(answers)), columns)
    except InputError as error:
        raise InputError(f"{error} --student and --answer choose the columns.") from None
    results = ctf.check(folder, [(name, said) for _, (said, name) in rows])
    if as_json:
        print(json.dumps(results))
        return
    marked = {name: result for name, result in results.items() if result != "not in the class"}
    table(["Student", "Result"], marked.items())
    say(f"{[*marked.values()].count('right')} of {len(marked)} are right.", "bold")
    for name in sorted(results.keys() - marked.keys()):
        say(f"Not marked: there is no student '{name}'. {suggest(name, marked)}", "yellow")
