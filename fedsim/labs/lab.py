"""What the labs add to an experiment. One resumes by asking again, from its saved answers."""

import hashlib
import json
import logging
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack, closing
from typing import Any, ClassVar

from fedsim.core.config.load import S
from fedsim.experiments.harness import Experiment
from fedsim.labs.llm.base import ChatModel
from fedsim.labs.llm.cached import Cached
from fedsim.labs.llm.settings import TRANSPORT
from fedsim.labs.report import Report
from fedsim.labs.results import RESULTS
from fedsim.runs.folder import Run

_log = logging.getLogger("fedsim")


class Lab(Experiment[S]):
    """An experiment that keeps its results in one file, and may ask chat models."""

    resumes: ClassVar[bool] = True
    """Whether its command has `--resume`."""

    def __init__(self, settings: S, *, data: object, models: Sequence[ChatModel] = ()) -> None:
        """`data` is whatever JSON tells its data from any other."""
        identities = [model.identity for model in models]
        super().__init__(settings, data_sha256=_hash(data), model_sha256=_hash(identities))
        self._models = models

    @abstractmethod
    def measure(self, run: Run, models: Sequence[ChatModel]) -> None:
        """Save the results as they come. These `models` keep their answers in the run."""

    def has_begun(self, run: Run) -> bool:
        return (run.path / RESULTS).exists()

    def work(self, run: Run) -> None:
        answers = run.private.folder / "answers.sqlite"
        with ExitStack() as stack:
            cached = [stack.enter_context(closing(Cached(m, answers))) for m in self._models]
            try:
                self.measure(run, cached)
            except (Exception, KeyboardInterrupt):
                if self.resumes:
                    _log.warning("The work so far is in %s, where --resume goes on.", run.path)
                raise

    def write_report(self, run: Run) -> None:
        if self.has_begun(run):
            Report.of(run).write(run, run.report)

    def lasting(self, settings: S) -> dict[str, Any]:
        return json.loads(settings.model_dump_json(), object_hook=_without_transport)


def _without_transport(section: dict[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in section.items() if not ("endpoint" in section and k in TRANSPORT)}


def _hash(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()
