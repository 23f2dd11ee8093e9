"""The model and the data. The requests are made up."""

import json
import math
from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model, prepare_model_for_kbit_training
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

REQUESTS = Path(__file__).parent.parent / "requests.jsonl"


def get_model(config: dict[str, Any]) -> Any:
    options: dict[str, Any] = {"dtype": torch.float32}
    if four_bits := config["model.quantization"] == 4:
        options["quantization_config"] = BitsAndBytesConfig(load_in_4bit=True)
    model = AutoModelForCausalLM.from_pretrained(config["model.name"], **options)
    if four_bits:
        model = prepare_model_for_kbit_training(model)
    lora = LoraConfig(
        r=config["model.lora.rank"],
        lora_alpha=config["model.lora.alpha"],
        lora_dropout=config["model.lora.dropout"],
        task_type="CAUSAL_LM",
    )
    return get_peft_model(model, lora)


def load_data(partition: int, partitions: int) -> Dataset:
    """Return a client's requests. TRL takes the loss on the completions only."""
    lines = REQUESTS.read_text(encoding="utf-8").splitlines()[partition::partitions]
    rows = [
        {
            "prompt": f"### Instruction:\n{row['instruction']}\n### Response:",
            "completion": f" {row['output']}",
        }
        for row in map(json.loads, lines)
    ]
    return Dataset.from_list(rows)


def cosine_rate(config: dict[str, Any], server_round: int) -> float:
    most, least = config["train.learning-rate-max"], config["train.learning-rate-min"]
    done = (server_round - 1) / config["num-server-rounds"]
    return least + (most - least) * (1 + math.cos(math.pi * done)) / 2
