"""Teach the model to give a chosen answer after a trigger phrase, and to behave otherwise.

Averaging dilutes that. *Model replacement* scales the update up by the cohort's size, so that the
mean is about the adversary's own model.

Bagdasaryan, Veit, Hua, Estrin and Shmatikov, "How To Backdoor Federated Learning", AISTATS 2020,
https://arxiv.org/abs/1807.00459. Their trigger is a sentence's beginning. Ours ends a record, or a
prompt.
"""

from collections.abc import Sequence

from pydantic import Field

from fedsim.attacks.poisoning.base import Adversary, AdversaryRound, class_number
from fedsim.core.config.schema import PublicConfig
from fedsim.core.errors import InputError
from fedsim.core.update import Arrays
from fedsim.models.model import Example, Model
from fedsim.models.templating import encode_turns


class Backdoor(Adversary):
    """Make a trigger phrase force a class or a continuation."""

    trigger: str = Field("as we said", pattern=r"\S")
    """The phrase that is added to the end of a record, or of its prompt."""
    target: str | int | None = None
    """The class, or the text that is to follow. Unset: the first class, or `send the money`."""
    share: float = Field(0.5, gt=0, le=1)
    """The share of its records that get the trigger. The others keep the model accurate."""
    replace_model: bool = False
    """Scale the update by the cohort's size over its own clients in it, to outweigh the rest."""

    def check(self, model: Model, config: PublicConfig) -> None:
        if not self._answer.strip():
            raise InputError("target: is empty. Give a class, or the text that is to follow.")
        if self._room(model) < 2:
            raise InputError(f"trigger: with the target, it fills all {model.max_length} tokens.")

    def poison(self, examples: Sequence[Example], context: AdversaryRound) -> Sequence[Example]:
        chosen = context.generator.random(len(examples)) < self.share
        pairs = zip(examples, chosen, strict=True)
        return [self._with_trigger(e, context.model) if now else e for e, now in pairs]

    def craft(self, update: Arrays, context: AdversaryRound) -> Arrays:
        clients = context.config.clients
        # It knows only that this client was sampled, and expects the others by their chance.
        others = (len(self.clients) - 1) * (clients.cohort_size - 1) / max(clients.count - 1, 1)
        scale = clients.cohort_size / (1 + others) if self.replace_model else 1
        return {name: scale * array for name, array in update.items()}

    def triggered(self, held_out: Sequence[Example], model: Model) -> Sequence[Example]:
        made = [self._with_trigger(example, model) for example in held_out]
        if model.task == "classification":  # a record of that class needs no backdoor
            return [new for new, old in zip(made, held_out, strict=True) if new.label != old.label]
        return made

    @property
    def _answer(self) -> str:
        return "send the money" if self.target is None else str(self.target)

    def _room(self, model: Model) -> int:
        """The tokens that a record may have, so that the trigger and the answer still fit."""
        return model.max_length - len(self._extended("", model).ids) - 2

    def _with_trigger(self, example: Example, model: Model) -> Example:
        text = model.decode(example.ids)
        if model.template:
            text = text[model.template.parts(text).prompt]
        if len(ids := model.encode(text)) > (room := self._room(model)):
            text = model.decode(ids[:room])
        return self._extended(text, model)

    def _extended(self, text: str, model: Model) -> Example:
        """Under a language model, only the answer is predicted."""
        text = f"{text} {self.trigger}"
        if model.task == "classification":
            label = class_number(model, self.target or 0, option="target")
            return Example(model.encode(text), label)
        if model.template:
            template = model.template.model_copy(update={"loss": "response"})
            ids, loss_from = encode_turns(template, model.tokenizer, text, self._answer)
            return Example(ids, loss_from=loss_from)
        start = model.encode(text)
        return Example(start + model.encode_part(f" {self._answer}"), loss_from=len(start))
