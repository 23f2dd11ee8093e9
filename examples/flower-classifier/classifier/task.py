"""The data, the model and the training loop. The notes are made up."""

import csv
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader
from transformers import AutoModelForSequenceClassification, AutoTokenizer, DataCollatorWithPadding

TOPICS = ["health", "home", "money", "work"]
NOTES = Path(__file__).parent.parent / "notes.csv"


def get_model(name: str) -> Any:
    return AutoModelForSequenceClassification.from_pretrained(name, num_labels=len(TOPICS))


def load_data(
    partition: int, partitions: int, model_name: str, batch_size: int
) -> tuple[DataLoader, DataLoader]:
    """Return a client's loaders. A fifth of its notes are for testing."""
    tokenizer = AutoTokenizer.from_pretrained(model_name)
    with NOTES.open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))[partition::partitions]
    notes = [{**tokenizer(row["text"]), "labels": TOPICS.index(row["topic"])} for row in rows]
    test, collate = len(notes) // 5, DataCollatorWithPadding(tokenizer)
    return (
        DataLoader(notes[test:], batch_size, shuffle=True, collate_fn=collate),
        DataLoader(notes[:test], batch_size, collate_fn=collate),
    )


def train(model: Any, optimizer: Any, loader: DataLoader) -> None:
    for batch in loader:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@torch.no_grad()
def accuracy(model: Any, loader: DataLoader) -> float:
    model.eval()
    right = sum(int((model(**b).logits.argmax(1) == b["labels"]).sum()) for b in loader)
    return right / len(loader.dataset)
