"""Running a sweep's cells, and picking up where an earlier try stopped."""

import logging
import shutil
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from fedsim.core.config.load import Source, load_config
from fedsim.core.config.schema import HUB
from fedsim.core.errors import Changed, Incompatible, InputError, RunError
from fedsim.evaluation.report.summary import Summary
from fedsim.experiments.run import run
from fedsim.experiments.sweep.exports import write_exports
from fedsim.experiments.sweep.grid import Cell, read_cells
from fedsim.experiments.sweep.identity import Namer
from fedsim.experiments.sweep.index import INDEX, Index, write_index
from fedsim.experiments.sweep.results import Outcome, Sweep
from fedsim.runs.folder import Run
from fedsim.runs.paths import claimed
from fedsim.runs.private_files import secret_key

_log = logging.getLogger("fedsim")


def sweep(
    config: Source,
    *,
    overrides: Iterable[str] = (),
    out: Path | None = None,
    on_cell: Callable[[int, int, Cell, Outcome | None], None] = lambda *_: None,
) -> Sweep:
    """Run every cell that is not finished yet, and write the report and the exports.

    Args:
        config: A config with a `sweep` section.
        overrides: Settings such as `clients.lr=0.01` or `sweep.seed=[0, 1]`.
        out: A new folder, or this sweep's earlier one. The default is `runs/NAME`.
        on_cell: Gets a cell's number, their count and the cell: first alone, then with its outcome.
    """
    name = "sweep" if isinstance(config, Mapping) else Path(config).stem
    cells = read_cells(config, overrides)
    path = out or Path("runs", name)
    with claimed(path, resume=(path / INDEX).exists(), marker=INDEX):
        earlier, done = Index.read(path), Sweep(path, name, cells[0].names, len(cells), [])
        if not earlier.cells:
            write_index(done)  # which marks the folder as a sweep's
        namer = Namer(secret_key(path))
        cells = [replace(cell, name=namer.name(cell.values)) for cell in cells]
        _say_what_is_stale(earlier, cells)
        try:
            for number, cell in enumerate(cells, 1):
                on_cell(number, len(cells), cell, None)
                done.outcomes.append(_attempt(cell, path / "cells" / cell.name))
                write_index(done)
                on_cell(number, len(cells), cell, done.outcomes[-1])
        finally:  # an interrupted sweep reports what it has
            write_exports(done)
    return done


def _say_what_is_stale(earlier: Index, cells: list[Cell]) -> None:
    now = {repr((cell.setting, cell.seed)): f"cells/{cell.name}" for cell in cells}
    finished = (entry for entry in earlier.cells if not entry.error)
    if stale := sum(now.get(repr((e.setting, e.seed)), e.run) != e.run for e in finished):
        _log.warning(
            "A setting, a plug-in, the data, the model or fedsim has changed since %d of the cells "
            "ran. Their old results stay in cells/, and are not used.",
            stale,
        )


def _attempt(cell: Cell, folder: Path) -> Outcome:
    if cell.error:
        return Outcome(cell, None, cell.error)
    try:
        return Outcome(cell, Summary.of(_finished(cell, folder)))
    except Exception as error:  # whatever a cell does, the others go on
        return Outcome(cell, None, _shareable(error, folder), isinstance(error, Incompatible))


def _finished(cell: Cell, folder: Path) -> Run:
    """Return a cell's run. Its name vouches for every input but a data set on the hub."""
    on_disk = not load_config(cell.values).data.source.startswith(HUB)
    if (
        on_disk
        and (folder / "manifest.json").exists()
        and Run(folder).manifest.status == "completed"
    ):
        return Run(folder)
    with suppress(Changed):
        return run(cell.values, out=folder, resume=folder.exists())
    shutil.rmtree(folder)  # it was begun before a move, or on another state of that data set
    return run(cell.values, out=folder)


def _shareable(error: Exception, folder: Path) -> str:
    """Return an error's text, less a client's own words if they may quote the user's records."""
    with suppress(InputError):  # the cell failed before it had a folder
        failed = Run(folder)
        if (
            isinstance(error, RunError)
            and (config := failed.private.config())
            and config.data.is_users
        ):
            return f"{failed.manifest.error} Its clients' logs are in cells/{folder.name}/private."
    return str(error) or type(error).__name__
