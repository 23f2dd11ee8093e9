"""Secrets from one client's update under FlowerTune's recipe, given the records' wording.

The client takes ten AdamW steps of 4, with LoRA's dropout and a loss on the responses. The baseline
has as many guesses of each form, filled in at random from the values that the fields can have.
With `--no-wording` it has as many records of any form.
"""

import random
import re
from collections import Counter
from collections.abc import Callable
from typing import Any

import common
import torch

from fedsim import Observation, load_model
from fedsim.attacks.inversion.sparse.fields.attack import TemplateFields
from fedsim.attacks.inversion.sparse.pursuit.attack import Pursuit
from fedsim.attacks.runner import attempt
from fedsim.core.results import Sentence
from fedsim.core.synthetic_text import WORDS
from fedsim.data import instructions
from fedsim.evaluation.scoring.similarity import sentence_metrics

STEPS = 10
FIELDS = {
    "digits": r"\d{5}",
    "amount": r"\d{4}",
    "phrase": r"[a-z]+ [a-z]+ \d\d",
    "address": r"\d\d \w+ Lane",
}
Rows = list[dict[str, str]]


def all_forms(args: Any, seed: int) -> Rows:
    """The records of `configs/flowertune.yaml`: each holds a secret, in one of twelve forms."""
    return instructions.generate_instructions(STEPS * args.batch_size, seed=seed)


def among_reviews(args: Any, seed: int) -> Rows:
    """Film reviews, and six such records at random places."""
    generator = random.Random(seed)
    reviews = [text for text, _ in common.rotten_tomatoes(args.data, args.split) if len(text) < 120]
    rows = instructions.generate_instructions(6, seed=seed) + [
        {"instruction": "Review a film in one line.", "input": "", "output": text, "secret": ""}
        for text in generator.sample(reviews, STEPS * args.batch_size - 6)
    ]
    return generator.sample(rows, len(rows))


def form_and_fields(text: str) -> tuple[int, tuple[str, ...]]:
    for number, (_, _, form) in enumerate(instructions.PATTERNS):
        if match := re.fullmatch(re.sub(r"\\{\w+\\}", "(.+)", re.escape(form)), text):
            return number, match.groups()
    return -1, ()


def fields_of(texts: list[str]) -> Counter[tuple[int, int, str]]:
    parsed = map(form_and_fields, texts)
    return Counter((form, *field) for form, fields in parsed for field in enumerate(fields))


def measure(make: Callable[[Any, int], Rows], args: Any) -> list[str]:
    torch.manual_seed(0)
    lora = {"rank": 32, "alpha": 64, "dropout": 0.075}
    model = load_model("HuggingFaceTB/SmolLM2-135M-Instruct", lora=lora, loss="response")
    # The attacker knows each prompt's wording, and fills its slots with a guess.
    guessed = {slot: words[0] for slot, words in WORDS.items()} | {"n": "10"}
    forms = [
        {"prompt": f"{instruction}\n{given}".strip().format(**guessed), "text": output}
        for instruction, given, output in instructions.PATTERNS
    ]
    attack = TemplateFields(forms=forms, fields=FIELDS, seconds=args.seconds)
    if args.no_wording:
        attack = Pursuit(seconds=args.seconds)
    first = {"tune": 100, "report": 200}[args.split]
    clients = [make(args, first + n) for n in range(1, 1 + (args.batches or 3))]
    pool = [row["output"] for row in instructions.generate_instructions(2000, seed=0)]
    generator = random.Random(0)

    def sentences(texts: list[str]) -> list[Sentence]:
        return [Sentence(ids=model.encode(text), text=text) for text in texts]

    totals, seconds = torch.zeros(2, 5), torch.zeros(2)
    for rows in clients:
        prompts = [f"{row['instruction']}\n{row['input']}".strip() for row in rows]
        batch = [model.example(r["output"], prompt=p) for r, p in zip(rows, prompts, strict=True)]
        steps = [
            batch[start : start + args.batch_size]
            for start in range(0, len(batch), args.batch_size)
        ]
        update, spent = common.client_step(model, *steps, lr=5e-5, optimizer=torch.optim.AdamW)
        finding = attempt("", attack, Observation(model, update), server_round=1, target=0)
        seconds += torch.tensor([finding.cpu_seconds, spent])
        found = [s.text[model.template.parts(s.text).response] for s in finding.guess.sequences]
        blind = [
            generator.choice([t for t in pool if args.no_wording or form_and_fields(t)[0] == form])
            for form, _ in map(form_and_fields, found)
        ]
        truths = [row["output"] for row in rows if row["secret"]]
        for total, guesses in zip(totals, (found, blind), strict=True):
            read = sum(any(r["secret"] in text for text in guesses) for r in rows if r["secret"])
            fields = (fields_of(truths) & fields_of(guesses)).total(), fields_of(truths).total()
            rouge = sentence_metrics(sentences(truths), sentences(guesses))["rougeL"]
            total += torch.tensor([read, len(truths), *fields, rouge / len(clients)])
        if args.verbose:
            print("True:", *truths, "Found:", *found, sep="\n", flush=True)
    ours, chance = totals.tolist()
    return [
        f"{ours[0]:.0f} of {ours[1]:.0f} ({chance[0]:.0f})",
        f"{ours[2]:.0f} of {ours[3]:.0f} ({chance[2]:.0f})",
        f"{ours[4]:.2f} ({chance[4]:.2f})",
        f"{seconds[0] / len(clients):.0f} ({seconds[0] / seconds[1]:.1f})",
    ]


def main() -> None:
    makers = {"among-reviews": among_reviews, "all-forms": all_forms}
    parser = common.arguments(__doc__, fixed_settings=True)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(makers))
    parser.add_argument("--seconds", type=float, default=600, help="the attack's limit")
    parser.add_argument("--batch-size", type=int, default=4, help="FlowerTune's own is 16")
    parser.add_argument("--no-wording", action="store_true", help="run pursuit, with no forms")
    parser.add_argument("--verbose", action="store_true", help="print the records and the guesses")
    args = parser.parse_intermixed_args()
    torch.set_num_threads(1)
    print("| Row | Secrets | Fields | ROUGE-L | CPU s (ratio) |\n" + "|---" * 5 + "|")
    for name in args.rows or makers:
        print(f"| `{name}` |", " | ".join(measure(makers[name], args)), "|", flush=True)


if __name__ == "__main__":
    main()
