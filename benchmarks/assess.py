"""`fedsim assess` as users run it: the examples, the recorder's cost, Opacus's ε, and a wrapper.

Usage: python benchmarks/assess.py DATA [examples|recorder|opacus|wrapper]...
"""

import json
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from common import rotten_tomatoes, wikitext_sentences
from opacus.accountants import PRVAccountant

import fedsim
from fedsim.experiments.assess.launch import Training, recorder_path

EXAMPLES = Path(__file__).parent.parent / "examples"
CLASSIFIER = EXAMPLES / "flower-classifier"
WRAPPER = """
import json, sys, torch, transformers

class Reviewer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = transformers.AutoModel.from_pretrained(sys.argv[1], dtype=torch.float32)
        width = self.backbone.config.hidden_size
        layers = torch.nn.Linear(width, 64), torch.nn.GELU(), torch.nn.Linear(64, 2)
        self.head = torch.nn.Sequential(*layers)

    def forward(self, batch):
        return self.head(self.backbone(**batch).last_hidden_state[:, -1])

tokenizer = transformers.AutoTokenizer.from_pretrained(sys.argv[1], padding_side="left")
tokenizer.pad_token = tokenizer.eos_token
for records in json.loads(sys.argv[2]):
    torch.manual_seed(0)
    model, (texts, labels) = Reviewer(), zip(*records)
    logits = model(tokenizer(texts, padding=True, return_tensors="pt"))
    torch.nn.functional.cross_entropy(logits, torch.tensor(labels)).backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
"""


def assess(folder: Path, *arguments: object) -> tuple[fedsim.Run, int, float]:
    """Return the run, the exit status and the wall time."""
    out, start = Path(tempfile.mkdtemp(dir=folder)), time.monotonic()
    command = [sys.executable, "-m", "fedsim", "assess", "--out", out, *map(str, arguments)]
    status = subprocess.run(command, capture_output=True).returncode
    return fedsim.Run(out), status, time.monotonic() - start


def examples(_: Path, folder: Path) -> None:
    for app in (CLASSIFIER, EXAMPLES / "flower-instruction-tuning"):
        run, status, seconds = assess(folder, app, "--require", "bounded")
        best = {
            metric: max((s.value, s.baseline) for s in run.scores if s.metric == metric)
            for metric in ("exact_match", "token_f1")
        }
        auc = max(s.value for s in run.scores if s.metric == "auc" and s.target == "sum")
        print(app.name, run.result, f"exit {status}, {seconds:.0f} s, {best}, AUC {auc:.2f}")


def recorder(_: Path, folder: Path) -> None:
    """The same command with the recorder, and with only its guard against Ray's probes."""
    weights, seconds = {}, {}
    for listening in (False, True):
        saved, recording = folder / f"{listening}.pt", folder / f"recording-{listening}"
        settings = [f"seed=1 save-to='{saved}'"]
        training = Training.of_app(CLASSIFIER, python=None, clients=2, run_config=settings)
        if not listening:
            training = Training(
                ("env", f"PYTHONPATH={unhooked(folder)}", *training.command), CLASSIFIER
            )
        start = time.monotonic()
        training.record(recording, folder / "log", disk=8e9, on_poll=lambda: None)
        seconds[listening], weights[listening] = time.monotonic() - start, torch.load(saved)
        size = sum(path.stat().st_size for path in recording.rglob("*.*"))
        print(f"recording: {listening}, {seconds[listening]:.1f} s, {size / 1e6:.0f} MB")
    same = all(torch.equal(tensor, weights[True][k]) for k, tensor in weights[False].items())
    print(f"identical weights: {same}; time ratio {seconds[True] / seconds[False]:.2f}")


def unhooked(folder: Path) -> str:
    """Return a path with the recorder's package, on which only Ray is hooked."""
    path = recorder_path(folder / "unhooked")
    (folder / "unhooked/sitecustomize.py").write_text(
        "import sys\nfrom fedsim_recorder import hooks, patching\n"
        "sys.meta_path.insert(0, patching.AfterImport(hooks.RAY))\n"
    )
    return path


def opacus(_: Path, folder: Path) -> None:
    for rounds in (1, 2):
        settings = f"noise-multiplier=1.0 num-server-rounds={rounds}"
        run, status, seconds = assess(
            folder, CLASSIFIER, "--run-config", settings, "--require", "bounded"
        )
        log = (run.private.folder / "training.log").read_text(encoding="utf-8")
        printed = max(map(float, re.findall(r"this round: ([\d.]+)", log)))
        (accountant := PRVAccountant()).history = [(1.0, 1 / 6, 6 * rounds)]
        print(
            f"{rounds} rounds: {run.result}, exit {status}, {seconds:.0f} s. The app printed "
            f"{printed}, and Opacus gives {accountant.get_epsilon(1e-5):.4f} for all steps"
        )


def wrapper(data: Path, folder: Path) -> None:
    """Three batches of 8 from each of two kinds of text, with one SGD step on each."""
    for name in ("distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"):
        sentences = wikitext_sentences(data, "report", fedsim.load_model(name))
        for kind, records in {
            "reviews": rotten_tomatoes(data, "report"),
            "wiki": sentences,
        }.items():
            batches = json.dumps([records[start : start + 8] for start in (0, 8, 16)])
            run, _, seconds = assess(folder, "--", sys.executable, "-c", WRAPPER, name, batches)
            exact = [(s.value, s.baseline) for s in run.scores if s.metric == "exact_match"]
            print(f"{name}, {kind}: exact and blind {exact}, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    for part in sys.argv[2:] or ("examples", "recorder", "opacus", "wrapper"):
        with tempfile.TemporaryDirectory() as scratch:
            globals()[part](Path(sys.argv[1]), Path(scratch))
