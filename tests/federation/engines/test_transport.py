import asyncio

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, RecordDict

from fedsim.federation.engines.flower import long_polling
from fedsim.federation.engines.flower.bundling import bundled, unbundled
from fedsim.federation.engines.local_grid import LocalGrid
from fedsim.federation.serde import arrays_in, count_bytes, to_record

ARRAYS = {"w": np.arange(6, dtype=np.float32).reshape(2, 3), "a\nb": np.ones((), np.float32)}


def message(record):
    LocalGrid(None, clients=0)  # which gives this process the identity that a message needs
    return Message(RecordDict({"arrays": record, "config": ConfigRecord({"n": 1})}), 7, "train")


def test_bundle_is_one_array_on_the_wire_and_the_same_message_after_it():
    sent = [message(record := to_record(ARRAYS)), message(record)]
    first, second = bundled(sent)
    assert first.content["arrays"] is second.content["arrays"]
    assert (len(first.content["arrays"]), len(sent[0].content["arrays"])) == (1, 2)
    back = unbundled(first).content
    assert (list(back["arrays"].items()), back["config"]) == (list(record.items()), {"n": 1})


@pytest.mark.parametrize("data", [b"", b"[1]\n", b"[" * 10**5 + b"\n", b'[["w", 1, 2, 3, "4"]]\n'])
def test_damaged_bundle_is_refused_as_any_malformed_reply_is(data):
    record = ArrayRecord({"fedsim.bundle": Array("uint8", (1,), "fedsim.bundle", data)})
    with pytest.raises(TypeError):
        arrays_in(unbundled(message(record)))


def test_arrays_that_stay_in_the_process_read_and_count_as_sent_ones_do():
    held, sent = (message(to_record(ARRAYS, held=held)).content for held in (True, False))
    assert count_bytes(held) == sum(record.count_bytes() for record in sent.values())
    assert [a.data for a in held["arrays"].values()] == [a.data for a in sent["arrays"].values()]
    assert np.array_equal(held["arrays"]["w"].numpy(), ARRAYS["w"])


def test_repeated_pull_waits_for_the_next_push(monkeypatch):
    monkeypatch.setattr(long_polling, "_LONGEST_WAIT", 600)
    answered = []

    async def answer(scope, receive, send):
        answered.append(scope["client"][1])

    async def play():
        app = long_polling.LongPolling(answer)

        def ask(route, port):
            return app({"path": f"/v1/fleet/{route}-messages", "client": ("h", port)}, None, None)

        await ask("pull", 1)
        waiting = asyncio.create_task(ask("pull", 1))
        await asyncio.sleep(0.01)
        await ask("pull", 2)
        await ask("push", 3)
        await waiting

    asyncio.run(play())
    assert answered == [1, 2, 3, 1]
