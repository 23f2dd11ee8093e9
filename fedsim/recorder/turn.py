"""One client's training from some weights to its reply: a turn."""

from __future__ import annotations

import os
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from . import journal, weights
from .batches import Batch, Row
from .privacy import Ledger

MOST_KEPT = 16  # updates; more could not be attacked within any usual budget
_BYTES_A_TOKEN = 7


class Turn:
    """Gathers what is trained on, and writes it with the weights when it ends.

    Attributes:
        parameters: The model's tensors by name, once a gradient has shown which model it is.
        keeps: Whether there is room for the weights.
    """

    def __init__(self, client: object = 0, label: object = None) -> None:
        """`label` is whatever the message says of its round."""
        self.ledger, self.keeps = Ledger(), False
        self.parameters: dict[str, Tensor] = {}
        self._facts: dict[str, Any] = {"client": client, "label": label, "started": time.time()}
        self._key = f"{os.getpid()}-{time.monotonic_ns()}"
        self._names: dict[str, str] = {}
        self._records: list[Row] = []
        self._room, self._counts = journal.room_for_records(), Counter[str]()
        self._rates: set[float] = set()
        self._begun = False

    def begin(
        self,
        batch: Batch,
        parameters: dict[str, Tensor],
        sent: Mapping[str, Tensor],
        tokenizers: Sequence[Any],
    ) -> None:
        """Note the model, while its parameters still hold what was sent."""
        self._begun = True
        journal.write("begin", key=self._key)  # so that a turn that never ends is missed
        self.parameters, model = parameters, batch.model
        self._names = weights.name_arrays(sent, parameters)
        # One update, and the last model.
        needed = 3 * weights.size_of(sent.values())
        taken = {id(parameters[name]) for name in self._names.values()}
        frozen = {k: t for k, t in parameters.items() if id(t) not in taken}
        frozen = {k: t for k, t in frozen.items() if not k.startswith(weights.OWN)}
        weights.save_model(model, frozen, tokenizers, spare=needed)
        kept = len(list(journal.folder().glob("reply-*")))
        self.keeps = kept < MOST_KEPT and needed <= journal.room_for_arrays()
        if self.keeps:
            self._facts["sent"] = journal.save(f"sent-{weights.fingerprint(sent)}", sent)
        active = (m for name, m in model.named_modules() if m.training and "lora_" not in name)
        dropouts = (module.p for module in active if isinstance(module, torch.nn.Dropout))
        self._facts |= {
            "names": self._names,
            "own_parameters": sum(name.startswith(weights.OWN) for name in parameters),
            "target": batch.target,
            "dropout": max(dropouts, default=0.0),
            "dtype": str(model.dtype).removeprefix("torch."),
        }

    def add(self, batch: Batch) -> None:
        """Note a batch that was trained on."""
        for row in batch.rows():
            self._counts.update(("records", "in_step"))
            self._room -= _BYTES_A_TOKEN * len(row[0])
            if self._room > 0:
                self._records.append(row)

    def step(self, optimizer: Any, rows: int) -> None:
        """Note a step that is about to be taken, on so many rows."""
        settings = optimizer.param_groups[0]
        self._rates.add(float(settings.get("lr") or 0))
        size = self._counts.pop("in_step", 0)  # which is more than the rows if they are packed
        if rows:  # or it is a second optimizer on the same batch
            self._counts["steps"] += 1
            self._counts["batch_size"] = max(self._counts["batch_size"], size, rows)
        decay = max(float(group.get("weight_decay") or 0) for group in optimizer.param_groups)
        self._facts |= {"optimizer": type(optimizer).__name__, "weight_decay": decay}

    def end(
        self, sent: Mapping[str, Tensor], reply: Mapping[str, Tensor], **facts: object
    ) -> str | None:
        """Write the turn, and return the name of the reply's file if it is kept."""
        if not (self._begun or reply or facts.get("error")):
            return None
        if self.keeps and reply:
            self._facts["reply"] = journal.save(f"reply-{self._key}", reply)
        if self.ledger.charges:
            if self.ledger.rows:  # a gradient that no step took may have been applied by hand
                self.ledger.flaws.add("update_without_noise")
            noisy = {k for k, n in self._names.items() if self.ledger.covers(self.parameters[n])}
            if any(
                _differs(array, sent.get(key)) for key, array in reply.items() if key not in noisy
            ):
                self.ledger.flaws.add("update_without_noise")
        journal.write(
            "turn",
            key=self._key,
            seconds=time.time() - self._facts["started"],
            **self._facts,
            **facts,
            records=self._records,
            record_count=self._counts["records"],
            steps=self._counts["steps"],
            batch_size=self.ledger.expected_batch_size or self._counts["batch_size"],
            rates=sorted({min(self._rates), max(self._rates)}) if self._rates else [],
            privacy=self.ledger.summary(),
        )
        return self._facts.get("reply")


def _differs(returned: Tensor, sent: Tensor | None) -> bool:
    """Whether an array says anything. It may be the weights as they came, or their change."""
    if sent is None or sent.shape != returned.shape:
        return bool(returned.any())
    return bool(returned.any()) and not torch.equal(returned, sent.to(returned.dtype))
