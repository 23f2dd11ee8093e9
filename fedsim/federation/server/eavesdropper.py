"""A strategy that trains exactly like the one it wraps, and reads what passes through it."""

import logging
import time
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, cast
from unittest.mock import patch

import torch
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord
from flwr.serverapp import Grid
from flwr.serverapp.strategy import Result, Strategy

from fedsim.attacks.base import Hints, Observation
from fedsim.attacks.inversion.dager.explain import excerpt_of
from fedsim.attacks.runner import AttackLike, attempt, choose_attacks
from fedsim.core.config.schema import CPU_SECONDS
from fedsim.core.errors import InputError, RunError, describe
from fedsim.core.excerpt import Excerpt
from fedsim.core.results import Finding, Target
from fedsim.core.update import Arrays, Upload
from fedsim.federation.serde import arrays_in, from_record, same_arrays
from fedsim.models.load import clone, pick_device
from fedsim.models.model import Model, RecordLike
from fedsim.models.state_dict import align

_log = logging.getLogger("fedsim")


class Eavesdropper(Strategy):
    """Wraps a Flower strategy and attacks the clients' replies, without changing any result.

    Clients return whole weights or a whole LoRA adapter, by name or as a list. Once it is built,
    nothing that goes wrong in it stops the training: it is logged, and kept among the findings.

    Attributes:
        findings: Every attempt so far, in order.
        seconds: The wall time that they took.
    """

    def __init__(
        self,
        strategy: Strategy,
        *,
        model: Model,
        attacks: Iterable[AttackLike] = ("sequences",),
        rounds: Collection[int] | None = None,
        clients: Collection[int] | None = None,
        hints: Hints | None = None,
        candidates: Sequence[RecordLike] = (),
        on_finding: Callable[[Finding], None] | None = None,
        cpu_seconds: float = CPU_SECONDS,
        device: str = "cpu",
    ) -> None:
        """
        Args:
            strategy: The strategy that does the training.
            model: The pretrained model, with the clients' LoRA settings if they have any. It is
                copied, and those of its weights that the strategy sends are replaced.
            attacks: Names, `{"name": ..., option: ...}` mappings or `Attack` objects.
            rounds: The rounds to attack, from 1. None means all.
            clients: The clients to attack. None means all.
            hints: Training settings that the server knows.
            candidates: Texts, or (prompt, response) pairs, for membership attacks to test.
            on_finding: Called as soon as each attack ends.
            cpu_seconds: The CPU time for each thread after which one attempt is stopped.
            device: Where the attacks run that can follow it: `auto`, `cpu`, `cuda` or `cuda:N`.
        """
        if not hasattr(strategy, "configure_train"):
            raise InputError(
                "Eavesdropper: wraps the strategies of flwr.serverapp.strategy. In an older app, "
                "give a round's two lists of arrays to fedsim.attack_update, as before and after."
            )
        self.strategy = strategy
        self.findings: list[Finding] = []
        self.seconds = 0.0
        self._model = clone(model)
        self._model.network.float().eval()
        self._attacks = choose_attacks(attacks)
        self._rounds, self._clients = rounds, clients
        self._hints, self._candidates = hints or Hints(), self._model.examples(candidates)
        self._memo: dict[Hashable, Any] = {}
        self._on_finding = on_finding
        self._round, self._cpu_seconds = 0, cpu_seconds
        self._device = pick_device(device)
        self._sent: dict[int, ArrayRecord] = {}  # by node
        self._memo_of: Arrays | None = None
        self._weights: Arrays | None = None  # set in the rounds to attack
        self._tapped = False
        # Bound now, since `start` puts this object's two methods in their place.
        self._configure, self._aggregate = strategy.configure_train, strategy.aggregate_train

    def start(self, *args: Any, **kwargs: Any) -> Result:
        """Run the wrapped strategy's own loop, which may not be Flower's, and listen to it."""
        with patch.multiple(
            self.strategy,
            configure_train=self.configure_train,
            aggregate_train=self.aggregate_train,
        ):
            return self.strategy.start(*args, **kwargs)

    def configure_train(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        chosen = self._rounds is None or server_round in self._rounds
        self._round, self._tapped, self._memo = server_round, False, {}
        self._weights, self._sent = None, {}
        if chosen:  # first, since a strategy may ask the clients while it configures
            with self._contained("sum", self._attacks):
                self._weights = align(from_record(arrays), self._model)
        messages = list(self._configure(server_round, arrays, config, grid))
        with self._contained("sum"):
            self._sent = {
                message.metadata.dst_node_id: record
                for message in (messages if chosen else ())
                for record in list(message.content.array_records.values())[:1]
                if not same_arrays(record, arrays)
            }
        return messages

    def weights_sent(self, nodes: Iterable[int]) -> Arrays:
        """Return the weights that an upload's nodes trained from, in a round that is attacked.

        A strategy may edit them. If a sum's nodes got different ones, the global weights go first.
        """
        assert self._weights is not None
        edited = [self._sent.get(node) for node in nodes]
        if not edited or any(record is None for record in edited):
            return self._weights
        return self._weights | align(from_record(cast(ArrayRecord, edited[0])), self._model)

    def aggregate_train(
        self, server_round: int, replies: Iterable[Message]
    ) -> tuple[ArrayRecord | None, MetricRecord | None]:
        return self._aggregate(server_round, list(map(self._listen, replies)))

    def _listen(self, reply: Message) -> Message:
        """Attack a reply of whole weights, before the strategy can empty it."""
        node = reply.metadata.src_node_id
        if self.wants(node) and not self._tapped and reply.has_content():
            with self._contained(node, self._attacks):
                trained, sent = align(arrays_in(reply), self._model), self.weights_sent([node])
                update = {name: trained[name] - sent[name] for name in sent if name in trained}
                if not update:
                    raise InputError("the reply holds none of the weights that were sent")
                self._attack(Upload(node, (node,), update), sent)
        return reply

    def overhear(self, upload: Upload, weights: Arrays | None = None) -> list[Finding]:
        """Attack an upload of the current round, and return the new findings.

        Whoever changes the replies, as secure aggregation does, calls this with what really
        arrived. The round's replies are then left alone. `weights` are those that it was trained
        from, if its contributors are not node ids.
        """
        self._tapped, before = True, len(self.findings)
        if self.wants(upload.target):
            with self._contained(upload.target, self._attacks):
                self._attack(upload, weights or self.weights_sent(upload.contributors))
        return self.findings[before:]

    @property
    def from_strategy(self) -> dict[str, Any]:
        """What the strategy wants its attacks to know, as plain JSON values."""
        return dict(getattr(self.strategy, "for_attacks", {}))

    def wants(self, target: Target) -> bool:
        """Whether an upload of the current round would be attacked."""
        chosen = self._clients is None or target in (*self._clients, "sum")
        return chosen and self._weights is not None

    def _attack(self, upload: Upload, weights: Arrays) -> None:
        if not self._attacks:
            return
        start = time.perf_counter()
        observation = self._observation(upload, weights)
        for name, attack in self._attacks.items():
            with self._contained(upload.target, [name]):
                finding = attempt(
                    name,
                    attack,
                    observation,
                    server_round=self._round,
                    target=upload.target,
                    masked=upload.masked,
                    cpu_seconds=self._cpu_seconds,
                    device=self._device,
                )
                self._add(finding)
        self.seconds += time.perf_counter() - start

    def _observation(self, upload: Upload, weights: Arrays) -> Observation:
        self._model.set_weights(weights)
        if weights is not self._memo_of:
            self._memo, self._memo_of = {}, weights
        return Observation(
            self._model,
            {name: torch.tensor(array) for name, array in upload.update.items()},
            upload.contributors,
            self._hints,
            self._candidates,
            self._memo,
            self.from_strategy,
        )

    def _add(self, finding: Finding) -> None:
        self.findings.append(finding)
        if self._on_finding:
            with self._contained(finding.target):
                self._on_finding(finding)

    @contextmanager
    def _contained(self, target: Target, attacks: Iterable[str] = ()) -> Iterator[None]:
        """Log any error, and give each attack that it prevents a finding: silence looks safe."""
        try:
            yield
        except (Exception, SystemExit) as error:
            why = str(error) if isinstance(error, InputError | RunError) else describe(error)
            why = why.rstrip(".")
            _log.error("fedsim's eavesdropper, round %d: %s. Training goes on.", self._round, why)
            _log.debug("Its traceback:", exc_info=error)
            place: dict[str, Any] = {"round": self._round, "target": target, "skipped": why}
            contributors = () if target == "sum" else (target,)
            for name in attacks:
                self._add(Finding(attack=name, contributors=contributors, **place))

    def configure_evaluate(
        self, server_round: int, arrays: ArrayRecord, config: ConfigRecord, grid: Grid
    ) -> Iterable[Message]:
        return self.strategy.configure_evaluate(server_round, arrays, config, grid)

    def aggregate_evaluate(
        self, server_round: int, replies: Iterable[Message]
    ) -> MetricRecord | None:
        return self.strategy.aggregate_evaluate(server_round, replies)

    def summary(self) -> None:
        self.strategy.summary()


class StrictEavesdropper(Eavesdropper):
    """For fedsim's own runs, whose purpose is the attack, so that its failure ends them."""

    def excerpt(self, upload: Upload, weights: Arrays, findings: Iterable[Finding]) -> Excerpt:
        """Return what can be drawn of an upload, around the most sentences found in it."""
        start = time.perf_counter()
        found = max(((f.guess and f.guess.sequences) or () for f in findings), key=len)
        excerpt = excerpt_of(self._observation(upload, weights), upload.target, found)
        self.seconds += time.perf_counter() - start
        return excerpt

    @contextmanager
    def _contained(self, target: Target, attacks: Iterable[str] = ()) -> Iterator[None]:
        yield
