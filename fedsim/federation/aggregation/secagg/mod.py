"""The client's side: a mod that lets no update leave without its masks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import cast

import numpy as np
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable
from numpy.typing import NDArray

from fedsim.core.client_log import ClientLog
from fedsim.core.once import Once
from fedsim.defenses.secagg.client import Participant, Refused
from fedsim.defenses.secagg.fixed_point import OutOfRange
from fedsim.defenses.secagg.parameters import Encoding, SecAggParameters
from fedsim.defenses.secagg.weighting import Weighting, require_counting
from fedsim.federation.aggregation.secagg.messages import (
    KEY,
    MASKED,
    OUT_OF_RANGE,
    PAYLOAD,
    Stage,
    is_training,
    model_hash,
    pack,
    public_keys,
    read_weighting,
    unpack,
)
from fedsim.federation.serde import FOR_MOD, IN_PROCESS, arrays_in, sent_bytes, to_record


@dataclass(frozen=True)
class MaskingMod:
    """Plays four stages. The parameters are the client's own, so no server can weaken them.

    `model` is the hash of the weights, if they came before the stages.
    """

    parameters: SecAggParameters
    client_log: Callable[[int], ClientLog] | None
    model: str | None = None
    _hashed: Once[str] = field(default_factory=Once)

    def __call__(self, message: Message, context: Context, train: ClientAppCallable) -> Message:
        if not is_training(message):
            return train(message, context)
        if KEY not in message.content:
            raise Refused("this client sends its update only under secure aggregation")
        request = message.content.config_records[KEY]
        stage = Stage(cast(str, request["stage"]))
        server_round = cast(int, request["round"])
        participant = self._participant(stage, server_round, context)
        # Taken out for now, so that a stage which fails ends this client's round for good.
        state = context.state.config_records[KEY]
        state["participant"] = ""

        match stage:
            case Stage.ADVERTISE:
                keys = b"".join(participant.advertise())
                answer = RecordDict({PAYLOAD: pack({participant.client: keys})})
            case Stage.SHARE:
                boxes = participant.share(public_keys(message.content))
                answer = RecordDict({PAYLOAD: pack(boxes)})
            case Stage.UPLOAD:
                weighting = read_weighting(request)
                weighting.check(threshold=self.parameters.threshold, cohort=self.parameters.cohort)
                training = partial(train, message, context)
                answer = self._upload(participant, weighting, message, training)
                state["counting"] = weighting.counting
            case Stage.UNMASK:
                survivors = cast(list[int], request["survivors"])
                shares = participant.unmask(survivors)
                counting = set(survivors).intersection(cast(list[int], state["counting"]))
                require_counting(counting, threshold=self.parameters.threshold)
                client_log = self.client_log(participant.client) if self.client_log else None
                accept_survivors(request, self.parameters.quorum, client_log)
                return Message(RecordDict({PAYLOAD: pack(shares)}), reply_to=message)
        state["participant"] = participant.model_dump_json()
        return Message(answer, reply_to=message)

    def _participant(self, stage: Stage, server_round: int, context: Context) -> Participant:
        state = context.state.config_records.get(KEY, ConfigRecord({"round": 0, "participant": ""}))
        if stage is Stage.ADVERTISE:
            # A resumed server repeats its last round at most. Another's app may count anew.
            if self.client_log and server_round < cast(int, state["round"]):
                raise Refused(f"round {server_round} is over")
            context.state[KEY] = ConfigRecord({"round": server_round})
            client = int(context.node_config["partition-id"])
            return Participant(client=client, threshold=self.parameters.threshold)
        if server_round != state["round"] or not state["participant"]:
            raise Refused(f"the {stage} stage is out of order")
        return Participant.model_validate_json(cast(str, state["participant"]))

    def _upload(
        self,
        participant: Participant,
        weighting: Weighting,
        message: Message,
        train: Callable[[], Message],
    ) -> RecordDict:
        encoding, binding = self.parameters.encoding, weighting.digest
        if self.parameters.bind_to_model:
            binding += self.model or self._hashed(
                sent_bytes(message), partial(model_hash, message.content)
            )
        try:
            vector = encoded_update(encoding, weighting, participant.client, message, train)
        except OutOfRange as error:
            return RecordDict({KEY: ConfigRecord({OUT_OF_RANGE: str(error)})})
        participant.mask(vector, unpack(message.content), binding=binding)
        return RecordDict({MASKED: to_record({MASKED: vector}, held=IN_PROCESS.get())})


def encoded_update(
    encoding: Encoding,
    weighting: Weighting,
    client: int,
    message: Message,
    train: Callable[[], Message],
) -> NDArray[np.uint32]:
    """Have the app train, and return its part of the mean as integers, or raise `OutOfRange`."""
    message.content[FOR_MOD] = ConfigRecord()
    if (trained := train()).has_error():
        raise RuntimeError(trained.error.reason)
    weight = cast(float, trained.content.metric_records["metrics"]["num-examples"])
    update, share = arrays_in(trained), weighting.own_share(client, weight)
    return encoding.encode([update[name] for name in sorted(update)], weight_fraction=share)


def accept_survivors(request: ConfigRecord, quorum: int, client_log: ClientLog | None) -> None:
    """Refuse to open a sum of too few clients, or a second one: the difference would be one."""
    survivors = set(cast(list[int], request["survivors"]))
    if len(survivors) < quorum:
        raise Refused(f"{len(survivors)} clients are fewer than the threshold of {quorum}")
    if client_log and not client_log.commit_to(cast(int, request["round"]), survivors):
        raise Refused("this round was already unmasked for other survivors")
