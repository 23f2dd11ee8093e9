import numpy as np
import pytest

from fedsim import InputError, RunError
from fedsim.defenses import ckks
from fedsim.federation.aggregation.ckks.messages import BLOCKS
from fedsim.federation.aggregation.ckks.plugin import Homomorphic
from fedsim.federation.aggregation.collector import RoundAborted
from fedsim.federation.aggregation.secagg.messages import Stage


@pytest.mark.parametrize("drops", [{}, {0: Stage.ADVERTISE, 3: Stage.UPLOAD}, {2: Stage.UNMASK}])
def test_mean_is_that_of_masking_to_the_last_bit(drops, federate):
    encrypted = federate(drops, protocol=Homomorphic())
    assert np.array_equal(encrypted.round(), federate(drops).round())
    assert [upload.target for upload in encrypted.heard] == ["sum"]


def test_servers_key_cannot_decrypt_and_a_secret_one_is_refused():
    secret, public = ckks.new_keys()
    values = np.array([-(2**31) + 1, 2**31 - 1, 0], np.int32).view(np.uint32)
    blocks = ckks.encrypt(public, values)
    assert np.array_equal(ckks.decrypt(secret, blocks), values)
    with pytest.raises(ValueError, match="secret"):
        ckks.decrypt(public, blocks)
    with pytest.raises(ValueError, match="secret key"):
        ckks.EncryptedSum(secret, 3)


def test_overflow_is_refused_before_encrypting_and_after_adding(federate):
    with pytest.raises(RunError, match=r"outside ±1.*homomorphic\.max_value"):
        federate(size=1.0, protocol=Homomorphic()).round()
    secret, public = ckks.new_keys()
    total = ckks.EncryptedSum(public, 1)
    for _ in range(2):
        total.add(ckks.encrypt(public, np.array([2**31 - 1], np.uint32)))
    with pytest.raises(ValueError, match="overflowed"):
        ckks.decrypt(secret, total.blocks())


def test_key_opens_one_sum_and_a_round_has_one_set_of_survivors(federate):
    federation = federate(protocol=Homomorphic())
    federation.round()
    request = federation.sent[-1][2]
    assert BLOCKS in request.content
    (again,) = federation.grid.send_and_receive([request])
    assert "has used it" in again.error.reason
    federation.drops[0] = Stage.ADVERTISE  # so another client holds the key
    with pytest.raises(RoundAborted):
        federation.round()


def test_round_is_aborted_if_the_key_holder_leaves(federate):
    with pytest.raises(RoundAborted, match="held the key"):
        federate({0: Stage.UNMASK}, protocol=Homomorphic()).round()


def test_client_sends_nothing_in_the_clear(federate):
    federation = federate(protocol=Homomorphic())
    replies = list(federation.grid.send_and_receive(federation.orders()))
    assert [reply.has_error() and "encrypted" in reply.error.reason for reply in replies] == [
        True
    ] * 5


def test_it_trains_lora_and_refuses_a_model_that_is_too_large(run_small):
    run = run_small("defenses=homomorphic", "model.lora={rank: 2}")
    assert run.server.rounds()[1].contributors == (0, 1, 2)
    with pytest.raises(InputError, match=r"would upload 1\d\d MB"):
        run_small("model.name=tiny", "defenses.homomorphic.max_megabytes=100")
