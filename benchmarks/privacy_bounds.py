"""DP-FTRL's accounting and the one-run bound beside jax-privacy's, and that bound's false alarms.

Usage: python benchmarks/privacy_bounds.py PYTHON, which has jax-privacy and dp-accounting.
"""

import json
import subprocess
import sys

import numpy as np

from fedsim import load_config
from fedsim.core.gaussian import gaussian_epsilon
from fedsim.evaluation.scoring.one_run import (
    epsilon_from_guesses,
    gaussian_epsilon_from_guesses,
    one_run_epsilon,
)
from fedsim.evaluation.scoring.roc import Roc
from fedsim.federation.aggregation.dp_ftrl import DpFtrl

THEIRS = """
import json, sys, dp_accounting, jax
from jax_privacy import auditing
from jax_privacy.matrix_factorization import buffered_toeplitz as blt, toeplitz
jax.config.update("jax_enable_x64", True)

def ftrl(decays, scales, rounds, apart, noise):
    column = blt.BufferedToeplitz.build(decays, scales).toeplitz_coefs(rounds)
    sensitivity = float(toeplitz.minsep_sensitivity_squared(column, apart)) ** 0.5
    event = dp_accounting.GaussianDpEvent(noise / sensitivity)
    return sensitivity, dp_accounting.pld.PLDAccountant().compose(event).get_epsilon(1e-5)

def one_run(candidates, guesses, right, delta, error):
    return auditing._epsilon_one_run(0, candidates, guesses, right, error, delta)

def gaussian(candidates, guesses, right, delta, error):
    return auditing._epsilon_one_run_fdp(0, candidates, guesses, right, error, delta)

print(json.dumps([globals()[sys.argv[1]](*case) for case in json.loads(sys.argv[2])]))
"""
RUNS = 1000


def theirs(function: str, cases: list) -> list:
    return json.loads(
        subprocess.check_output([sys.argv[1], "-c", THEIRS, function, json.dumps(cases)])
    )


def ftrl() -> None:
    cases, ours = [], []
    for rounds, apart, noise in ((10, 1, 5), (60, 20, 2), (500, 100, 4), (2000, 342, 7)):
        clients = {"count": 10 * apart, "fraction": 1 / apart}
        config = load_config({"rounds": rounds, "clients": clients})
        matrix = (defense := DpFtrl(noise_multiplier=noise)).matrix(config)
        cases.append((matrix.decays, matrix.scales, rounds, apart, noise))
        ours.append((matrix.sensitivity(rounds, apart), defense.spent(config, rounds).epsilon))
    for case, one, other in zip(cases, ours, theirs("ftrl", cases), strict=True):
        print(f"Rounds, separation, noise {case[2:]}: sensitivity and ε {one}, beside {other}")


def one_run() -> None:
    counts = (100, 100, 75), (600, 200, 200), (1000, 100, 95), (10_000, 1500, 1429)
    cases = [(*count, delta, 0.05) for count in counts for delta in (1e-7, 1e-5, 1e-3)]
    for name, ours in {
        "one_run": epsilon_from_guesses,
        "gaussian": gaussian_epsilon_from_guesses,
    }.items():
        pairs = zip(cases, theirs(name, cases), strict=True)
        gap = max(abs(ours(*case) - other) for case, other in pairs)
        print(f"{name}: at most {gap:.1g} from theirs, in {len(cases)} cases")


def false_alarms() -> None:
    """The best attack on mechanisms whose ε is known and tight, with 300 members."""
    generator, member = np.random.default_rng(0), np.repeat([[1], [0]], 300, axis=1)
    for epsilon in (0.1, 1, 3):
        mechanisms = {
            "Laplace": lambda e: generator.laplace(member, 1 / e),
            "randomized response": lambda e: (
                (member ^ (generator.random(member.shape) < 1 / (1 + np.exp(e))))
                + generator.random(member.shape) / 2  # so that there are no ties
            ),
        }
        for name, scores in mechanisms.items():
            bounds = np.array(
                [one_run_epsilon(Roc.of(*scores(epsilon)), delta=0) for _ in range(RUNS)]
            )
            print(
                f"{name} at ε = {epsilon}: median bound {np.median(bounds):.2f}, and above ε in "
                f"{np.mean(bounds > epsilon):.1%} of {RUNS} runs"
            )


def gaussian_false_alarms() -> None:
    generator, member = np.random.default_rng(0), np.repeat([[1], [0]], 300, axis=1)
    for shift in (0.1, 0.5, 2):
        curves = (Roc.of(*generator.normal(shift * member)) for _ in range(RUNS))
        bounds = [
            one_run_epsilon(c, delta=1e-5, test=gaussian_epsilon_from_guesses) for c in curves
        ]
        epsilon = gaussian_epsilon(shift, 1e-5)
        print(
            f"Gaussian at ε = {epsilon:.2f}: median Gaussian bound {np.median(bounds):.2f}, and "
            f"above ε in {np.mean(np.array(bounds) > epsilon):.1%} of {RUNS} runs"
        )


if __name__ == "__main__":
    ftrl()
    one_run()
    false_alarms()
    gaussian_false_alarms()
