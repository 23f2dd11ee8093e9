"""An assessment, from a command that trains to a run folder with a report."""

import shutil
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from fedsim.core.errors import RunError
from fedsim.data.records import Record
from fedsim.evaluation.report import formats
from fedsim.evaluation.report.page import write_report
from fedsim.evaluation.scoring.scorer import RunScorer
from fedsim.experiments.assess.attacking import Attacker
from fedsim.experiments.assess.convert import convert
from fedsim.experiments.assess.launch import Training, last_words
from fedsim.experiments.assess.recording import Recording
from fedsim.runs.folder import Run
from fedsim.runs.paths import claimed, fresh_path

_FOR_THE_REPORT = 0.1  # of the budget


def assess(
    training: Training,
    *,
    out: Path | None = None,
    seconds: float = 600,
    disk: float = 8e9,
    file: Sequence[Record] = (),
    on_step: Callable[[str], None] = lambda _: None,
) -> Run:
    """Run a training with the recorder, attack what it sent, score that, and report.

    Args:
        training: The app or the command.
        out: A new or empty folder. The default is a new one under `runs/`.
        seconds: The time for all of it. The training is never cut short, and the attacks get at
            least half.
        disk: The most bytes that the recorder may write.
        file: The user's own records, which add people, secrets and unused records.
        on_step: Called with what is going on.

    Raises:
        RunError: If the training fails, or trains nothing.
    """
    path, start = out or fresh_path("assess"), time.monotonic()
    with claimed(path, resume=False):
        run = Run.create(path, model_sha256="")
        raw, log = run.private.folder / "recording", run.private.folder / "training.log"

        def show_progress() -> None:
            updates = formats.count(len(list(raw.glob("reply-*"))), "update")
            on_step(f"Training, with {updates} kept. Its output goes to {log}")

        try:
            training.record(raw, log, disk=disk, on_poll=show_progress)
            on_step("Rebuilding the model from the recording")
            end = max(start + seconds, time.monotonic() + seconds / 2) - _FOR_THE_REPORT * seconds
            _require_training(recording := Recording.read(raw), log)
            converted = convert(recording, run, file)
            shutil.rmtree(raw)
            Attacker(run, converted, end, on_step).attack()
            on_step("Scoring the guesses")
            scorer = RunScorer(run)
            for finished in run.server.rounds():
                scorer.score(finished)
        except BaseException as error:
            # The manifest may be shared, and an app's error may quote a record.
            stopped = isinstance(error, KeyboardInterrupt)
            run.mark("failed", error="It was interrupted." if stopped else f"See {log}.")
            raise
        run.mark("completed")
        write_report([run], run.report)
    return run


def _require_training(recording: Recording, log: Path) -> None:
    """Flower calls a run finished although every client failed."""
    if recording.trained:
        return
    if errors := [turn.error for turn in recording.turns if turn.error]:
        why = f"No client finished its training. The first error was: {errors[0]}"
    elif recording.failures:
        why = f"The recorder failed: {recording.failures[0]}"
    else:
        why = (
            "Nothing was trained: no Hugging Face model was given token ids and then updated, in a "
            f"Flower client or by a torch optimizer. The last output was: {last_words(log)}"
        )
    raise RunError(f"{why}\nThe training's output is in {log}")
