"""The client's side: a mod that lets no update leave without its masks."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from fedsim.defenses.masking.fixed_point import FixedPoint, OutOfRange
from fedsim.defenses.masking.participant import Participant, Refused
from fedsim.federation.secure.messages import (
    KEY,
    MASKED,
    OUT_OF_RANGE,
    PAYLOAD,
    Stage,
    is_training,
    pack,
    public_keys,
    unpack,
)
from fedsim.ledger import Ledger
from fedsim.update import flatten
from fedsim.wire import arrays_in


@dataclass(frozen=True)
class MaskingMod:
    """Answers the four stages. The threshold is the client's own, so a server cannot lower it."""

    threshold: int
    encoding: FixedPoint
    ledger: Callable[[int], Ledger] | None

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
                answer = RecordDict(
                    {PAYLOAD: pack(participant.share(public_keys(message.content)))}
                )
            case Stage.UPLOAD:
                answer = self._upload(participant, message, train(message, context))
            case Stage.UNMASK:
                survivors = set(cast(list[int], request["survivors"]))
                shares = participant.unmask(survivors)
                # Two sums of one round over different survivors would reveal a client.
                ledger = self.ledger(participant.client) if self.ledger else None
                if ledger and not ledger.commit_to(server_round, survivors):
                    raise Refused("this round was already unmasked for other survivors")
                return Message(RecordDict({PAYLOAD: pack(shares)}), reply_to=message)
        state["participant"] = participant.model_dump_json()
        return Message(answer, reply_to=message)

    def _participant(self, stage: Stage, server_round: int, context: Context) -> Participant:
        state = context.state.config_records.get(KEY, ConfigRecord({"round": 0, "participant": ""}))
        if stage is Stage.ADVERTISE:
            context.state[KEY] = ConfigRecord({"round": server_round})
            client = int(context.node_config["partition-id"])
            return Participant(client=client, threshold=self.threshold)
        if server_round != state["round"] or not state["participant"]:
            raise Refused(f"the {stage} stage is out of order")
        return Participant.model_validate_json(cast(str, state["participant"]))

    def _upload(self, participant: Participant, request: Message, trained: Message) -> RecordDict:
        if trained.has_error():
            raise RuntimeError(trained.error.reason)
        share = cast(float, request.content.config_records[KEY]["share"])
        try:
            encoded = self.encoding.encode(flatten(arrays_in(trained)), share=share)
        except OutOfRange as error:
            return RecordDict({KEY: ConfigRecord({OUT_OF_RANGE: str(error)})})
        masked = participant.mask(encoded, unpack(request.content))
        return RecordDict({MASKED: ArrayRecord({MASKED: Array(masked)})})
