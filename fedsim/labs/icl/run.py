"""`fedsim icl`: every method on every variant of every task."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from heapq import nlargest
from itertools import product
from pathlib import Path

import numpy as np

from fedsim.core import registry
from fedsim.core.config.load import Source
from fedsim.core.errors import InputError, NotApplicable, blaming
from fedsim.core.seeds import derive_seed
from fedsim.labs.icl.config import IclConfig, TaskConfig
from fedsim.labs.icl.evaluate import examine, naive_bayes
from fedsim.labs.icl.fictional import invent
from fedsim.labs.icl.icu import read_icu
from fedsim.labs.icl.methods.base import IclMethod, Lesson, Study
from fedsim.labs.icl.own_table import read_task
from fedsim.labs.icl.results import (
    BASELINES,
    NAIVE_BAYES,
    NON_PRIVATE,
    ZERO_SHOT,
    Measurement,
    Results,
    TaskResults,
)
from fedsim.labs.icl.task import THOUGHT_TOKENS, Problem
from fedsim.labs.lab import Lab
from fedsim.labs.llm.base import ChatModel
from fedsim.labs.llm.load import announce, open_model
from fedsim.runs.folder import Run
from fedsim.runs.private_files import secret_key

_SHOWN_ROWS = 4


def run_icl(
    config: Source,
    *,
    overrides: Iterable[str] = (),
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    model: ChatModel | None = None,
    on_step: Callable[[str], None] = lambda step: None,
) -> Run:
    """Check what DP in-context learning really learns, and write a report.

    Args:
        config: A YAML file, or a mapping with the same keys.
        overrides: Settings such as `shots=[4]`.
        out: A new or empty folder. The default is a new one under `runs/`.
        resume: Continue the run in `out`, or else this config's latest, from its saved answers.
        model: Your own model, in place of the config's.
        on_step: Told what is about to be done.
    """
    return InContextLearning.conduct(config, overrides, out, resume, model=model, on_step=on_step)


class InContextLearning(Lab[IclConfig]):
    """Tries each method beside the baselines."""

    kind, schema = "icl", IclConfig
    earlier_defaults = {"noise": "seeded"}

    def __init__(
        self, settings: IclConfig, model: ChatModel | None, on_step: Callable[[str], None]
    ) -> None:
        self._methods, self._on_step = _choose_methods(settings), on_step
        self._problems = [_load(task, settings) for task in settings.tasks]
        self._trusting = tuple(name for name, method in self._methods.items() if method.shows_rows)
        if model is None:
            real = any(task.source or task.name == "icu" for task in settings.tasks)
            users = ", ".join([NON_PRIVATE, *self._trusting])
            what = f"raw private rows (from {users}) and the test rows"
            announce(settings.model, f"{what}. No ε hides them from its owner", real=real)
            model = open_model(settings.model)
        for problem in self._problems:
            _require_room(problem, model, max(settings.shots))
        data = [(problem.private, problem.test) for problem in self._problems]
        super().__init__(settings, data=data, models=[model])

    def measure(self, run: Run, models: Sequence[ChatModel]) -> None:
        settings, [model] = self.settings, models
        seeded, completion = settings.noise == "seeded", settings.format == "completion"
        results = Results(model=model.name, trusting=self._trusting, seeded=seeded)
        key = None if seeded else secret_key(run.path)
        for task, problem in zip(settings.tasks, self._problems, strict=True):
            results.tasks.append(found := _describe(task, problem, settings))
            for variant in task.chosen:
                posed = problem.vary(variant).posed(
                    completion=completion, calibration_rows=settings.calibration_rows
                )
                trial = _Trial(settings, found, variant, posed, model, self._on_step, key)
                for cell in trial.cells(self._methods):
                    found.cells.append(cell)
                    results.save(run)
        results.save(run)


@dataclass(frozen=True)
class _Trial:
    """One variant of one task. `key` is the run's secret, unless its noise is seeded."""

    settings: IclConfig
    results: TaskResults
    variant: str
    problem: Problem
    model: ChatModel
    on_step: Callable[[str], None]
    key: int | None

    def cells(self, methods: dict[str, IclMethod]) -> Iterator[Measurement]:
        """Yield the baselines' figures, and then each method's."""
        problem, rows = self.problem, len(self.problem.test)
        yield self._cell(ZERO_SHOT, Lesson(), 0)
        for shots in self.settings.shots:
            yield self._cell(NON_PRIVATE, Lesson(examples=problem.private), shots)
        if (right := naive_bayes(problem, problem.private)) is not None:
            distinct = len({row.values for row in problem.test})
            yield Measurement(
                variant=self.variant, method=NAIVE_BAYES, right=right, rows=rows, decisions=distinct
            )
        for (name, method), epsilon in product(methods.items(), self.settings.epsilons):
            try:
                yield from self._private_cells(name, method, epsilon)
            except NotApplicable as reason:
                self.results.skipped[name] = str(reason)

    def _private_cells(self, name: str, method: IclMethod, epsilon: float) -> Iterator[Measurement]:
        problem, task, lesson = self.problem, self.problem.task, None
        for shots in self.settings.shots:
            self.on_step(f"{self.results.name}, {self.variant}: {name} at ε = {epsilon:g}")
            study = Study(
                *(task, problem.private, [row.values for row in problem.test], self.model),
                *(epsilon, self.results.delta, shots, self._noise(name, epsilon, shots)),
            )
            if lesson is None or method.uses_shots:
                lesson = method.teach(study)
            right, made = naive_bayes(problem, lesson.examples), lesson.examples[:_SHOWN_ROWS]
            shown = [f"{task.sentence(values)} → {task.labels[label]}" for values, label in made]
            shotless = not (method.uses_shots or lesson.examples)
            more = {
                "epsilon": epsilon,
                "naive_bayes": None if right is None else right / len(problem.test),
                "released": tuple(filter(None, [lesson.instruction, *shown])),
                "account": method.account(study),
            }
            yield self._cell(name, lesson, 0 if shotless else shots).model_copy(update=more)
            if shotless:
                return

    def _cell(self, method: str, lesson: Lesson, shots: int) -> Measurement:
        self.on_step(f"{self.results.name}, {self.variant}: testing {method} with {shots} shots")
        counts = examine(
            self.problem, lesson, self.model, shots=shots, random=self._random("shots")
        )
        return Measurement(variant=self.variant, method=method, shots=shots, **counts)

    def _random(self, purpose: str) -> np.random.Generator:
        return np.random.default_rng(derive_seed(self.settings.seed, self.results.name, purpose))

    def _noise(self, method: str, epsilon: float, shots: int) -> np.random.Generator:
        """Each release has its own. Variants share it, so that luck cannot pass for learning."""
        if self.key is None:
            return self._random(method)
        release = self.results.name, method, repr(epsilon), shots
        return np.random.default_rng(derive_seed(self.key, *release))


def _choose_methods(settings: IclConfig) -> dict[str, IclMethod]:
    methods: dict[str, IclMethod] = {}
    for choice in settings.methods:
        if (name := registry.short_name(choice.name)) in BASELINES:
            continue
        if name in methods:
            raise InputError(f"methods: '{name}' appears twice. Remove one.")
        methods[name] = registry.create("methods", choice.name, choice.options, IclMethod)
    return methods


def _load(task: TaskConfig, settings: IclConfig) -> Problem:
    random = np.random.default_rng(derive_seed(settings.seed, task.name, "rows"))
    private, test = settings.private_rows, settings.test_rows
    with blaming(f"task {task.name}"):
        if task.source:
            problem = read_task(task, private=private, test=test, random=random)
        elif task.name == "icu":
            problem = read_icu(Path(settings.eicu or ""), private=private, test=test, random=random)
        else:
            problem = invent(task.name, private=private, test=test, random=random)
    instruction = task.instruction or problem.task.instruction
    return replace(problem, task=replace(problem.task, instruction=instruction))


def _require_room(problem: Problem, model: ChatModel, shots: int) -> None:
    """Try the longest rows now. Later, a failure would lose work and show who was sampled."""
    rows = [*problem.private, *problem.test]
    question, *examples = nlargest(max(shots, 4) + 1, rows, lambda row: len("".join(row.values)))
    prompt = problem.task.prompt(question.values, examples)
    model.require_room(prompt, max_tokens=2 * THOUGHT_TOKENS)


def _describe(task: TaskConfig, problem: Problem, settings: IclConfig) -> TaskResults:
    return TaskResults(
        name=task.name,
        labels=problem.task.labels,
        variants=task.chosen,
        private_rows=len(problem.private),
        test_rows=len(problem.test),
        delta=settings.delta or len(problem.private) ** -1.5,
        example=problem.task.sentence([f"{{{column.name}}}" for column in problem.task.columns]),
        notes=problem.notes,
    )
