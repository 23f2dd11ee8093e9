import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsim.defenses.masking import shamir
from fedsim.defenses.masking.fixed_point import FixedPoint, OutOfRange
from fedsim.defenses.masking.participant import Participant, Refused
from fedsim.defenses.masking.primitives import Keystream, agree, apply_mask, public_key
from fedsim.defenses.masking.unmasking import remove_masks

VECTOR = np.arange(64, dtype=np.uint32)


def after_sharing(count=5, threshold=3):
    """Return the participants, the roster and each one's inbox."""
    cohort = [Participant(client=client, threshold=threshold) for client in range(count)]
    roster = {p.client: p.advertise() for p in cohort}
    boxes = {p.client: p.share(roster) for p in cohort}
    return cohort, roster, [{s: b[c] for s, b in boxes.items() if s != c} for c in range(count)]


def test_keys_match_rfc_7748():
    alice = bytes.fromhex("77076d0a7318a57d3c16c17251b26645df4c2f87ebc0992ab177fba51db92c2a")
    assert public_key(alice).hex() == (
        "8520f0098930a754748b7ddcb43ef75a0dbf3a0d26381af4eba4a98eaa9b4e6a"
    )


def test_keystream_is_aes_256_and_does_not_restart_between_chunks():
    assert Keystream(bytes(32)).words(4).tobytes().hex() == "dc95c078a2408989ad48a21492842087"
    mask = np.zeros(200_000, np.uint32)
    apply_mask(mask, bytes(32))
    assert np.array_equal(mask, Keystream(bytes(32)).words(200_000))


def test_both_ends_agree_and_purposes_differ():
    a, b = bytes([1] * 32), bytes([2] * 32)
    assert agree(a, public_key(b), purpose="mask") == agree(b, public_key(a), purpose="mask")
    assert agree(a, public_key(b), purpose="mask") != agree(a, public_key(b), purpose="channel")


@given(st.binary(min_size=32, max_size=32), st.integers(2, 6), st.permutations(range(6)))
def test_any_threshold_of_shares_gives_the_secret_and_one_fewer_does_not(secret, threshold, order):
    shares = shamir.split(secret, holders=range(6), threshold=threshold)
    assert shamir.combine({h: shares[h] for h in order[:threshold]}) == secret
    assert shamir.combine({h: shares[h] for h in order[: threshold - 1]}) != secret


@given(st.lists(st.integers(1, 1000), min_size=2, max_size=50), st.sampled_from([-2.0, 2.0]))
def test_values_at_the_bound_never_wrap(weights, value):
    encoding, values = FixedPoint(2.0, len(weights)), np.full(3, value, np.float32)
    total = sum(encoding.encode(values, share=weight / sum(weights)) for weight in weights)
    np.testing.assert_allclose(encoding.decode(total, share=1), values, rtol=1e-6)


@pytest.mark.parametrize("value", [1.001, -1.001, np.nan, np.inf])
def test_value_past_the_bound_is_reported(value):
    with pytest.raises(OutOfRange):
        FixedPoint(1.0, 3).encode(np.array([0, value], np.float32), share=0.1)


def test_late_upload_stays_hidden_after_its_pairwise_masks_are_revealed():
    cohort, roster, inboxes = after_sharing()
    uploads = [p.mask(VECTOR, inboxes[p.client]) for p in cohort]
    revealed = {p.client: p.unmask([0, 1, 2, 3]) for p in cohort[:4]}
    total = sum(uploads[:4])
    remove_masks(total, sharers=roster, survivors=[0, 1, 2, 3], revealed=revealed)
    assert np.array_equal(total, 4 * VECTOR)

    # The server holds client 4's mask secret, and no share of the seed that still covers it.
    learned = shamir.combine({holder: shares[4] for holder, shares in revealed.items()})
    assert learned == cohort[4].mask_secret != cohort[4].own_seed
    everything = sum(uploads)
    for participant in cohort[:4]:
        apply_mask(everything, participant.own_seed, subtract=True)
    assert not (everything == 5 * VECTOR).any()


def test_client_never_answers_the_unmasking_twice():
    cohort, _, inboxes = after_sharing()
    cohort[0].mask(VECTOR, inboxes[0])
    cohort[0].unmask([0, 1, 2, 3])
    with pytest.raises(Refused, match="out of order"):
        cohort[0].unmask([0, 1, 2, 4])


@pytest.mark.parametrize("survivors", [[0, 1], [0, 1, 1, 1], [1, 2, 3], [0, 1, 9]])
def test_client_refuses_a_short_or_false_survivor_list(survivors):
    cohort, _, inboxes = after_sharing()
    cohort[0].mask(VECTOR, inboxes[0])
    with pytest.raises(Refused):
        cohort[0].unmask(survivors)


def test_client_refuses_to_mask_with_too_few_or_forged_shares():
    cohort, _, inboxes = after_sharing()
    with pytest.raises(Refused, match="threshold"):
        cohort[0].mask(VECTOR, {1: inboxes[0][1]})
    with pytest.raises(Refused, match="tampered"):  # its own box to client 2, sent back
        cohort[1].mask(VECTOR, inboxes[1] | {2: inboxes[2][1]})


def test_client_refuses_a_cohort_that_could_be_split_in_two():
    with pytest.raises(Refused, match="halves"):
        after_sharing(count=6, threshold=3)
