"""Whether limits hold: an attack's `cpu_seconds`, and the search for cliques as samples grow."""

import time

import torch

from fedsim import attack_update, load_model
from fedsim.data.messages import generate_messages
from fedsim.labs.diffusion.cliques import find_cliques
from fedsim.models.load import clone

LIMITS, SAMPLES = (3, 10, 30), (4096, 40_960)


def attack_within_limits() -> None:
    model = load_model(dropout=0.1)
    trained = clone(model)
    batch = [model.example(record.text) for record in generate_messages(128, seed=0)]
    trained.network.train()
    losses, counts = trained.losses(batch)
    (losses.sum() / counts.sum()).backward()
    torch.optim.SGD(trained.network.parameters(), lr=0.03).step()
    for limit in LIMITS:
        found = attack_update(
            "tiny", after=trained.network.state_dict(), hints={"cpu_seconds": limit}
        )
        read = len((found.guess and found.guess.sequences) or ())
        used = found.cpu_seconds / limit
        print(f"cpu_seconds {limit}: {used:.2f} times that, {read} sentences, {found.status}")


def cliques_among_equal_images() -> None:
    seconds = []
    for count in SAMPLES:
        samples, start = 0.01 * torch.rand(count, 3, 16, 16), time.process_time()
        find_cliques(samples, distance=0.06, fewest=10)
        seconds.append(time.process_time() - start)
    print(f"Ten times the samples: {seconds[1] / seconds[0]:.1f} times {seconds[0]:.2f} s")


if __name__ == "__main__":
    torch.set_num_threads(1)
    attack_within_limits()
    cliques_among_equal_images()
