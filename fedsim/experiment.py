"""One experiment, from a config to a run folder."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from fedsim.attacks.base import Hints
from fedsim.config import Config
from fedsim.config_file import load_config
from fedsim.errors import InputError
from fedsim.federation.client import Client
from fedsim.federation.client_app import make_client_app
from fedsim.federation.engines.local import run_locally
from fedsim.federation.server_app import Server
from fedsim.ledger import Truth
from fedsim.models.loading import clone, quiet, save_architecture
from fedsim.preflight import Plan, prepare
from fedsim.report.page import write_report
from fedsim.runs.folder import Run, fresh_path, require_unused
from fedsim.runs.private_files import DataSummary
from fedsim.runs.server_files import RoundLog
from fedsim.scoring.scorer import score_round
from fedsim.seeds import derive_seed
from fedsim.strategies.eavesdropper import Eavesdropper
from fedsim.training.utility import measure_utility
from fedsim.update import Arrays, Upload, fingerprint


def run(
    config: Config | Mapping[str, Any] | str | os.PathLike[str],
    *,
    overrides: Iterable[str] = (),
    out: str | os.PathLike[str] | None = None,
    on_round: Callable[[Run, int], None] | None = None,
) -> Run:
    """Train, attack, score and report.

    Args:
        config: A YAML file, a mapping with the same keys, or a `Config`.
        overrides: Settings such as `clients.lr=0.01`.
        out: A new or empty folder. The default is a new one under `runs/`.
        on_round: Called with the run and each round once it is scored, starting with 0.

    Raises:
        InputError: Before anything is trained or written.
        RunError: If the run cannot finish. Its folder keeps the rounds that did.
    """
    name = Path(config).stem if isinstance(config, str | os.PathLike) else "run"
    if isinstance(config, Config):
        config = config.model_dump(exclude_unset=True)
    settings = load_config(config, overrides)
    if out is not None:
        require_unused(Path(out))
    try:
        plan = prepare(settings)
    except InputError as error:
        if isinstance(config, Mapping):
            raise
        raise error.within(config) from error.__cause__

    folder = _start(plan, fresh_path(name) if out is None else Path(out))
    try:
        weights = _federate(plan, folder, on_round)
        plan.model.set_weights(weights)
        with quiet():
            plan.model.save(folder.path / "model")
    except BaseException as error:
        folder.finish(error=str(error) or type(error).__name__)
        write_report([folder], folder.report)
        raise
    folder.finish(model_sha256=fingerprint(weights))
    write_report([folder], folder.report)
    return folder


def _start(plan: Plan, path: Path) -> Run:
    dataset, model = plan.dataset, plan.model
    folder = Run.create(path, data_sha256=dataset.sha256, model_sha256=fingerprint(model.weights()))
    folder.server.write_settings(plan.config.public(), plan.defenses.claims)
    save_architecture(model, folder.server.architecture)
    labels = Counter(example.label for example in dataset.held_out)
    summary = DataSummary(
        records=tuple(len(shard.examples) for shard in dataset.shards),
        too_short=dataset.too_short,
        cut=dataset.cut,
        held_out=tuple(Truth(ids=e.ids, text=model.decode(e.ids)) for e in dataset.held_out),
        majority=None if None in labels else max(labels.values()) / labels.total(),
    )
    folder.private.write(plan.config, summary)
    return folder


def _federate(plan: Plan, folder: Run, on_round: Callable[[Run, int], None] | None) -> Arrays:
    """Connect the two apps to the run folder, run them, and return the final weights."""
    public, protocol = plan.config.public(), plan.defenses.protocol
    # Clients and the evaluation take turns, and each starts by setting the weights.
    scratch = clone(plan.model, device=plan.device)

    def open_client(number: int) -> Client:
        seed = derive_seed(plan.config.seed, "client", number)
        shard, ledger = plan.dataset.shards[number], folder.private.ledger(number)
        return Client(public, plan.defenses, scratch, shard, seed, ledger)

    def evaluate(weights: Arrays) -> dict[str, float]:
        scratch.set_weights(weights)
        return measure_utility(scratch, plan.dataset.held_out)

    def finish_round(log: RoundLog) -> None:
        folder.server.add_round(log)
        folder.add_scores(score_round(folder, log))
        if on_round:
            on_round(folder, log.round)

    server = Server(
        config=public,
        seed=plan.server_seed,
        weights=plan.model.weights(),
        layout=plan.layout,
        strategy=_eavesdropper(plan, folder),
        protocol=protocol,
        evaluate=evaluate,
        on_round=finish_round,
    )
    client_app = make_client_app(open_client, [protocol.client_mod(public)] if protocol else [])
    run_locally(server.app(), client_app, clients=public.clients.count)
    return server.weights


def _eavesdropper(plan: Plan, folder: Run) -> Eavesdropper:
    public = plan.config.public()
    choice = public.eavesdrop

    def keep(server_round: int, weights: Arrays, upload: Upload) -> None:
        first = folder.server.kept_rounds() in ([], [server_round])
        if choice.keep == "all" or (choice.keep == "first" and first):
            folder.server.keep(server_round, weights, upload)

    return Eavesdropper(
        plan.strategy,
        model=plan.model,
        attacks=public.attacks,
        rounds=choice.rounds,
        clients=choice.clients,
        hints=Hints.from_config(public),
        on_upload=keep,
        on_finding=folder.server.add_finding,
    )
