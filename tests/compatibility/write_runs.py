"""Write small run folders of each kind into an archive. Run it at a release with a new format."""

import os
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import fedsim
from fedsim.runs.contents import write_contents

FEDERATED = {
    "rounds": 2,
    "model": {"name": "mini"},
    "data": {
        "max_records": 16,
        "max_tokens": 24,
        "candidates": 4,
        "canaries": {"repeats": [1], "each": 1},
    },
    "clients": {"count": 2, "batch_size": 2, "frozen": ["*.h.0.*", "*.wpe.*"]},
    "defenses": {"dp_sgd": {"noise_multiplier": 1e-3}},
    "attacks": ["embedding_tokens", "sequences", "membership_tokens", "membership_model"],
    "eavesdrop": {"clients": [0]},
}

DIFFUSION = {
    "variants": "dp_sgd",
    "dp_sgd": {"width": 8, "steps": 2},
    "search": {"samples": 16, "steps": 2},
}


class Parrot(fedsim.ChatModel):
    def reply(self, prompts, *, max_tokens):
        return [prompt.messages[0].content[-60:] for prompt in prompts]


def main(archive):
    tokenizer = fedsim.load_model().tokenizer
    torch.manual_seed(0)
    ends = dict.fromkeys(("bos_token_id", "eos_token_id"), tokenizer.eos_token_id)
    shape = {"n_embd": 4, "n_layer": 2, "n_head": 1, "n_positions": 32}
    GPT2LMHeadModel(GPT2Config(vocab_size=len(tokenizer), **shape, **ends)).save_pretrained("mini")
    tokenizer.save_pretrained("mini")

    lab = {"methods": ["noisy_consensus"], "epsilons": 4, "shots": 2, "test_rows": 4}
    fedsim.run(FEDERATED, out="federated")
    fedsim.run_icl(lab, model=Parrot(), out="icl")
    fedsim.run_probes({"personas": 2, "placements": "system"}, models=[Parrot()], out="probe")
    fedsim.run_diffusion(DIFFUSION, out="diffusion")
    for config in Path("federated").glob("*/config.json"):  # so that the folder can move
        config.write_text(config.read_text().replace(f"{Path.cwd()}/", ""))
    write_contents(Path("federated"))
    for report in Path().glob("*/report.html"):  # which the test writes again
        report.unlink()
    with tarfile.open(archive, "w:xz") as tar:
        for folder in ("mini", "federated", "icl", "probe", "diffusion"):
            tar.add(folder)


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    with TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main(target)
