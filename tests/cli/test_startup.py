import subprocess
import sys

import pytest

# One process serves all, since a module that any command had loaded would stay.
PROGRAM = """
import sys
from contextlib import redirect_stderr, suppress
from fedsim.cli import main
for arguments in sys.argv[1:]:
    sys.argv = ["fedsim", *arguments.split()]
    with suppress(SystemExit), redirect_stderr(sys.stdout):
        main()
    print("Loaded:", sorted({"torch", "flwr", "scipy"} & sys.modules.keys()), end="\\f")
"""
SAID = {
    "--help": "Start here",
    "list": "membership_lira",
    "run configs/leak.yaml --set clients.batchsize=4": "Did you mean 'batch_size'?",
    "run configs/leak.yaml --set defenses.dp_sgd.epsilom=4": "Did you mean 'epsilon'?",
    "run configs/leak.yaml --set attacks=sequence": "Did you mean 'sequences'?",
    "sweep configs/sweeps/noise.yaml --set round=4": "Did you mean 'rounds'?",
    "audit configs/dp_sgd.yaml --set strategy.eta=4": "strategy.eta: unknown key",
}


@pytest.fixture(scope="module")
def outputs(root):
    command = [sys.executable, "-c", PROGRAM, *SAID]
    done = subprocess.run(command, cwd=root, capture_output=True, encoding="utf-8", check=True)
    return dict(zip(SAID, done.stdout.split("\f")[:-1], strict=True))


@pytest.mark.parametrize("arguments", SAID)
def test_listing_and_typos_need_no_heavy_import(arguments, outputs):
    assert SAID[arguments] in outputs[arguments]
    assert outputs[arguments].endswith("Loaded: []")
