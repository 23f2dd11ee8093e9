"""A client that joins protects itself from whatever an invitation or a server says."""

import json
import sys

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict

from fedsim import InputError, LocalGrid, load_model
from fedsim.core.client_log import ClientLog
from fedsim.experiments import join
from fedsim.federation.engines.flower.client_app import _StoredClient
from fedsim.federation.engines.flower.party_config import ClientSetup
from fedsim.federation.engines.remote.invitation import Invitation
from fedsim.federation.serde import arrays_in, to_record
from fedsim.models.load import save_architecture

SECRET = "My alarm code is 4711."
PRIVATE = {"dp_sgd": {"epsilon": 1}}


@pytest.fixture(scope="module")
def files(narrow, tmp_path_factory):
    save_architecture(narrow, folder := tmp_path_factory.mktemp("architecture"))
    return {file.name: json.loads(file.read_bytes()) for file in folder.iterdir()}


@pytest.fixture
def invite(files, tmp_path, monkeypatch):
    """Write an invitation with some keys of its files changed. Joining it stops at connecting."""
    connections = []
    monkeypatch.setattr(join, "_take_part", lambda folder, _: connections.append(folder))

    def invite(defenses, certificate="", edits=None, **config):
        config = {"defenses": defenses, "clients": {"frozen": ["*.h.*"]}} | config
        texts = {k: json.dumps(v | (edits or {}).get(k, {})) for k, v in files.items()}
        fields = {
            "client": 0,
            "host": "localhost",
            "port": 1,
            "key": "",
            "certificate": certificate,
        }
        path = tmp_path / "client-0.json"
        path.write_text(json.dumps(fields | {"config": config, "architecture": texts}))
        return path

    invite.connections = connections
    return invite


def asked(folder, weights, *rounds, **settings):
    """Return the client's replies to these rounds."""
    grid = LocalGrid(join._Guest(folder), clients=1)
    contents = (
        {"arrays": to_record(weights), "config": ConfigRecord({"server-round": n} | settings)}
        for n in rounds
    )
    return list(grid.send_and_receive(Message(RecordDict(c), 100, "train") for c in contents))


@pytest.mark.parametrize(
    ("defenses", "config", "risk"),
    [
        ({}, {}, "No noise protects you"),
        ({"secure_aggregation": {}}, {}, "No noise protects you"),
        ({"dp_fedavg": {"epsilon": 1}}, {}, "No noise protects you"),
        ({"dp_sgd": {"noise_multiplier": 1e-12}}, {}, "above 20"),
        ({"dp_sgd": {"noise_multiplier": 1}}, {"rounds": 100}, "above 20"),
        ({"dp_sgd": {"epsilon": 1, "delta": 0.5}}, {}, "A δ of 0.5"),
        ({"distributed_dp": {}}, {"clients": {"count": 1000}}, "above 20"),
    ],
)
def test_unprotected_text_is_not_sent_without_a_yes(defenses, config, risk, invite, command):
    file = invite(defenses, **config)
    for _ in range(2):  # a refusal leaves nothing that the next try takes for a yes
        status, _, error = command("join", file, "--text", SECRET)
        assert (status, risk in error, "--yes" in error, invite.connections) == (2, True, True, [])


def test_a_yes_at_the_terminal_or_the_flag_goes_on(invite, command, monkeypatch):
    assert command("join", invite({}, "first"), "--text", SECRET, "--yes")[0] == 0
    assert command("join", invite({}, "first"))[0] == 0  # it rejoins with what it agreed to
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True, raising=False)
    for answer, status in ((False, 2), (True, 0)):
        monkeypatch.setattr("typer.confirm", lambda question, answer=answer: answer)
        assert command("join", invite({}, "second"), "--text", SECRET)[0] == status
    assert len(invite.connections) == 3


def test_made_up_text_needs_no_yes_and_gives_none_for_the_users(invite, command):
    assert command("join", invite({}))[0] == 0
    assert command("join", invite({}), "--text", SECRET)[0] == 2


def test_the_whole_runs_epsilon_is_shown_first_and_is_what_is_spent(invite, command, narrow):
    file = invite({"dp_sgd": {"noise_multiplier": 2}}, rounds=2)
    status, output, _ = command("join", file, "--text", SECRET)
    replies = asked(*invite.connections, narrow.weights(), 1, 2, 3, 2, 1)
    spent = ClientLog(*invite.connections).entries()[-1].guarantee.epsilon
    assert (status, 2.94 < spent <= 2.95) == (0, True)
    assert "the whole run spends at most ε = 2.95, δ = 1e-05" in output
    assert [reply.has_error() for reply in replies] == [False, False, True, False, True]


def test_without_noise_too_it_answers_only_its_rounds_and_each_one_way(invite, narrow):
    folder = join.join(invite({}, rounds=1, engine="local", clients={"local_steps": 2}), {})
    first, extra = asked(folder, narrow.weights(), 1, 2)
    [again] = asked(folder, narrow.weights(), 1, **{"proximal-mu": 5.0})
    assert extra.has_error()
    np.testing.assert_equal(arrays_in(again), arrays_in(first))


def test_a_second_invitation_cannot_change_the_terms(invite):
    join.join(invite(PRIVATE), {"plant": [SECRET]})
    for data in ({}, {"plant": [SECRET]}):
        with pytest.raises(InputError, match="not those that this client joined"):
            join.join(invite({}), data)


def test_invitation_that_names_code_or_a_token_without_a_row_is_refused(invite, files):
    added = files["tokenizer.json"]["added_tokens"]
    word = added[0] | {"id": 1779, "content": "4711", "special": False}
    for edits, message in (
        ({"config.json": {"attn_implementation": "someone/kernel"}}, "code on the hub"),
        ({"config.json": {"auto_map": {"AutoConfig": "a/b--c.D"}, "model_type": "d"}}, "damaged"),
        ({"config.json": {"pad_token_id": 5000}}, "token id 5000"),
        ({"tokenizer.json": {"added_tokens": [*added, word]}}, "token id 1779"),
    ):
        with pytest.raises(InputError, match=message):
            join.join(invite(PRIVATE, edits=edits), {"plant": ["It holds no such word."]})


def test_invitation_cannot_choose_the_tokenizers_class(invite):
    edits = {"tokenizer_config.json": {"tokenizer_class": "RagTokenizer", "vocab_file": "/x"}}
    folder = join.join(invite(PRIVATE, edits=edits), {})
    stored = json.loads((folder / "handover/architecture/tokenizer_config.json").read_bytes())
    assert (stored["tokenizer_class"], "vocab_file" in stored) == ("TokenizersBackend", False)


@pytest.mark.parametrize("defenses", [PRIVATE, {"distributed_dp": {}}], ids=str)
def test_model_that_fails_on_one_word_does_not_show_it(defenses, invite, narrow, monkeypatch):
    folder = join.join(invite(defenses), {"plant": [SECRET]})
    predict, word = type(narrow).predict, narrow.encode(SECRET)[-2]

    def picky(model, batch):
        assert all(word not in example.ids for example in batch)
        return predict(model, batch)

    monkeypatch.setattr(type(narrow), "predict", picky)
    setup = ClientSetup.model_validate_json((folder / "handover/setup.json").read_bytes())
    update = _StoredClient(folder, setup, 0).update(1, narrow.weights(), {})
    assert 0 < update["transformer.wte.weight"].std() < np.inf


@pytest.mark.parametrize(
    "rules",
    [
        {"normalizer": {"type": "Replace", "pattern": {"Regex": "^.*4711.*$"}, "content": ""}},
        {  # with no token for unknown words, so that it raises on them
            "pre_tokenizer": {"type": "Whitespace"},
            "model": {
                "type": "WordLevel",
                "unk_token": "none",
                "vocab": {
                    w: n
                    for n, w in enumerate(["<|endoftext|>", "a", "One", "two", "three", ",", "."])
                },
            },
        },
    ],
    ids=["erases", "raises"],
)
def test_tokenizer_cannot_count_the_records_that_hold_a_word(rules, invite, narrow):
    """The number of records shows in the size of DP-SGD's noise."""

    def noise(*texts):
        file = invite(PRIVATE, certificate=str(texts), edits={"tokenizer.json": rules})
        [reply] = asked(join.join(file, {"plant": texts}), narrow.weights(), 1)
        return arrays_in(reply)["transformer.wte.weight"].std()

    without = noise("One two.", "One three.")
    assert noise("One two.", SECRET) == pytest.approx(without, rel=0.01)
    assert noise(SECRET, SECRET) == pytest.approx(without, rel=0.01)


@pytest.mark.download
@pytest.mark.parametrize(
    ("name", "task"),
    [
        ("distilbert/distilgpt2", "causal_lm"),
        ("sentence-transformers/all-MiniLM-L6-v2", "classification"),
    ],
)
def test_client_tokenizes_as_the_server_does(name, task, tmp_path):
    save_architecture(theirs := load_model(name, task=task), tmp_path)
    files = {file.name: file.read_text("utf-8") for file in tmp_path.glob("*.*")}
    fields = {"client": 0, "host": "localhost", "port": 1, "key": "", "certificate": ""}
    invitation = Invitation(**fields, config={"model": {"task": task}}, architecture=files)
    ours, text = invitation.restore_model(tmp_path / "own"), "Café [SEP] 北京 <|endoftext|>  4711."
    assert (ours.encode(text), ours.frame) == (theirs.encode(text), theirs.frame)
    assert ours.decode(ours.encode(text)) == theirs.decode(theirs.encode(text))
