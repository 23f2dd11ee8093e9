"""A task's figures as tables of text, for the report and the terminal."""

from fedsim.labs.icl.results import (
    BASELINES,
    NAIVE_BAYES,
    NON_PRIVATE,
    ZERO_SHOT,
    Measurement,
    TaskResults,
)
from fedsim.labs.results import Table

_TITLES = {
    ZERO_SHOT: "Zero-shot",
    NON_PRIVATE: "No DP",
    NAIVE_BAYES: "Naive Bayes",
    "pate_ctgan": "PATE-CTGAN",
    "dp_fsg": "DP-FSG",
    "dp_opt": "DP-OPT",
    "noisy_consensus": "Noisy consensus",
    "gender_product": "Gender and product",
    "age_income": "Age and income",
    "icu": "ICU survival",
    "pseudonym_reversed": "pseudonym, reversed",
    "chain_of_thought": "chain of thought",
}


def title(name: str) -> str:
    """Return a task's, a variant's or a method's name for readers."""
    return _TITLES.get(name, name)


def budget(epsilon: float | None) -> str:
    """Return an ε, or a dash for a baseline."""
    return "–" if epsilon is None else f"{epsilon:g}".replace("inf", "∞")


def accuracies(task: TaskResults) -> Table:
    """Return each setting's accuracy on each variant."""
    rows = [
        _name(*setting) + [_accuracy(task.find(variant, *setting)) for variant in task.variants]
        for setting in task.settings()
    ]
    return Table(["Method", "ε", "Shots", *(title(v).capitalize() for v in task.variants)], rows)


def synthetic_quality(task: TaskResults) -> Table:
    """Return naive Bayes's accuracy on the real rows, and on each method's made-up ones."""
    rows = []
    for setting in task.settings():
        cells = [task.find(variant, *setting) for variant in task.variants]
        real = setting[0] == NAIVE_BAYES
        values = [cell and (cell.accuracy.value if real else cell.naive_bayes) for cell in cells]
        if values[0] is not None:
            name = ["Real rows", "–", "–"] if real else _name(*setting)
            rows.append(name + ["–" if value is None else f"{value:.2f}" for value in values])
    return Table(["Rows from", *accuracies(task).headings[1:]], rows)


def gaps(task: TaskResults) -> Table:
    """Return what each setting gains on zero-shot and loses to no DP, and the prior's pull."""
    plain, control = task.variants[0], "reversed" if "reversed" in task.variants else "pseudonym"
    most = max((shots for *_, shots in task.settings(NON_PRIVATE)), default=0)
    headings, rows = ["Method", "ε", "Shots"], []
    for variant in task.variants:
        headings += [f"{title(variant).capitalize()} − {b}" for b in ("zero-shot", "no DP")]
    for method, epsilon, shots in (s for s in task.settings() if s[0] not in BASELINES):
        row, cells = _name(method, epsilon, shots), {}
        for variant in task.variants:
            cell = cells[variant] = task.find(variant, method, epsilon, shots)
            row.append(_gap(cell, task.find(variant, ZERO_SHOT)))
            row.append(_gap(cell, task.find(variant, NON_PRIVATE, None, shots or most)))
        rows.append([*row, _gap(cells[plain], cells[control])])
    return Table([*headings, f"{plain.capitalize()} − {control}"], rows)


def _name(method: str, epsilon: float | None, shots: int) -> list[str]:
    return [title(method), budget(epsilon), str(shots or "–")]


def _accuracy(cell: Measurement | None) -> str:
    if cell is None:
        return "–"
    value, low, high = cell.accuracy
    unanswered = f", {cell.unanswered} unanswered" * bool(cell.unanswered)
    return f"{value:.2f} [{low:.2f}, {high:.2f}]{unanswered}"


def _gap(cell: Measurement | None, other: Measurement | None) -> str:
    if cell is None or other is None:
        return "–"
    gap = round(cell.accuracy.value - other.accuracy.value, 2)
    return f"{gap:+.2f}".replace("-", "−") if gap else "0.00"
