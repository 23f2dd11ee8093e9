"""Choosing the attacks on a recorded training, and sharing one budget of time among them.

They read the run folder, as `fedsim attack` does, so they get only what the server had.
"""

import logging
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial

from fedsim.attacks.base import ModelAttack
from fedsim.attacks.runner import attempt, attempt_on_model, choose_attacks
from fedsim.attacks.toolkit.deadline import answering_on_interrupt, interrupted, stopping_when
from fedsim.core.config.schema import Choice
from fedsim.core.errors import RunError
from fedsim.core.results import Finding
from fedsim.experiments.assess.convert import Converted
from fedsim.experiments.published_model import as_published
from fedsim.experiments.replay import final_model, initial_model, observations
from fedsim.models.load import pick_device
from fedsim.models.training.evaluate import Outcomes
from fedsim.runs.folder import Run

_log = logging.getLogger("fedsim")
_LEAST_SHARE = 120  # seconds. With less, a search would read little of any update
_TO_ANSWER = 60  # seconds that the runner keeps back from a limit
_FOR_MEMBERSHIP = 300  # seconds that an attempt has, whatever is left


@dataclass
class Attacker:
    """Runs the attacks, cheapest first, until `end` on the monotonic clock."""

    run: Run
    converted: Converted
    end: float
    on_step: Callable[[str], None]
    findings: list[Finding] = field(default_factory=list)

    def attack(self) -> None:
        """Attack, measure the model, and store the guesses."""
        server, config = self.run.server, self.run.server.config()
        kept = [(n, client) for n, clients in self.converted.kept.items() for client in clients]
        tokens = ["embedding_tokens"]
        if config.model.task == "causal_lm":
            tokens.append("last_layer_tokens")
        self._on_updates(tokens, kept)
        self._on_updates(["membership_tokens", "membership_update"], self.converted.records.tested)
        if self.converted.measurable and self.converted.records.unseen:
            self._on_last_model(config.rounds)
        self._on_updates(["sequences"], kept)
        for number in range(1, config.rounds + 1):
            own = [finding for finding in self.findings if finding.round == number]
            server.write_findings(number, [f for f in own if not f.on_model])
            server.write_findings(number, [f for f in own if f.on_model], "model")
        names = dict.fromkeys(finding.attack for finding in self.findings)
        config = config.model_copy(update={"attacks": tuple(Choice(name=name) for name in names)})
        server.write_settings(config, server.claims(), server.protections())

    def _on_updates(self, names: list[str], updates: Collection[tuple[int, int]]) -> None:
        if not updates:
            return
        attacks, waiting = choose_attacks(names), len(updates)
        for number, upload, seen in observations(self.run, sorted({n for n, _ in updates})):
            if (number, upload.target) not in updates:
                continue
            for name, attack in attacks.items():
                self.on_step(f"{name} on round {number}, client {upload.target}")
                act = partial(
                    attempt, name, attack, seen, server_round=number, target=upload.target
                )
                place = Finding(
                    round=number, attack=name, target=upload.target, contributors=seen.contributors
                )
                self._try(act, place, waiting=waiting, always=attack.tests_membership)
            waiting -= 1

    def _on_last_model(self, last: int) -> None:
        self.on_step("Measuring the first and the last model")
        initial, final = initial_model(self.run), final_model(self.run)
        records = self.converted.records
        classifies = final.task == "classification"
        if usable := [e for e in records.unseen if not classifies or e.label is not None]:
            for number, model in ((0, initial), (last, final)):
                outcomes = Outcomes(model, usable)
                self.run.private.write_utility(number, outcomes.utility() | outcomes.of_classes())
        if records.tested and records.against_unseen:
            ((name, attack),) = choose_attacks(["membership_model"]).items()
            assert isinstance(attack, ModelAttack)
            act = partial(
                attempt_on_model, name, attack, as_published(self.run, final, initial, last, {})
            )
            place = Finding(round=last, attack=name, target="sum", contributors=(), on_model=True)
            self._try(act, place, waiting=1, always=True)

    def _try(
        self, act: Callable[..., Finding], place: Finding, *, waiting: int, always: bool
    ) -> None:
        """Give an attempt its share of the time that is left. Its failure ends nothing else."""
        left = self.end - time.monotonic()
        share = max(left / waiting, min(left, _LEAST_SHARE))
        limit = min(left, share + _TO_ANSWER)
        if always:
            share = limit = max(left, _FOR_MEMBERSHIP)
        finding = place.model_copy(update={"stopped": True, "skipped": "--seconds had run out"})
        if share > 0:
            until = time.monotonic() + share
            try:
                with answering_on_interrupt():
                    with stopping_when(lambda: time.monotonic() > until):
                        finding = act(cpu_seconds=limit, device=pick_device("auto"))
                    if interrupted():  # by the user, who wants the report
                        self.end = 0
            except RunError as error:
                _log.debug("Its traceback:", exc_info=error)
                finding = place.model_copy(update={"skipped": str(error).rstrip(".")})
        self.findings.append(finding)
