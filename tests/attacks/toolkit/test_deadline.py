import json
import signal

import pytest
from safetensors.torch import save_file

from fedsim.attacks.toolkit.deadline import Deadline

ATTACK = """
import signal
from fedsim import Attack, Guess
from fedsim.attacks.toolkit import Deadline

class Patient(Attack):
    presses: int = 1
    timed: bool = True

    def run(self, observation):
        deadline = Deadline("patient", 100) if self.timed else None
        for _ in range(self.presses):
            signal.raise_signal(signal.SIGINT)
        return Guess(tokens=() if deadline.left() else (7,))
"""


@pytest.fixture
def attack(command, narrow, observe, texts, tmp_path):
    (tmp_path / "patient.py").write_text(ATTACK)
    save_file(dict(observe(narrow, texts[:1]).update), tmp_path / "update")
    name = f"--attack={tmp_path}/patient.py:Patient"
    return lambda *arguments: command("attack", name, "--json", *arguments)


def test_ctrl_c_gives_the_answer_so_far(attack, narrow_folder, tmp_path):
    handler = signal.getsignal(signal.SIGINT)
    status, output, errors = attack(f"--model={narrow_folder}", f"--update={tmp_path}/update")
    answer = json.loads(output)
    assert (status, answer["tokens"], answer["status"]) == (0, [7], "out_of_time")
    assert "best so far" in errors
    assert signal.getsignal(signal.SIGINT) is handler
    assert Deadline("next", 100).left()


@pytest.mark.parametrize("option", ["presses=2", "timed=false"])
def test_second_ctrl_c_or_one_with_no_deadline_stops_at_once(
    option, attack, narrow_folder, tmp_path
):
    files = f"--model={narrow_folder}", f"--update={tmp_path}/update"
    status, output, _ = attack(*files, f"--set=attack.{option}")
    assert (status, output) == (130, "")


def test_ctrl_c_leaves_a_runs_other_updates_alone(attack, leak_run):
    _, output, _ = attack(str(leak_run.path))
    assert [target["status"] for target in json.loads(output)["targets"]] == ["out_of_time"]
