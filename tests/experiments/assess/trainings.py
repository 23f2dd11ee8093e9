"""Trainings as users write them, which know nothing of fedsim.

Importing transformers takes longer than any of them, so one process imports it, and then forks for
each training that is named on its input. Each gets a recording folder of its own.
"""

import atexit
import hashlib
import json
import os
import random
import sys
import tomllib
import traceback
import warnings
from pathlib import Path
from pkgutil import resolve_name

import torch
import transformers
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.common.config import flatten_dict
from flwr.serverapp.strategy import FedAvg
from opacus import PrivacyEngine
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader

TINY, NARROW, TEXTS = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
SMALL = {"vocab_size": len(transformers.AutoTokenizer.from_pretrained(TINY))}
BERT = transformers.BertConfig(
    hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32, **SMALL
)
SECRET_SEED = (
    0x5EED_9E37_79B9_7F4A  # too large to guess, and yet a test gets the same noise each time
)


def encode(texts, side="right", **options):
    tokenizer = transformers.AutoTokenizer.from_pretrained(TINY, padding_side=side)
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer(texts, padding=True, return_tensors="pt", **options)


def with_labels(batch):
    return {**batch, "labels": batch["input_ids"].where(batch["attention_mask"] > 0, -100)}


def step(model, loss, optimizer=None):
    loss.backward()
    (optimizer := optimizer or torch.optim.SGD(model.parameters(), lr=0.01)).step()
    optimizer.zero_grad()
    return model


class Wrapper(nn.Module):
    def __init__(self, outputs, folder=TINY):
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(folder)
        width = self.encoder.config.hidden_size
        self.top = nn.Linear(width, outputs)
        if outputs < 10:
            self.top = nn.Sequential(nn.Linear(width, 16), nn.Tanh(), nn.Linear(16, outputs))

    def forward(self, ids, mask):
        return self.top(self.encoder.forward(ids, attention_mask=mask).last_hidden_state)


def wrapped_classifier():
    model, batch = Wrapper(3), encode(TEXTS[:10], "left")
    logits = model(batch["input_ids"], batch["attention_mask"])[:, -1]
    return step(model, cross_entropy(logits, torch.arange(10) % 3))


def wrapped_language_model():
    model, batch = Wrapper(SMALL["vocab_size"]), with_labels(encode(TEXTS[:10], "left"))
    logits = model(batch["input_ids"], batch["attention_mask"])
    return step(
        model, cross_entropy(logits[:, :-1].flatten(0, 1), batch["labels"][:, 1:].flatten())
    )


def packed():
    model = transformers.AutoModelForCausalLM.from_pretrained(TINY)
    rows = [{"input_ids": encode([text])["input_ids"][0].tolist()} for text in TEXTS[:4]]
    batch = transformers.DataCollatorWithFlattening()(rows)
    return step(model, model(**batch, use_cache=False).loss)


def trainer_with_lora():
    base = transformers.AutoModelForCausalLM.from_pretrained(NARROW)
    model = get_peft_model(base, LoraConfig(r=4, lora_dropout=0.1, task_type="CAUSAL_LM"))
    batch = with_labels(encode(TEXTS[:32]))
    batch["labels"][:, :3] = -100
    rows = [{key: values[row] for key, values in batch.items()} for row in range(32)]
    settings = transformers.TrainingArguments(
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        gradient_checkpointing=True,
        max_steps=4,
        learning_rate=0.01,
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(model, settings, train_dataset=rows[:16], eval_dataset=rows[16:])
    trainer.train()
    trainer.evaluate()
    return model


def with_other_head(kind):
    t5 = transformers.T5Config(
        d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0, **SMALL
    )
    model = getattr(transformers, kind)(t5 if "T5" in kind else BERT).eval()
    for start in (0, 16):  # two optimizers, and so two updates
        batch = with_labels(encode(TEXTS[start : start + 16]))
        if "Token" in kind:
            batch["labels"] = batch["labels"].clamp(max=1)
        if "T5" in kind:
            batch["labels"] = batch["labels"][:, :4].contiguous()
        if "Masked" in kind:
            batch["labels"][:, 1:] = -100
            batch["input_ids"][:, 0] = 1
        step(model, model(**batch).loss)
    return model


def classifier():
    return transformers.BertForSequenceClassification(BERT)


def labelled(texts):
    batch = encode(texts)
    rows = zip(batch["input_ids"], batch["attention_mask"], strict=True)
    return [
        {"input_ids": ids, "attention_mask": mask, "labels": torch.tensor(place % 2)}
        for place, (ids, mask) in enumerate(rows)
    ]


def train_privately(model, rows, mistake=""):
    model.base_model.embeddings.requires_grad_(False)
    plain, loader = torch.optim.SGD(model.parameters(), lr=0.01), DataLoader(rows, 8)
    engine, options = PrivacyEngine(), {"noise_multiplier": 1.5, "max_grad_norm": 1}
    options |= {"grad_sample_mode": "ghost"} if "ghost" in mistake else {}
    _, optimizer, *criterion, sampled = engine.make_private(
        module=model.train(), optimizer=plain, data_loader=loader, **options
    )
    for number, batch in enumerate(loader if mistake == "own_loader" else sampled):
        if mistake == "skips_a_batch" and number == 1:
            continue
        step(model, loss_of(model, batch, mistake, *criterion), optimizer)
    if mistake == "plain_step":
        step(model, model(**batch).loss, plain)
    if mistake == "step_by_hand":
        model(**batch).loss.backward()
        model.classifier.weight.data -= model.classifier.weight.grad
    return engine.get_epsilon(1e-6)


def loss_of(model, batch, way, criterion=None):
    mask = batch["attention_mask"]
    labels = mask.where(mask > 0, -100) if "token" in way else batch["labels"]
    if way in ("token_mean", "token_padding"):
        return model(**batch | {"labels": labels if way == "token_mean" else mask}).loss
    if way not in ("ghost", "class_weights") and "token" not in way:
        return model(**batch).loss
    logits = model(batch["input_ids"], mask).logits
    if "token" in way:
        each = cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="none").view_as(mask)
        return each.sum() / mask.sum() if way == "token_sum" else (each.sum(1) / mask.sum(1)).mean()
    weight = torch.tensor([1.0, 5.0])
    return criterion(logits, labels) if criterion else cross_entropy(logits, labels, weight)


def private_head_on_features():
    backbone, batch, head = transformers.BertModel(BERT), encode(TEXTS[:32]), nn.Linear(32, 2)
    with torch.no_grad():
        features = [backbone(ids).last_hidden_state.mean(1) for ids in batch["input_ids"].split(8)]
    rows = list(zip(torch.cat(features), torch.arange(32) % 2, strict=True))
    torch.manual_seed(SECRET_SEED)
    head, optimizer, loader = PrivacyEngine().make_private(
        module=head,
        optimizer=torch.optim.SGD(head.parameters(), lr=0.1),
        data_loader=DataLoader(rows, 8),
        noise_multiplier=1.5,
        max_grad_norm=1,
    )
    for inputs, labels in loader:
        step(head, cross_entropy(head(inputs), labels), optimizer)
    return head


def with_closures():
    model = transformers.AutoModelForCausalLM.from_pretrained(NARROW)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for start in (0, 4):
        batch = with_labels(encode(TEXTS[start : start + 4]))
        optimizer.step(lambda batch=batch: model(**batch).loss.backward())
    step(other := classifier(), other(**encode(TEXTS[8:10]), labels=torch.arange(2)).loss)
    return model


def evaluated_on_other_text():
    model = transformers.AutoModelForCausalLM.from_pretrained(NARROW)
    step(model, model(**with_labels(encode(TEXTS[:24]))).loss)
    with torch.no_grad():
        model(**encode([" ".join(["you know"] * (4 + n % 4) + [str(n)]) for n in range(10, 58)]))
    return model


def compiled_whole():
    model = torch.compile(classifier(), fullgraph=True, backend="eager")
    return step(model, model(**encode(TEXTS[:2]), labels=torch.arange(2)).loss)


def private_script(mistake=""):
    kind = "Token" if "token" in mistake else "Sequence"
    model = getattr(transformers, f"BertFor{kind}Classification")(BERT)
    torch.manual_seed(7 if mistake == "seeded" else SECRET_SEED)
    Path("epsilon").write_text(str(train_privately(model, labelled(TEXTS[:32]), mistake)))
    return model


def federate(train, model, *, mods=(), evaluate=None, rounds=2, more=None):
    from fedsim import LocalGrid  # in place of Ray, which takes too long for these

    app = ClientApp(mods=list(mods))

    def answering(act):
        def answer(message, context):
            arrays = message.content["arrays"].to_numpy_ndarrays()
            state = zip(model.state_dict(), map(torch.tensor, arrays), strict=True)
            model.load_state_dict(dict(state))
            act(context.node_config["partition-id"], message.content["config"]["server-round"])
            content = {"metrics": MetricRecord({"num-examples": 1, "loss": 0.5})}
            if act is train:
                content["arrays"] = as_list()
            elif more:
                content["arrays"] = more
            return Message(RecordDict(content), reply_to=message)

        return answer

    def as_list():
        return ArrayRecord([tensor.numpy().copy() for tensor in model.state_dict().values()])

    app.train()(answering(train))
    app.evaluate()(answering(evaluate))
    strategy = FedAvg(fraction_evaluate=float(bool(evaluate)))
    strategy.start(LocalGrid(app, clients=2), as_list(), num_rounds=rounds)
    return model


def private_app(mistake=""):
    model = classifier()

    def train(client, server_round):
        torch.manual_seed(SECRET_SEED + client + 2 * server_round * (mistake != "same_noise"))
        fresh = classifier()
        fresh.load_state_dict(model.state_dict())
        train_privately(fresh, labelled(TEXTS[24 * client :][:24]))
        if mistake == "counts_in_a_buffer":
            fresh.bert.embeddings.LayerNorm.bias.data += len(TEXTS[client])
        model.load_state_dict(fresh.state_dict())

    def evaluate(client, _):
        model.eval()(**torch.utils.data.default_collate(labelled(TEXTS[48:][client::2])))

    more = ArrayRecord(dict(encode(TEXTS[:1]))) if mistake == "arrays_in_evaluation" else None
    return federate(train, model, evaluate=evaluate, more=more)


def wrapped_app(fails=(), sends_change=False):
    model = Wrapper(3)

    def train(client, server_round):
        if client in fails:
            raise ValueError(f"cannot read {TEXTS[0]}")
        batch = encode(TEXTS[8 * client + 4 * server_round :][:4], "left")
        logits = model(batch["input_ids"], batch["attention_mask"])[:, -1]
        step(model, cross_entropy(logits, torch.arange(4) % 3))
        model.zero_grad()

    def subtract(message, context, call_next):
        before, reply = message.content["arrays"].to_numpy_ndarrays(), call_next(message, context)
        after = reply.content["arrays"].to_numpy_ndarrays()
        reply.content["arrays"] = ArrayRecord([a - b for a, b in zip(after, before, strict=True)])
        return reply

    return federate(train, model, mods=[subtract] * sends_change, rounds=1)


def only_evaluates():
    (model := classifier())(**encode(TEXTS[:2]))
    return model


def example_app(folder, **run_config):
    """One of the examples, with its own ServerApp and ClientApp, but without Ray."""
    from fedsim import LocalGrid

    sys.path.insert(0, folder)
    app = tomllib.loads(Path(folder, "pyproject.toml").read_text())["tool"]["flwr"]["app"]
    server, client = (resolve_name(app["components"][key]) for key in ("serverapp", "clientapp"))
    settings = flatten_dict(app["config"]) | run_config
    server(
        LocalGrid(client, clients=2, run_config=settings), Context(1, 0, {}, RecordDict(), settings)
    )
    return nn.Identity()


def serve():
    """Run each line's training, leave a hash of its weights in a file, and print its status."""
    warnings.simplefilter("ignore")
    for line in sys.stdin:
        folder, disk, name, options = json.loads(line)
        if child := os.fork():
            print(os.waitpid(child, 0)[1], flush=True)
            continue
        os.chdir(Path(folder).parent)
        os.dup2(log := os.open("training.log", os.O_WRONLY | os.O_CREAT), 1)
        os.dup2(log, 2)
        os.environ.update(FEDSIM_RECORDING=folder, FEDSIM_RECORDING_BYTES=str(disk))
        try:
            torch.manual_seed(0)
            random.seed(0)  # which orders Flower's clients
            state = globals()[name](**options).state_dict()
            values = b"".join(t.float().numpy().tobytes() for t in (*state.values(), torch.rand(1)))
            Path("weights").write_text(hashlib.sha256(values).hexdigest())
            atexit._run_exitfuncs()
            os._exit(0)
        except Exception:
            traceback.print_exc()
            os._exit(1)


if __name__ == "__main__":
    serve()
