"""The server's side: get a public key, add the ciphertexts, and have their total decrypted."""

from collections.abc import Iterable, Iterator

from flwr.app import Message, RecordDict

from fedsim.core.update import Upload
from fedsim.defenses.ckks import EncryptedSum
from fedsim.federation.aggregation.ckks.messages import BLOCKS, pack, unpack
from fedsim.federation.aggregation.collector import Contribution, RoundAborted
from fedsim.federation.aggregation.secagg.messages import Stage, weighting_settings
from fedsim.federation.aggregation.staged import StagedCollector


class EncryptedCollector(StagedCollector):
    """One client makes the key. All encrypt with it, and that client decrypts their sum."""

    def _play(self, train_messages: dict[int, Message]) -> Iterator[Upload | Contribution]:
        holder, public, total = self._get_key(train_messages)
        present = [client for client in train_messages if client >= holder]
        weighting, key, requests = self._weighting(present), pack([public]), {}
        for client in present:
            stage = self._content(**weighting_settings(weighting))
            requests[client] = RecordDict({**train_messages[client].content, **stage, BLOCKS: key})

        def add(client: int, reply: Message) -> None:
            self._require_in_range(client, reply, defense="homomorphic")
            total.add(unpack(reply.content))

        survivors = list(self._ask(Stage.UPLOAD, requests, add))
        # Everyone notes whose sum this is first, so that no later key holder opens another.
        notices = {client: self._content(survivors=survivors) for client in survivors}
        self._ask(Stage.UNMASK, notices, lambda client, reply: None)
        request = RecordDict({**self._content(survivors=survivors), BLOCKS: pack(total.blocks())})
        for _, integers in self._send(Stage.UNMASK, {holder: request}, self._read_integers):
            yield from self._open_sum(integers, survivors, weighting.shares)
            return
        raise RoundAborted(f"client {holder}, which held the key, did not decrypt the sum")

    def _get_key(self, clients: Iterable[int]) -> tuple[int, bytes, EncryptedSum]:
        def read(client: int, reply: Message) -> tuple[bytes, EncryptedSum]:
            (public,) = unpack(reply.content)
            return public, EncryptedSum(public, self._context.size)

        for client in sorted(clients):
            for _, (public, total) in self._send(Stage.ADVERTISE, {client: self._content()}, read):
                return client, public, total
        raise RoundAborted("no client made a key")
