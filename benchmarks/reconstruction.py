"""Reconstruction in hard settings. Name the rows to run, or none for all.

To check a change to a search, run `--quick` before and after it.
"""

import random
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import pairwise
from statistics import fmean
from typing import Any

import common
import torch

from fedsim.attacks.base import Observation
from fedsim.attacks.runner import attempt, choose_attacks
from fedsim.core.results import Fragment, Sentence
from fedsim.defenses.dp.accounting import calibrate_noise
from fedsim.evaluation.scoring.similarity import (
    pair_up,
    phrase_recall,
    sentence_metrics,
    token_metrics,
)
from fedsim.models.families.base import Adapter
from fedsim.models.load import in_float32, load_model
from fedsim.models.model import Example, Model

DISTILGPT2, GPT2 = "distilbert/distilgpt2", "openai-community/gpt2"
BERT, SMOL = "google-bert/bert-base-uncased", "HuggingFaceTB/SmolLM2-135M-Instruct"
PYTHIA, NEO = "EleutherAI/pythia-70m", "EleutherAI/gpt-neo-125m"
ROBERTA = "FacebookAI/roberta-base"
Update = tuple[dict[str, torch.Tensor], float]


def one_step(model: Model, batch: list[Example]) -> Update:
    return common.client_step(model, batch, lr=0.01)


def frozen_embeddings(model: Model, batch: list[Example]) -> Update:
    update, seconds = one_step(model, batch)
    return {name: update[name] for name in model.trainable(["embeddings"])}, seconds


def two_epochs(model: Model, batch: list[Example]) -> Update:
    minibatches = [batch[start : start + 4] for start in range(0, len(batch), 4)]
    return common.client_step(model, *minibatches * 2, lr=1e-3)


def adamw(steps: int) -> Callable[[Model, list[Example]], Update]:
    return lambda model, batch: common.client_step(
        model, *[batch] * steps, lr=5e-5, optimizer=torch.optim.AdamW
    )


def adamw_in_fours(model: Model, batch: list[Example]) -> Update:
    minibatches = [batch[start : start + 4] for start in range(0, len(batch), 4)]
    return common.client_step(model, *minibatches, lr=5e-5, optimizer=torch.optim.AdamW)


def dp_sgd(model: Model, batch: list[Example]) -> Update:
    """One of 100 steps that spend ε = 8 at δ = 1e-5 on a record in 1,000, with a clip of 1."""
    noise = calibrate_noise(epsilon=8, delta=1e-5, sample_rate=len(batch) / 1000, steps=100)
    total = {name: noise * torch.randn_like(p) for name, p in model.trainable().items()}
    seconds = 0.0
    for record in batch:
        gradient, spent = common.client_step(model, [record], lr=1)
        norm = float(torch.stack([part.norm() for part in gradient.values()]).norm())
        total = {name: part + gradient[name] / max(1, norm) for name, part in total.items()}
        seconds += spent
    return {name: 0.01 * part / len(batch) for name, part in total.items()}, seconds


def secure_sum(model: Model, batch: list[Example]) -> Update:
    """Eight clients' mean, rounded as secure aggregation rounds it."""
    scale, total, seconds = 2.0**31, {}, 0.0
    for start in range(0, len(batch), 8):
        update, spent = one_step(model, batch[start : start + 8])
        seconds += spent
        for name, delta in update.items():
            total[name] = total.get(name, 0) + (delta.double() / 8 * scale).round()
    return {name: (part / scale).float() for name, part in total.items()}, seconds


@dataclass(frozen=True)
class Row:
    """A setting. Records may be `cut_to` some tokens, and only the first may be `scored`.

    With `only`, the update keeps the parameters that have that in their names.
    """

    text: str
    size: int
    attack: str | dict[str, Any] = "sequences"
    model: dict[str, Any] = field(default_factory=dict)
    client: Callable[[Model, list[Example]], Update] = one_step
    batches: int = 5
    rounds_before: int = 0
    most_tokens: int | None = None
    lengths: range | None = None
    family_known: bool = True
    cut_to: int | None = None
    scored: int | None = None
    only: str = ""


CLASSIFIER = {"task": "classification"}
BERT_WITH_DROPOUT = {"name": BERT, "dropout": 0.1, **CLASSIFIER}
SMOL_BASE = "HuggingFaceTB/SmolLM2-135M"
MLP = ["gate_proj", "up_proj", "down_proj"]


def lora(text: str, size: int, rank: int, dropout: float = 0, **more: Any) -> Row:
    """On `q_proj` and `v_proj`, with sentences of 10 to 30 tokens."""
    model = {"name": SMOL_BASE, "lora": {"rank": rank, "alpha": 2 * rank, "dropout": dropout}}
    return Row(text, size, model=model, batches=3, lengths=range(10, 31), **more)


def long_records(text: str, tokens: int) -> Row:
    return replace(lora(text, 4, 32), lengths=None, cut_to=tokens)


def responses(text: str) -> Row:
    """Each prompt holds another sentence of the same source, which the attack does not know."""
    row = lora(text, 16, 32, 0.05, client=adamw(1))
    return with_model(row, name=SMOL, template="chat", loss="response")


def on_mlps(row: Row) -> Row:
    return with_model(row, lora=row.model["lora"] | {"targets": MLP})


def with_model(row: Row, **model: Any) -> Row:
    return replace(row, model=row.model | model)


ROWS = {
    "wikitext-128": Row("wikitext", 128, batches=3),
    "reviews-128": Row("reviews", 128, batches=3),
    "manual-128": Row("manual", 128, batches=3),
    "gpt2-reviews-64": Row("reviews", 64, model={"name": GPT2}, batches=3),
    "gpt2-reviews-128": Row("reviews", 128, model={"name": GPT2}, batches=3),
    "dropout": Row("wikitext", 16, model={"dropout": 0.1}),
    "two-epochs": Row("wikitext", 16, client=two_epochs),
    "secure-sum": Row("wikitext", 64, client=secure_sum, batches=3),
    "tokens-128": Row("wikitext", 128, "embedding_tokens"),
    "bert-1": Row("cola", 1, model={"name": BERT, **CLASSIFIER}),
    "bert-4": Row("cola", 4, model={"name": BERT, **CLASSIFIER}),
    "smollm2": Row("wikitext", 8, model={"name": SMOL}),
    "bert-8": Row("cola", 8, model={"name": BERT, **CLASSIFIER}),
    "roberta-4": Row("cola", 4, model={"name": ROBERTA, **CLASSIFIER}),
    "roberta-8": Row("cola", 8, model={"name": ROBERTA, **CLASSIFIER}),
    "pythia": Row("wikitext", 8, model={"name": PYTHIA}),
    "pythia-reviews": Row("reviews", 8, model={"name": PYTHIA}),
    "gpt-neo": Row("wikitext", 8, model={"name": NEO}),
    "gpt-neo-reviews": Row("reviews", 8, model={"name": NEO}),
    "lora": Row("cola", 4, model={"lora": {"rank": 64}}, most_tokens=49),
    "smollm2-lora": Row("cola", 4, model={"name": SMOL, "lora": {"rank": 64}}, most_tokens=49),
    "lora-32": lora("wikitext", 16, 32),
    "lora-32-reviews": lora("reviews", 16, 32),
    "lora-32-adamw": lora("wikitext", 16, 32, client=adamw(1)),
    "lora-32-adamw-reviews": lora("reviews", 16, 32, client=adamw(1)),
    "lora-8": lora("wikitext", 8, 8),
    "lora-8-reviews": lora("reviews", 8, 8),
    "lora-round-5": lora("wikitext", 16, 32, client=adamw(1), rounds_before=4),
    "lora-round-5-reviews": lora("reviews", 16, 32, client=adamw(1), rounds_before=4),
    "lora-ten-steps": lora("wikitext", 40, 32, 0.075, client=adamw_in_fours, scored=16),
    "lora-ten-steps-reviews": lora("reviews", 40, 32, 0.075, client=adamw_in_fours, scored=16),
    "lora-bfloat16": with_model(lora("wikitext", 16, 32), dtype="bfloat16"),
    "lora-128-tokens": long_records("paragraphs", 128),
    "lora-128-tokens-plays": long_records("plays", 128),
    "lora-256-tokens": long_records("paragraphs", 256),
    "lora-256-tokens-plays": long_records("plays", 256),
    "lora-responses": responses("wikitext"),
    "lora-responses-reviews": responses("reviews"),
    "lora-dropout": lora("wikitext", 2, 32, 0.05),
    "lora-dropout-reviews": lora("reviews", 2, 32, 0.05),
    "lora-mlps": on_mlps(lora("wikitext", 2, 32)),
    "lora-mlps-reviews": on_mlps(lora("reviews", 2, 32)),
    "lora-only-a": lora("wikitext", 4, 32, rounds_before=4, only="lora_A"),
    "lora-32-dp": lora("wikitext", 16, 32, client=dp_sgd),
    "lora-8-dp": lora("reviews", 8, 8, client=dp_sgd),
    "lora-no-family": lora("wikitext", 4, 32, family_known=False),
    "lora-pythia": with_model(lora("wikitext", 4, 32), name=PYTHIA),
    "matching": Row("cola", 1, "gradient_matching", {"name": BERT, **CLASSIFIER}, batches=3),
    "adamw-1": Row("wikitext", 16, client=adamw(1), batches=3),
    "adamw-10": Row("wikitext", 16, client=adamw(10), batches=3),
    "adamw-1-reviews": Row("reviews", 16, client=adamw(1), batches=3),
    "adamw-10-reviews": Row("reviews", 16, client=adamw(10), batches=3),
    "bert-dropout-8": Row("cola", 8, model=BERT_WITH_DROPOUT, client=frozen_embeddings, batches=3),
    "bert-dropout-16": Row(
        "cola", 16, model=BERT_WITH_DROPOUT, client=frozen_embeddings, batches=3
    ),
    "bert-dropout-reviews": Row(
        "reviews", 8, model=BERT_WITH_DROPOUT, client=frozen_embeddings, batches=3
    ),
    "wikitext-256": Row("wikitext", 256, batches=3),
    "classifier-64": Row("wikitext", 64, model=CLASSIFIER, batches=3),
}
QUICK: dict[str, dict[str, Any]] = {
    "smollm2": {},
    "bert-4": {},
    "bert-dropout-8": {"size": 4},
    "lora": {},
    "wikitext-128": {"size": 48},
    "dropout": {"size": 8},
    "two-epochs": {"size": 8},
    "adamw-1-reviews": {"size": 8},
    "lora-32": {"size": 8},
    "lora-32-adamw-reviews": {"size": 8},
    "lora-8": {"size": 4, "attack": {"name": "pursuit", "passes": 2}},
    "lora-ten-steps": {"size": 12, "attack": {"name": "pursuit", "passes": 1}},
    "lora-no-family": {"size": 2, "attack": {"name": "pursuit", "passes": 2}},
    "lora-32-dp": {"size": 4},
}
"""One row of each regime, and what makes it small."""


def fragment_figures(
    fragments: tuple[Fragment, ...], batch: list[Sentence], spare: list[Sentence]
) -> list[float]:
    """Phrases read of the batch and of another, then the pairs that are right, and were claimed."""
    true = {pair for record in batch for pair in pairwise(record.ids)}
    pairs = [(pair in true, part.confidence) for part in fragments for pair in pairwise(part.ids)]
    read = (phrase_recall(records, fragments) for records in (batch, spare))
    return [*read, *map(fmean, zip(*pairs, strict=True))]


def measure(row: Row, args: Any) -> list[str]:
    torch.manual_seed(0)
    model = load_model(**{"name": DISTILGPT2, **row.model})
    records = {
        "wikitext": lambda: common.wikitext_sentences(args.data, args.split, model),
        "reviews": lambda: common.rotten_tomatoes(args.data, args.split),
        "manual": lambda: common.python_manual(args.split, model),
        "paragraphs": lambda: [(text, 0) for text in common.wikitext(args.data, args.split)],
        "plays": lambda: [(text, 0) for text in common.shakespeare(args.data, args.split)],
        "cola": lambda: common.cola(args.data, args.split),
    }[row.text]()
    if row.cut_to:
        long = (
            ids for ids in (model.encode(text) for text, _ in records) if len(ids) >= row.cut_to
        )
        records = [(model.decode(ids[: row.cut_to]), 0) for ids in long]
        random.Random(0).shuffle(records)  # or a batch would be paragraphs of one article
    if row.lengths:
        records = [record for record in records if len(model.encode(record[0])) in row.lengths]
    pool = common.batches(records, model, size=row.size, count=len(records) // row.size)
    if model.template:
        others = (f"Write something like this: {text}" for text, _ in reversed(records))
        pool = ([model.example(model.decode(e.ids), prompt=next(others)) for e in b] for b in pool)
    small = (b for b in pool if sum(len(e.ids) for e in b) <= (row.most_tokens or float("inf")))
    # The spare batch is the guess that knows nothing.
    spare, *batches = (next(small) for _ in range(1 + (args.batches or row.batches)))
    for _ in range(row.rounds_before):  # on other records
        for name, change in row.client(model, next(small))[0].items():
            model.parameter(name).add_(change)
    ((name, attack),) = choose_attacks([row.attack]).items()

    def sentences(batch: Iterable[Example | Sentence]) -> list[Sentence]:
        """Under a template, only their responses are scored."""
        texts = [(record.ids, model.decode(record.ids)) for record in batch]
        if template := model.template:
            responses = (text[template.parts(text).response] for _, text in texts)
            texts = [(model.encode(text), text) for text in responses]
        return [Sentence(ids=ids, text=text) for ids, text in texts]

    figures, verified, wrong, step_seconds, attack_seconds = [], 0, 0, 0.0, 0.0
    fragments = []
    for batch in batches:
        update, seconds = row.client(model, batch)
        update = {name: change for name, change in update.items() if row.only in name}
        seen = in_float32(
            model if row.family_known else Model(model.network, model.tokenizer, Adapter)
        )
        finding = attempt(name, attack, Observation(seen, update), server_round=1, target=0)
        if parts := finding.guess.fragments:
            fragments.append(fragment_figures(parts, sentences(batch), sentences(spare)))
        step_seconds, attack_seconds = step_seconds + seconds, attack_seconds + finding.cpu_seconds
        truth, found = sentences(batch), finding.guess.sequences or ()
        scores = []
        for guess, tokens in ((sentences(found), finding.guess.tokens), (sentences(spare), None)):
            tokens = [t for s in guess for t in s.ids] if tokens is None else tokens
            score = {"guess_rougeL": 0.0} | sentence_metrics(truth, guess)
            if first := truth[: row.scored or 0]:  # the other guesses may be of later records
                theirs = [guess[n] for n in pair_up(first, guess).values()]
                score = sentence_metrics(first, theirs) | {"guess_rougeL": score["guess_rougeL"]}
            scores.append(score | token_metrics([t for s in truth for t in s.ids], tokens))
        figures.append(scores)
        claimed = Counter(sentence.ids for sentence in found if sentence.verified)
        verified += claimed.total()
        wrong += (claimed - Counter(sentence.ids for sentence in truth)).total()
        if args.verbose:
            exact, rouge = scores[0]["exact_match"], scores[0]["rougeL"]
            print(f"  {exact:.3f} {rouge:.3f} {finding.cpu_seconds:.0f} s", finding.guess.note)
            print(
                *(f"    {len(s.ids)} tokens: {s.text[:80]!r}" for s in found), sep="\n", flush=True
            )

    cells = [
        "{:.3f} ({:.2f})".format(*(fmean(pair[i][metric] for pair in figures) for i in (0, 1)))
        for metric in ("exact_match", "rouge1", "rougeL", "guess_rougeL", "token_f1")
    ]
    cost = f"{attack_seconds / len(batches):.0f} ({attack_seconds / step_seconds:.1f})"
    read = "–"
    if fragments:
        read = "{:.2f} ({:.2f}); {:.2f} for {:.2f}".format(
            *map(fmean, zip(*fragments, strict=True))
        )
    return [str(len(batches)), *cells, f"{verified} ({wrong})", cost, read]


def main() -> None:
    parser = common.arguments(__doc__, fixed_settings=True)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--verbose", action="store_true", help="print each batch")
    parser.add_argument("--quick", action="store_true", help="one small batch of each regime")
    args = parser.parse_intermixed_args()
    torch.set_num_threads(1)  # or time spent waiting for other threads would count
    headers = "Row|Batches|Exact|ROUGE-1|ROUGE-L|Of the guesses|Token F1|Verified (wrongly)"
    headers += "|CPU s (client steps)|Fragments: phrases read; pairs right for confidence"
    print("|", headers.replace("|", " | "), "|\n" + "|---" * 10 + "|")
    for name in args.rows or (QUICK if args.quick else ROWS):
        row = ROWS[name]
        if args.quick:
            row = replace(row, batches=1, **QUICK.get(name, {}))
        print(f"| `{name}` |", " | ".join(measure(row, args)), "|", flush=True)


if __name__ == "__main__":
    main()
