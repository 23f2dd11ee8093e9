"""The Compose engine's own code, with a folder for each party and a grid in this process."""

import json

import pytest
from flwr.app import Context, RecordDict

from fedsim import Run, RunError
from fedsim.federation.engines.compose import containers
from fedsim.federation.engines.flower import client_app, server_app, supervision
from fedsim.federation.engines.flower.bundling import bundled, unbundled
from fedsim.federation.engines.flower.superlink import SuperLink
from fedsim.federation.engines.local_grid import LocalGrid
from fedsim.runs.server_files import ServerFiles

QUICK = ("clients.count=2", "clients.frozen=['*.h.*']", "data.max_held_out=4")
MEMBERSHIP = ("rounds=2", "attacks=[membership_tokens, membership_model]", "eavesdrop.keep=first")


class Killed(BaseException):
    """Like SIGKILL, it leaves the run marked as running."""


def files(run):
    return {path.relative_to(run.path) for path in run.path.rglob("*") if path.is_file()}


@pytest.fixture
def volumes(tmp_path, monkeypatch):
    for party in ("server", "client-0", "client-1"):
        (tmp_path / "volumes" / party).mkdir(parents=True)

    def submit(link, launcher, run_config):
        settings = {key: str(value) for key, value in run_config.items()}

        def node(message, context):
            own = Context(1, 0, context.node_config, context.state, settings)
            return unbundled(client_app.app(bundled([message])[0], own))

        server_app.app(LocalGrid(node, clients=2), Context(1, 0, {}, RecordDict(), settings))
        return lambda: False

    monkeypatch.setattr(containers, "VOLUMES", tmp_path / "volumes")
    monkeypatch.setattr(server_app, "PollingGrid", lambda grid: grid)
    monkeypatch.setattr(supervision, "_POLL_SECONDS", 0)
    monkeypatch.setattr(SuperLink, "wait", lambda *_: None)
    monkeypatch.setattr(SuperLink, "submit", submit)
    return tmp_path / "volumes"


@pytest.mark.parametrize(
    "defenses",
    [
        "[]",
        "secure_aggregation",
        "homomorphic",
        "{dp_fedavg: {noise_multiplier: 0.01, noise: seeded}}",
        "{distributed_dp: {noise_multiplier: 0.01, noise: seeded}}",
    ],
)
@pytest.mark.slow
def test_each_protocol_gives_the_local_result(defenses, volumes, run_small, outcome):
    settings = (*QUICK, f"defenses={defenses}")
    assert outcome(run_small(*settings, "engine=compose")) == outcome(run_small(*settings))
    assert list(volumes.glob("*/*")) == []


@pytest.mark.parametrize("stop", [KeyboardInterrupt, Killed])
@pytest.mark.slow
def test_membership_run_resumes_to_the_local_result(
    stop, volumes, run_small, on_narrow, outcome, tmp_path
):
    def stop_before_scoring(*_):
        raise stop

    out, settings = tmp_path / "run", (*QUICK, *MEMBERSHIP, on_narrow)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(stop):
        patch.setattr(ServerFiles, "settle", stop_before_scoring)
        run_small(*settings, "engine=compose", out=out)
    resumed, local = (
        run_small(*settings, "engine=compose", out=out, resume=True),
        run_small(*settings),
    )
    assert outcome(Run(out)) == outcome(resumed) == outcome(local)
    assert files(resumed) == files(local)


@pytest.mark.slow
def test_membership_under_central_dp_and_a_plugin_attack_give_the_local_result(
    volumes, root, run_small, on_narrow, outcome
):
    names = {"membership_tokens", "membership_update", "membership_model"}
    attacks = [*sorted(names), f"{root}/attacks/position_match.py:PositionMatch"]
    settings = (on_narrow, "clients.count=2", "data.candidates=8", f"attacks={attacks}")
    settings += ("defenses.dp_fedavg={noise_multiplier: 0.01, noise: seeded}",)
    run = run_small(*settings, "engine=compose")
    assert outcome(run) == outcome(run_small(*settings))
    assert {score.attack for score in run.scores if score.metric == "auc"} >= names
    assert "epsilon" in {score.metric for score in run.scores}


def test_server_may_write_where_the_runner_has(volumes, run_small, on_narrow, monkeypatch):
    """They are two users, and both store guesses."""
    modes, settle = [], ServerFiles.settle

    def settle_and_look(files, *arguments):
        settle(files, *arguments)
        modes.append((files.folder / "guesses").stat().st_mode & 0o777)

    monkeypatch.setattr(ServerFiles, "settle", settle_and_look)
    run_small(*QUICK, on_narrow, "attacks=membership_model", "engine=compose")
    assert modes == [0o777]


@pytest.mark.parametrize("engine", ["local", "compose"])
def test_no_held_out_record_and_no_clients_error_reaches_the_server(
    engine, volumes, run_small, tmp_path, monkeypatch
):
    (tmp_path / "loud.py").write_text(
        "from fedsim import UpdateTransform\n"
        "class Loud(UpdateTransform):\n"
        "    def transform(self, update, generator):\n"
        "        raise ValueError('my PIN is 4711')\n"
    )
    given, discard = [], ServerFiles.discard

    def look(files, number):  # the first thing that a server does
        given.extend(path.read_text() for path in files.folder.rglob("*.json"))
        discard(files, number)

    monkeypatch.setattr(ServerFiles, "discard", look)
    out, loud = tmp_path / "run", f"defenses={tmp_path}/loud.py:Loud"
    with pytest.raises(RunError, match="Client 0: ValueError: my PIN is 4711"):
        run_small(*QUICK, f"engine={engine}", loud, out=out)
    held_out = json.dumps(Run(out).private.data().held_out[0].ids, separators=(",", ":"))
    assert given
    assert not any(held_out in text for text in given)
    shared = [out / "manifest.json", *(out / "server").rglob("*.*"), *volumes.glob("server/**/*.*")]
    assert not any(b"PIN is 4711" in path.read_bytes() for path in shared)


@pytest.mark.slow
def test_instruction_tuning_with_lora_gives_the_local_result(volumes, run_small, outcome):
    settings = "clients.count=2", "data.source=instructions", "model.lora={dropout: 0.1}"
    settings += "model.dtype=bfloat16", "defenses=secure_aggregation", "data.max_held_out=4"
    assert outcome(run_small(*settings, "engine=compose")) == outcome(run_small(*settings))


@pytest.mark.slow
def test_every_kind_of_plugin_resumes_to_the_local_result(
    volumes, new_plugins, run_small, outcome, tmp_path
):
    def stop_after_round_1(run, number):
        if number == 1:
            raise KeyboardInterrupt

    out, settings = tmp_path / "run", (*new_plugins, "clients.count=2", "reference=true")
    with pytest.raises(KeyboardInterrupt):
        run_small(*settings, "engine=compose", out=out, on_round=stop_after_round_1)
    resumed = run_small(*settings, "engine=compose", out=out, resume=True)
    assert outcome(resumed) == outcome(run_small(*settings))
