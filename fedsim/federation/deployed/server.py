"""The ServerApp. The run config's `run` names the run folder."""

from pathlib import Path

from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedsim.errors import InputError, RunError
from fedsim.federation.deployed import handover
from fedsim.files import write_text

app = ServerApp()


@app.main()
def main(grid: Grid, context: Context) -> None:
    run = Path(str(context.run_config["run"]))
    # Flower reports a failed run as if it had finished, so the outcome goes through a file.
    outcome = handover.server_handover(run) / handover.OUTCOME
    try:
        _serve(grid, run)
    except Exception as error:
        expected = isinstance(error, InputError | RunError)
        write_text(outcome, str(error) if expected else f"{type(error).__name__}: {error}")
        raise
    write_text(outcome, "")


def _serve(grid: Grid, run: Path) -> None:
    import torch

    from fedsim.federation.server_app import open_server
    from fedsim.models.loading import pick_device, restore_model
    from fedsim.models.model import Example
    from fedsim.runs.server_files import ServerFiles
    from fedsim.update import read_arrays

    folder, files = handover.server_handover(run), ServerFiles(run)
    setup = handover.ServerSetup.model_validate_json((folder / handover.SETUP).read_bytes())
    torch.set_num_threads(setup.threads)
    config, weights = files.config(), read_arrays(folder / handover.WEIGHTS)
    model = restore_model(files.architecture, task=config.model.task, weights=weights)
    model.network.to(pick_device(config.device))
    held_out = [Example(*row) for row in setup.held_out]
    open_server(run, model, seed=setup.seed, held_out=held_out).run(grid)
