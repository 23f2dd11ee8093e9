import sys
import time

import pytest

from fedsim import Attack, Guess, RunError, Sentence, load_model
from fedsim.attacks.inversion.auto import Sequences
from fedsim.attacks.runner import attempt
from fedsim.attacks.toolkit import Deadline
from fedsim.attacks.toolkit.deadline import offer


def finding(act, observation, **options):
    class Mine(Attack):
        def run(self, observation):
            return act(observation) or Guess()

    return attempt("mine", Mine(), observation, server_round=1, target=0, **options)


def write_through_numpy(observation):
    next(iter(observation.update.values())).numpy()[0] += 1


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda seen: seen.update.clear(), "changed the model or the update"),
        (write_through_numpy, "changed the model or the update"),
        (lambda seen: sys.exit(0), r"called exit\(0\)"),
        (lambda seen: Guess(token=(1,)), "token\n.*Extra inputs"),
        (lambda seen: Guess(tokens=(10**6,)), "token id 1000000"),
        (lambda seen: Guess(sequences=[Sentence(ids=(-1,), text="")]), "token id -1"),
    ],
)
def test_faulty_attack_fails_by_name(act, message, narrow, observe, texts):
    with pytest.raises(RunError, match=f"(?s)The attack 'mine' .*{message}"):
        finding(act, observe(narrow, texts[:1]))


def test_waiting_spends_no_budget(narrow, observe, texts):
    seen = observe(narrow, texts[:1])
    assert finding(lambda seen: time.sleep(0.6), seen, cpu_seconds=0.3).status == "finished"
    deadline = Deadline("mine", 0.2)
    time.sleep(0.3)
    assert deadline.left()


def test_sequences_that_read_nothing_in_its_time_says_so(observe, texts):
    seen = observe(load_model(dropout=0.1), texts[:4])
    found = attempt("sequences", Sequences(seconds=1e-6), seen, server_round=1, target=0)
    assert (found.status, "time ran out" in found.remark) == ("out_of_time", True)


def test_limit_ends_an_attacks_own_longer_deadline_and_the_runner_sets_the_status(
    narrow, observe, texts
):
    def patient(seen):
        deadline = Deadline("mine", 600)
        while deadline.left():
            pass
        return Guess(tokens=(7,))

    found = finding(patient, observe(narrow, texts[:1]), cpu_seconds=0.5)
    assert (found.guess.tokens, found.status) == ((7,), "out_of_time")
    assert "cpu_seconds" in found.remark


def test_attack_that_must_be_stopped_keeps_the_answer_that_it_offered(narrow, observe, texts):
    def deaf(seen):
        offer(Guess(tokens=(7,)))
        while True:
            pass

    found = finding(deaf, observe(narrow, texts[:1]), cpu_seconds=0.1)
    assert (found.guess.tokens, found.status) == ((7,), "out_of_time")


def test_words_in_a_note_set_no_status(narrow, observe, texts):
    guess = Guess(note="The time ran out.")
    assert finding(lambda _: guess, observe(narrow, texts[:1])).status == "finished"
