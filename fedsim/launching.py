"""Giving each party its share of a plan, and running the apps on the chosen engine."""

import shutil
from collections.abc import Callable, Iterable

import torch
from flwr.clientapp.typing import Mod
from flwr.serverapp import ServerApp

from fedsim.errors import RunError
from fedsim.federation.client import Client
from fedsim.federation.client_app import make_client_app
from fedsim.federation.deployed import handover
from fedsim.federation.engines.local import run_locally
from fedsim.federation.engines.runtime import run_on_flower
from fedsim.federation.faults import DropoutMod
from fedsim.federation.server_app import open_server
from fedsim.files import write_text
from fedsim.models.loading import clone, pick_device
from fedsim.models.model import Example
from fedsim.preflight import Plan
from fedsim.runs.folder import Run
from fedsim.update import write_arrays


def federate(plan: Plan, run: Run, catch_up: Callable[[], None]) -> None:
    """Play a run's remaining rounds. `catch_up` is called whenever one may have finished."""
    if plan.config.engine == "local":
        _in_this_process(plan, run, catch_up)
    else:
        _in_other_processes(plan, run, catch_up)


def _in_this_process(plan: Plan, run: Run, catch_up: Callable[[], None]) -> None:
    public, protocol = plan.config.public(), plan.defenses.protocol
    # Clients and the evaluation take turns, and each starts by setting the weights.
    scratch = clone(plan.model, device=pick_device(public.device))
    server = open_server(
        run.path, scratch, seed=plan.server_seed, held_out=plan.dataset.held_out, on_round=catch_up
    )
    server_app = ServerApp()
    server_app.main()(lambda grid, context: server.run(grid))

    def open_client(number: int) -> Client:
        shard, ledger = plan.dataset.shards[number], run.private.ledger(number)
        seed, weight = plan.client_seed(number), plan.client_weight(number)
        return Client(public, plan.defenses, scratch, shard, seed, ledger, weight)

    mods: list[Mod] = [DropoutMod(plan.config.faults, plan.fault_seed)]
    if protocol:
        mods.append(protocol.client_mod(public, run.private.ledger))
    run_locally(server_app, make_client_app(open_client, mods), clients=public.clients.count)


def _in_other_processes(plan: Plan, run: Run, catch_up: Callable[[], None]) -> None:
    count, server = plan.config.clients.count, handover.server_handover(run.path)
    folders = [run.private.client_folder(client) / handover.FOLDER for client in range(count)]
    outcome = server / handover.OUTCOME
    try:
        outcome.unlink(missing_ok=True)
        write_arrays(server / handover.WEIGHTS, plan.model.weights())
        write_text(server / handover.SETUP, _server_setup(plan).model_dump_json())
        for client, folder in enumerate(folders):
            write_text(folder / handover.SETUP, _client_setup(plan, client).model_dump_json())
            copy = folder / handover.ARCHITECTURE
            shutil.copytree(run.server.architecture, copy, dirs_exist_ok=True)

        ray = plan.config.engine == "ray"
        run_on_flower(run.path, folders[0].parents[1], clients=count, ray=ray, poll=catch_up)
        catch_up()
        if not outcome.exists():
            raise RunError(f"Flower stopped before the run ended. See {run.path / 'logs'}.")
        if failure := outcome.read_text(encoding="utf-8"):
            raise RunError(failure)
    finally:
        for folder in (server, *folders):
            shutil.rmtree(folder, ignore_errors=True)


def _server_setup(plan: Plan) -> handover.ServerSetup:
    held_out = _rows(plan.dataset.held_out)
    return handover.ServerSetup(
        seed=plan.server_seed, held_out=held_out, threads=torch.get_num_threads()
    )


def _client_setup(plan: Plan, client: int) -> handover.ClientSetup:
    shard = plan.dataset.shards[client]
    return handover.ClientSetup(
        config=plan.config.public(),
        examples=_rows(shard.examples),
        planted=shard.planted,
        weight=plan.client_weight(client),
        seed=plan.client_seed(client),
        protocol=plan.defenses.protocol_name,
        faults=plan.config.faults,
        fault_seed=plan.fault_seed,
        threads=torch.get_num_threads(),
    )


def _rows(examples: Iterable[Example]) -> tuple[handover.Row, ...]:
    return tuple((example.ids, example.label) for example in examples)
