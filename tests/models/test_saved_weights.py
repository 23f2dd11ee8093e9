"""Files as a plain peft or transformers script saves them, read with `before` and `after`."""

import json
import shutil

import numpy as np
import pytest
import torch
from flwr.app import ArrayRecord
from peft import IA3Config, LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file

from fedsim import InputError, attack_update, load_model
from fedsim.models.load import clone
from fedsim.models.state_dict import align

SECRET = "The spare key is under the piano."


@pytest.fixture(scope="module", autouse=True)
def tiny():
    """In this file `tiny` is 64 wide, which is enough for one sentence."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedsim.models.tiny._WIDTH", 64)
        yield load_model()


def adapted(model, **options):
    torch.manual_seed(0)
    options = {"r": 32, "lora_alpha": 64, "fan_in_fan_out": True} | options
    return get_peft_model(clone(model).network, LoraConfig(**options))


def step(network, model, text=SECRET, label=None):
    ids = torch.tensor([model.encode(text)])
    network(ids, labels=ids if label is None else torch.tensor([label])).loss.backward()
    torch.optim.SGD(network.parameters(), lr=0.1).step()
    network.zero_grad()


def copied(state, dtype=torch.float32):
    return {key: tensor.to(dtype, copy=True) for key, tensor in state.items()}


def read(*arguments, **options):
    return [sentence.text for sentence in attack_update(*arguments, **options).guess.sequences]


@pytest.fixture(scope="module")
def rounds(tiny, tmp_path_factory):
    """An adapter's folder and state, when fresh and after each of two steps."""
    network, folder, states = adapted(tiny), tmp_path_factory.mktemp("rounds"), []
    for number, text in enumerate([SECRET, "I owe the bank 500 dollars.", None]):
        network.save_pretrained(folder / str(number))
        states.append(copied(get_peft_model_state_dict(network)))
        if text:
            step(network, tiny, text)
    return folder, states


def as_bits(tensor):
    bits = tensor.dtype == torch.bfloat16
    return tensor.view(torch.int16).numpy().view("V2") if bits else tensor.numpy()


FORMS = {
    "flowertune": lambda state, path: save_file(state, path),
    "nvflare": lambda state, path: torch.save({f"model.{k}": t for k, t in state.items()}, path),
    "federatedscope": lambda state, path: torch.save(
        {"cur_round": 1, "model": {k.replace(".w", ".default.w"): t for k, t in state.items()}},
        path,
    ),
    "list": lambda state, path: np.savez(path, *map(as_bits, state.values())),
}


HALVES = [("nvflare", torch.float16), ("list", torch.bfloat16)]


@pytest.mark.parametrize(
    ("form", "dtype"),
    [(form, torch.float32) for form in FORMS]
    + [pytest.param(*half, marks=pytest.mark.slow) for half in HALVES],
    ids=str,
)
def test_adapter_is_read_in_every_form(form, dtype, rounds, tmp_path):
    folder, states = rounds
    before, after = tmp_path / "before.npz", tmp_path / "after.npz"  # the suffix decides nothing
    FORMS[form](copied(states[0], dtype), before)
    FORMS[form](copied(states[1], dtype), after)
    hints = {"adapter": folder / "0/adapter_config.json"} if form == "list" else {}
    assert read("tiny", before=before, after=after, hints=hints) == [SECRET]


def test_command_reads_a_later_rounds_folders(rounds, command):
    folder, _ = rounds
    arguments = "--model=tiny", "--before", folder / "1", "--after", folder / "2", "--json"
    status, output, _ = command("attack", *arguments)
    found = [(s["text"], s["verified"]) for s in json.loads(output)["sequences"]]
    assert (status, found) == (0, [("I owe the bank 500 dollars.", True)])


def test_weights_in_memory_are_read(rounds):
    folder, (first, second, _) = rounds
    assert read("tiny", before=first, after=ArrayRecord(second)) == [SECRET]
    lists = {"before": list(first.values()), "after": [t.numpy() for t in second.values()]}
    assert read("tiny", **lists, hints={"adapter": folder / "0"}) == [SECRET]


def test_checkpoints_are_read_in_shards_and_as_lists(tiny, tmp_path):
    network = clone(tiny).network
    step(network, tiny, "An earlier round moved the weights.")
    network.save_pretrained(tmp_path / "before", max_shard_size="200KB")
    first = [tensor.clone() for tensor in network.state_dict().values()]
    step(network, tiny)
    network.save_pretrained(tmp_path / "after")
    assert len(list(tmp_path.glob("before/*.safetensors"))) > 1
    assert read("tiny", before=tmp_path / "before", after=tmp_path / "after") == [SECRET]
    assert read("tiny", before=first, after=list(network.parameters())) == [SECRET]


def test_model_itself_is_the_start_of_a_checkpoint(tiny):
    step(network := clone(tiny).network, tiny)
    assert read("tiny", after=network.state_dict()) == [SECRET]


@pytest.mark.parametrize("state_of", [get_peft_model_state_dict, torch.nn.Module.state_dict])
def test_classifiers_adapter_brings_its_head(state_of):
    model = load_model(task="classification", labels=["a", "b", "c"], seed=5)
    network = adapted(model, task_type="SEQ_CLS")
    before = copied(state_of(network))
    step(network, model, label=2)
    guess = attack_update("tiny", attack="labels", before=before, after=state_of(network)).guess
    assert guess.labels == (2,)


def test_older_spellings_of_names_are_matched(tiny):
    name = tiny.sample_name
    arrays = {f"_orig_mod.module.{name}": tiny.weights([name])[name], "h.0.attn.bias": np.ones(1)}
    assert list(align(arrays, tiny)) == [name]


def test_candidates_are_ranked(rounds, texts, command, tmp_path):
    folder, _ = rounds
    rows = "\n".join(f'{n},"{text}"' for n, text in enumerate([*texts[:20], SECRET]))
    (tmp_path / "records.csv").write_text(f"id,note\n{rows}")
    arguments = "attack", "--model=tiny", "--before", folder / "0", "--after", folder / "1"
    arguments += "--candidates=records.csv", "--set", "data.text=note"
    answer = json.loads(command(*arguments, "--json")[1])
    assert answer["candidates"][np.argmax(answer["evidence"])] == SECRET
    assert SECRET in command(*arguments)[1].splitlines()[2]


class Payload:
    def __reduce__(self):
        return open, ("ran", "w")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("--before 1 --after 0", "Swap them"),
        ("--before 1 --after 1", "hold the same weights"),
        ("--before 0", "--before and --after"),
        ("--before 0 --after nowhere", "nowhere: no such file or folder"),
        ("--before 0 --after .", "holds no adapter_model"),
        ("--before 0 --after cut", "cut: not a readable safetensors"),
        ("--before 0 --after code.pt", "pickle of tensors alone"),
        ("--before bare --after bare", "does not say its lora_alpha"),
        ("--before list.npz --after list.npz", "adapter=adapter_config.json"),
        ("--before 0 --after short.npz", "the list holds 1 arrays, but the adapter has"),
        ("--before 0 --after turned.npz", "in the order of its state dict"),
        ("--before 0 --after part", "part: it lacks"),
        ("--before 0 --after 1 --set adapter=ia3", "only LoRA"),
        ("--before 0 --after 1 --set adapter=cut", "not peft's adapter_config.json"),
        ("--update bare", "Give the two adapters"),
    ],
)
def test_mistake_is_named(arguments, message, rounds, command, tmp_path):
    folder, (_, state, _) = rounds
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    save_file(state, "bare")
    save_file(dict(list(state.items())[1:]), "part")
    (tmp_path / "cut").write_bytes((tmp_path / "bare").read_bytes()[:-9])
    torch.save({"a": Payload()}, "code.pt")
    arrays = [tensor.numpy() for tensor in state.values()]
    for name, some in {"list": arrays, "short": arrays[:1], "turned": arrays[::-1]}.items():
        np.savez(name, *some)
    IA3Config().save_pretrained("ia3")
    status, _, errors = command("attack", "--model=tiny", *arguments.split())
    assert (status, message in errors, (tmp_path / "ran").exists()) == (2, True, False), errors


def test_another_base_is_warned_of(rounds, tmp_path, caplog):
    folder, _ = rounds
    settings = json.loads((folder / "0/adapter_config.json").read_text())
    (tmp_path / "other").write_text(json.dumps(settings | {"base_model_name_or_path": "org/big"}))
    read("tiny", before=folder / "0", after=folder / "1", hints={"adapter": tmp_path / "other"})
    assert "trained on org/big, not tiny" in caplog.text


def test_candidate_with_nothing_to_predict_is_refused(rounds):
    _, states = rounds
    with pytest.raises(InputError, match="too short"):
        attack_update("tiny", before=states[0], after=states[1], candidates=["a b c", ""])
