"""Starting a Flower app or a command with the recorder on its path."""

import json
import os
import shutil
import subprocess
import sys
import time
import tomllib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

from fedsim.core.errors import InputError, RunError, describe, suggest
from fedsim.federation.engines.flower.processes import (
    NO_RAY_REPORTS,
    WATCHDOG,
    last_error,
    private_ray,
)
from fedsim.federation.flower_internals import flatten_dict, parse_config_args
from fedsim.recorder import journal

_PACKAGE = "fedsim_recorder"
_CLIENTS = 2  # Flower's own default
_LARGEST_PROJECT_FILE = 2**20
_LOG_TAIL = 2**16
# Python imports only the first `sitecustomize` on its path, so ours runs the one that it hides.
_START = f"""\
import importlib.machinery, importlib.util, os, sys
import {_PACKAGE}.hooks
{_PACKAGE}.hooks.install()
others = [path for path in sys.path if path != os.path.dirname(__file__)]
hidden = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
if hidden:
    hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
"""


@dataclass(frozen=True)
class Training:
    """A command that trains, and the folder that it runs in."""

    command: tuple[str, ...]
    folder: Path

    @classmethod
    def of_command(cls, command: Sequence[str]) -> Self:
        """Check that a command's program exists."""
        if not shutil.which(command[0]):
            raise InputError(
                f"{command[0]}: is neither a Flower app's folder nor a program. Give the folder "
                "with its pyproject.toml, or a command, as in: fedsim assess -- python train.py"
            )
        return cls(tuple(command), Path.cwd())

    @classmethod
    def of_app(
        cls, folder: Path, *, python: str | None, clients: int | None, run_config: Sequence[str]
    ) -> Self:
        """Read a Flower app's `pyproject.toml`, and apply overrides as `flwr run` does."""
        path = folder / "pyproject.toml"
        try:
            with path.open("rb") as file:
                text = file.read(_LARGEST_PROJECT_FILE).decode("utf-8-sig")
            flower = tomllib.loads(text)["tool"]["flwr"]
            apps = [str(flower["app"]["components"][key]) for key in ("serverapp", "clientapp")]
            settings = flatten_dict(flower["app"].get("config"))
            federations = flower.get("federations", {})
            options = federations.get(federations.get("default"), {}).get("options", {})
            count = clients or int(options.get("num-supernodes", _CLIENTS))
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{path}: is not a Flower app's, with [tool.flwr.app.components] within 1 MiB. "
                f"({describe(error)})"
            ) from None
        for given in run_config:
            try:
                overrides = parse_config_args([given])
            except Exception:  # click's, tomli's or a missing file's
                overrides = {}
            if not overrides:
                raise InputError(
                    f"--run-config: cannot read {given!r}. Write it as for flwr run, with quotes "
                    "around a text: \"lr=0.01 model='gpt2'\"."
                )
            if unknown := sorted(overrides.keys() - settings.keys()):
                fix = suggest(unknown[0], settings)
                raise InputError(f"--run-config: {path} has no '{unknown[0]}'. {fix}")
            settings |= overrides
        if not (program := shutil.which(python or sys.executable)):
            raise InputError(f"--python: {python} is no program. Give the app's own Python.")
        # Not resolved, since a virtual environment's Python is a link out of it.
        start = str(Path(program).absolute()), "-m", f"{_PACKAGE}.simulate"
        return cls((*start, *apps, str(count), json.dumps(settings)), folder)

    def record(self, into: Path, log: Path, *, disk: float, on_poll: Callable[[], None]) -> None:
        """Run it to its end, or raise `RunError`. Nothing that it started outlives that."""
        into.mkdir(parents=True)
        with TemporaryDirectory(prefix="fedsim-") as temporary, log.open("wb") as output:
            scratch = Path(temporary)
            variables = {
                "PYTHONPATH": recorder_path(scratch / "path"),
                journal.FOLDER: str(into.resolve()),
                journal.LIMIT: str(disk),
                "FEDSIM_STATUS_FILE": str(status := scratch / "status"),
                # A SuperLink or a cluster that is already running would lack the recorder.
                "FLWR_HOME": str(scratch / "flower"),
                "RAY_ADDRESS": "local",
            }
            with subprocess.Popen(
                [*WATCHDOG, "0", *self.command],
                cwd=self.folder,
                env=os.environ | NO_RAY_REPORTS | private_ray(scratch) | variables,
                stdin=subprocess.PIPE,  # leaving the block closes it, which ends them all
                stdout=output,
                stderr=output,
                start_new_session=True,
            ) as process:
                while process.poll() is None:
                    on_poll()
                    time.sleep(0.1)
            if not status.exists() or status.read_text(encoding="ascii") != "0":
                raise RunError(f"The training failed: {last_words(log)}\nIts output is in {log}")


def recorder_path(folder: Path) -> str:
    """Put the recorder into a folder, and return a `PYTHONPATH` that starts it."""
    shutil.copytree(str(files("fedsim.recorder")), folder / _PACKAGE)
    (folder / "sitecustomize.py").write_text(_START, encoding="utf-8")
    return os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))


def last_words(log: Path) -> str:
    """Return the last error in a training's output."""
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL))
        text = file.read().decode(errors="replace")
    return last_error(text) if text.strip() else "it printed nothing"
