"""The client's side: a mod that lets no update leave unencrypted."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import cast

from flwr.app import Array, ArrayRecord, ConfigRecord, Context, Message, RecordDict
from flwr.clientapp.typing import ClientAppCallable

from fedsim.core.client_log import ClientLog
from fedsim.defenses import ckks
from fedsim.defenses.secagg.client import Refused
from fedsim.defenses.secagg.fixed_point import FixedPoint, OutOfRange
from fedsim.federation.aggregation.ckks.messages import BLOCKS, pack, unpack
from fedsim.federation.aggregation.secagg.messages import (
    KEY,
    MASKED,
    OUT_OF_RANGE,
    Stage,
    is_training,
    read_weighting,
)
from fedsim.federation.aggregation.secagg.mod import accept_survivors, encoded_update

_SECRET = "homomorphic.secret"


@dataclass(frozen=True)
class EncryptingMod:
    """Encrypts, and as the round's key holder, decrypts once."""

    encoding: FixedPoint
    quorum: int
    client_log: Callable[[int], ClientLog]

    def __call__(self, message: Message, context: Context, train: ClientAppCallable) -> Message:
        if not is_training(message):
            return train(message, context)
        if KEY not in message.content:
            raise Refused("this client sends its update only encrypted")
        request, answer = message.content.config_records[KEY], RecordDict()
        client = int(context.node_config["partition-id"])
        match Stage(cast(str, request["stage"])):
            case Stage.ADVERTISE:
                secret, public = ckks.new_keys()
                context.state[_SECRET] = ConfigRecord({"round": request["round"], "key": secret})
                answer[BLOCKS] = pack([public])
            case Stage.UPLOAD:
                (public,) = unpack(message.content)
                del message.content[BLOCKS]  # the app takes the first arrays for the weights
                weighting = read_weighting(request)
                weighting.check(threshold=self.quorum, cohort=self.encoding.cohort)
                training = partial(train, message, context)
                try:
                    values = encoded_update(self.encoding, weighting, client, message, training)
                    answer[BLOCKS] = pack(ckks.encrypt(public, values))
                except OutOfRange as error:
                    answer[KEY] = ConfigRecord({OUT_OF_RANGE: str(error)})
            case Stage.UNMASK:
                accept_survivors(request, self.quorum, self.client_log(client))
                if BLOCKS in message.content:
                    answer[MASKED] = _decrypt(message, context)
            case stage:
                raise Refused(f"there is no {stage} stage")
        return Message(answer, reply_to=message)


def _decrypt(message: Message, context: Context) -> ArrayRecord:
    held = cast(ConfigRecord | None, context.state.pop(_SECRET, None))
    if held is None or held["round"] != message.content.config_records[KEY]["round"]:
        raise Refused("this client holds no key for the round, or has used it")
    total = ckks.decrypt(cast(bytes, held["key"]), unpack(message.content))
    return ArrayRecord({MASKED: Array(total)})
