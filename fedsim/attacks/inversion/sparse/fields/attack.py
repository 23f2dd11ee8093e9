"""The `template_fields` attack: fill in known forms, until no more records stand out."""

from collections.abc import Sequence
from typing import Self

import regex
from pydantic import PositiveFloat, model_validator

from fedsim.attacks.base import Attack, Observation
from fedsim.attacks.inversion.sparse.fields.forms import Form
from fedsim.attacks.inversion.sparse.fields.search import one_pass, start
from fedsim.attacks.inversion.sparse.passes import run_passes
from fedsim.attacks.inversion.sparse.pursuit.target import Target
from fedsim.attacks.toolkit.deadline import Deadline
from fedsim.attacks.toolkit.prefix_tree import TokenIds
from fedsim.attacks.toolkit.subspace import has_signal
from fedsim.core.errors import NotApplicable
from fedsim.core.results import NO_SIGNAL, Guess, Sentence

_MIXED = "The surest come first. Records of one form may have their fields mixed."
_MOST_PASSES = 1000  # each finds at most one record of each form


class TemplateFields(Attack):
    """Read the unknown fields of records with a known wording."""

    follows_device = True
    granted = ("the records' fixed wording, and their fields' formats",)

    forms: list[Form] = []
    """The wordings, each with `text` and under a template `prompt`."""
    fields: dict[str, str] = {}
    """A regular expression for each field, by its name. The default is one word."""
    seconds: PositiveFloat = 600
    """The CPU time after which it stops searching, and answers with what it has."""

    @model_validator(mode="after")
    def _fields_are_patterns(self) -> Self:
        for name, pattern in self.fields.items():
            if not any(f"{{{name}}}" in form.text for form in self.forms):
                raise ValueError(f"no form has the field '{name}'")
            try:
                regex.compile(pattern)
            except regex.error as error:
                raise ValueError(f"'{name}' is no regular expression: {error}") from None
        return self

    def run(self, observation: Observation) -> Guess:
        if not self.forms:
            raise NotApplicable("it needs `forms`, such as [{text: 'My PIN is {pin}.'}]")
        deadline = Deadline("template_fields", self.seconds)
        target = Target.of(observation, early_layers=False)
        if not any(map(has_signal, target.gradient)):
            return NO_SIGNAL

        def answer(records: Sequence[TokenIds]) -> Guess:
            sentences = tuple(Sentence(ids=ids, text=target.model.decode(ids)) for ids in records)
            return Guess(sequences=sentences, note=_MIXED if records else "No form stands out.")

        state = start(target, self.forms, self.fields)
        state = run_passes(one_pass, state, most=_MOST_PASSES, deadline=deadline, answer=answer)
        return answer(state.records)
