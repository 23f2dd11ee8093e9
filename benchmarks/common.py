"""What the benchmarks share: public corpora, and a client step that owes nothing to fedsim's."""

import argparse
import random
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from fedsim.models.model import Example, Model

Labelled = list[tuple[str, int]]


def arguments(description: str | None, *, fixed_settings: bool = False) -> argparse.ArgumentParser:
    """Return a parser with the options that every attack benchmark takes."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", type=Path, help="holds cola/, rotten_tomatoes/ and wikitext2/")
    parser.add_argument("--batches", type=int, default=None if fixed_settings else 10)
    if not fixed_settings:
        parser.add_argument("--model", default="openai-community/gpt2")
        parser.add_argument("--lr", type=float, default=0.01)
    parser.add_argument(
        "--split",
        choices=["report", "tune"],
        default="report",
        help="develop on 'tune'; the two share no text",
    )
    return parser


def cola(data: Path, split: str) -> Labelled:
    """CoLA's in-domain development set (Warstadt, Singh and Bowman, 2019)."""
    lines = (data / "cola/in_domain_dev.tsv").read_text(encoding="utf-8").splitlines()
    rows = [line.split("\t") for line in lines]
    return _half([(row[3], int(row[1])) for row in rows], split)


def rotten_tomatoes(data: Path, split: str) -> Labelled:
    """The sentence polarity data set (Pang and Lee, 2005)."""
    records = []
    for label, suffix in enumerate(("neg", "pos")):
        text = (data / f"rotten_tomatoes/rt-polarity.{suffix}").read_text(encoding="cp1252")
        records += [(line.strip(), label) for line in text.split("\n") if line.strip()]
    return _half(records, split)


def wikitext(data: Path, split: str) -> list[str]:
    """WikiText-2's paragraphs (Merity et al., 2016): test to report, validation to tune."""
    name = {"report": "test", "tune": "valid"}[split]
    lines = (data / f"wikitext2/wiki.{name}.raw").read_text(encoding="utf-8").split("\n")
    return [line.strip() for line in lines if line.strip() and not line.startswith(" =")]


def wikitext_sentences(data: Path, split: str, model: Model) -> Labelled:
    """WikiText-2's sentences of 10 to 40 tokens, with random labels."""
    sentences = [s for text in wikitext(data, split) for s in re.split(r"(?<= [.?!]) ", text)]
    generator = random.Random(0)
    generator.shuffle(sentences)
    return [(s, generator.randrange(2)) for s in sentences if 10 <= len(model.encode(s)) <= 40]


def python_manual(split: str, model: Model) -> Labelled:
    """Sentences of 10 to 40 tokens from the language reference that comes with Python."""
    paragraphs = (p for topic in topics.values() for p in topic.split("\n\n") if ">>>" not in p)
    texts = (s for p in paragraphs for s in re.split(r"(?<=[.?!]) ", " ".join(p.split())))
    whole = sorted({s for s in texts if s[0].isupper() and s.endswith(".")})
    return _half([(s, 0) for s in whole if 10 <= len(model.encode(s)) <= 40], split)


def shakespeare(data: Path, split: str) -> list[str]:
    """Tiny Shakespeare, compiled by Andrej Karpathy, in passages of 20 speeches."""
    speeches = (data / "shakespeare/input.txt").read_text(encoding="utf-8").split("\n\n")
    passages = ["\n\n".join(speeches[n : n + 20]) for n in range(0, len(speeches), 20)]
    return [text for text, _ in _half([(text, 0) for text in passages], split)]


def batches(records: Labelled, model: Model, *, size: int, count: int) -> Iterator[list[Example]]:
    """Yield batches that share no record."""
    if len(records) < size * count:
        raise SystemExit(f"The corpus has only {len(records) // size} batches of {size}.")
    for start in range(0, size * count, size):
        yield [Example(model.encode(text), label) for text, label in records[start : start + size]]


def client_step(
    model: Model,
    *minibatches: list[Example],
    lr: float,
    optimizer: type[torch.optim.Optimizer] = torch.optim.SGD,
) -> tuple[dict[str, Tensor], float]:
    """Take a step on each minibatch with Hugging Face's own loss, then put the weights back.

    Returns:
        The float32 difference of the weights, and the CPU seconds of the forward passes, the
        backward passes and the optimizer's steps.
    """
    trainable = model.trainable()
    before = {name: weight.detach().clone() for name, weight in trainable.items()}
    seconds = train(model, minibatches, optimizer(trainable.values(), lr=lr))
    update = {name: model.parameter(name) - weight for name, weight in before.items()}
    model.network.load_state_dict(before, strict=False)
    return update, seconds


def train(
    model: Model, minibatches: Iterable[list[Example]], optimizer: torch.optim.Optimizer
) -> float:
    """Train in place, and return the CPU seconds."""
    network, trainable = model.network.train(), model.trainable()
    network.loss_type = "ForCausalLM"  # GPT-2 falls back to it anyway, with a warning
    if model.task == "classification":
        network.loss_type = "ForSequenceClassification"
    for name, parameter in network.named_parameters():
        parameter.requires_grad_(name in trainable)
    start = time.process_time()
    for batch in minibatches:
        rows = [torch.tensor(example.ids) for example in batch]
        padded = pad_sequence(rows, batch_first=True, padding_value=-100)
        read_only = torch.arange(padded.shape[1]) < torch.tensor([[e.loss_from] for e in batch])
        labels = padded.masked_fill(read_only, -100)
        if model.task == "classification":
            labels = torch.tensor([example.label for example in batch])
        ids = padded.where(padded >= 0, network.config.pad_token_id)
        with torch.enable_grad():
            network(input_ids=ids, attention_mask=padded >= 0, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    network.eval()
    return time.process_time() - start


def _half(records: Labelled, split: str) -> Labelled:
    random.Random(0).shuffle(records)
    return records[split == "tune" :: 2]
