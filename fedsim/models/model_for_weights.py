"""Loading a model with the head and the adapter that some saved weights were trained with."""

import copy
import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch

from fedsim.core.config.schema import FourBit, Task
from fedsim.core.errors import InputError, describe
from fedsim.models.four_bit import kind_of
from fedsim.models.load import load_model, load_tokenizer, quiet
from fedsim.models.lora import import_peft
from fedsim.models.model import Model
from fedsim.models.saved_weights import SavedWeights
from fedsim.models.state_dict import is_list, plain_name
from fedsim.models.untrusted import ADAPTER_CONFIG, read_adapter

_log = logging.getLogger("fedsim")
_CLASSIFIER_HEADS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")
_UNSLOTH = "-bnb-4bit"  # ends the names of its 4-bit copies of models
_DESCRIBE = "Add --set adapter=adapter_config.json."


def load_for(
    name: str,
    saved: SavedWeights,
    *,
    start: SavedWeights | None = None,
    task: Task | None = None,
    family: str | None = None,
    adapter: Path | None = None,
    quantize: FourBit | None = None,
) -> Model:
    """Load `name` so that it has a parameter for each of the saved arrays.

    Args:
        name: The pretrained model.
        saved: Trained weights, or an update.
        start: The weights before training, if they are given.
        task: If unset, that of the head among the arrays.
        family: As a config's `model.family`.
        adapter: peft's `adapter_config.json`, if none lies beside the weights.
        quantize: How the base was rounded, if the files do not say.
    """
    arrays, lora = saved.arrays, _adapter_settings(name, saved, start, adapter)
    if lora and start is None and lora.init_lora_weights not in (True, "gaussian"):
        raise InputError(
            f"{saved.source}: is a LoRA adapter whose B did not begin at zero. "
            "Give the adapter that the client started from, as --before."
        )
    head = next((arrays[key] for key in _CLASSIFIER_HEADS if key in arrays), None)
    classifies = head is not None or getattr(lora, "task_type", None) == "SEQ_CLS"
    quantize = quantize or (_stated_rounding(saved, lora) if lora else None)
    options: dict[str, Any] = {"lora": lora, "family": family, "quantize": quantize}
    if task == "classification" or (task is None and classifies):
        head = list(arrays.values())[-1] if is_list(arrays) else head
        labels = [str(n) for n in range(len(head))] if head is not None and head.ndim else None
        return _with_added_tokens(
            load_model(name, task="classification", labels=labels, **options), saved
        )
    model = load_model(name, **options)
    head, embedding = arrays.get("lm_head.weight"), arrays.get(plain_name(model.adapter.embedding))
    if head is None or embedding is None:  # peft trains a copy of either, which parts the two
        untied = bool(lora and lora.modules_to_save) and (head is None) != (embedding is None)
    else:
        untied = not np.array_equal(head, embedding)
    if model.tied and untied:
        model = load_model(name, tied=False, **options)
    return _with_added_tokens(model, saved)


def _with_added_tokens(model: Model, saved: SavedWeights) -> Model:
    """Give the embedding a row for each token that the client added, and the tokenizer its text."""
    (rows, width), tokenizer = model.parameter(model.adapter.embedding).shape, model.tokenizer
    names = [plain_name(model.adapter.embedding), "lm_head.weight"]
    table = next((saved.arrays[name] for name in names if name in saved.arrays), None)
    size = rows
    if table is not None and table.shape[1:] == (width,) and len(table) >= len(tokenizer):
        size = len(table)
    source = Path(saved.source)
    if ((folder := source.parent if source.is_file() else source) / "tokenizer.json").is_file():
        with suppress(Exception):  # the model's own will do
            theirs = load_tokenizer(folder)
            tokenizer = theirs if len(tokenizer) < len(theirs) <= size else tokenizer
    if size > rows and tokenizer is model.tokenizer:
        tokenizer = copy.deepcopy(tokenizer)
        tokenizer.add_tokens([f"<token {n}>" for n in range(len(tokenizer), size)])
    if table is not None and size != rows:
        with quiet(), torch.random.fork_rng(devices=[]):
            model.network.resize_token_embeddings(size, mean_resizing=False)
        for name in {model.adapter.embedding, *[model.adapter.head] * (model.task == "causal_lm")}:
            added = saved.arrays.get(plain_name(name), table)[rows:]
            model.parameter(name)[rows:] = torch.from_numpy(added)
    return Model(model.network, tokenizer, type(model.adapter))


def _stated_rounding(saved: SavedWeights, lora: Any) -> FourBit | None:
    """Return the rounding of the base that the files beside an adapter name."""
    beside = saved.adapter_config.with_name("config.json") if saved.adapter_config else None
    with suppress(OSError, ValueError, AttributeError):
        if beside and (kind := kind_of(json.loads(beside.read_bytes()).get("quantization_config"))):
            return kind
    return "nf4_double" if str(lora.base_model_name_or_path).endswith(_UNSLOTH) else None


def _adapter_settings(
    name: str, saved: SavedWeights, start: SavedWeights | None, path: Path | None
) -> Any:
    """Return peft's `LoraConfig` for the weights, or None if they are no adapter."""
    matrices = {key: array for key, array in saved.arrays.items() if key.endswith("lora_A.weight")}
    beside = saved.adapter_config or (start.adapter_config if start else None)
    if path := path or (beside if matrices or is_list(saved.arrays) or _is_folder(saved) else None):
        settings = _read_settings(path, name)
        sizes = {size for array in saved.arrays.values() for size in array.shape}
        if (rank := max([settings.r, *(settings.rank_pattern or {}).values()])) > max(
            sizes, default=0
        ):
            raise InputError(
                f"{path}: has the rank {rank:,}, which no matrix of {saved.source} has."
            )
        return settings
    if not matrices:
        return None
    # While B is zero, α / r only scales the update, so the names and shapes say all that matters.
    if start and any(array.any() for key, array in start.arrays.items() if ".lora_B" in key):
        raise InputError(
            f"{start.source}: is a trained adapter, and does not say its lora_alpha. {_DESCRIBE}"
        )
    ranks = {key.removesuffix(".lora_A.weight"): len(array) for key, array in matrices.items()}
    return import_peft().LoraConfig(
        r=max(ranks.values()), target_modules=list(ranks), rank_pattern=ranks
    )


def _is_folder(saved: SavedWeights) -> bool:
    return Path(saved.source).is_dir()


def _read_settings(path: Path, name: str) -> Any:
    path = path / ADAPTER_CONFIG if path.is_dir() else path
    peft, stored = import_peft(), read_adapter(path)
    try:
        settings = peft.PeftConfig.from_peft_type(**stored)
    except Exception as error:
        raise InputError(f"{path}: not peft's adapter_config.json. ({describe(error)})") from None
    if not isinstance(settings, peft.LoraConfig) or settings.peft_type != "LORA":
        kind = getattr(settings.peft_type, "value", "no method")
        raise InputError(f"{path}: describes {kind}, and only LoRA adapters are read.")
    base, ours = settings.base_model_name_or_path, Path(name).resolve()
    if base and len({Path(n).name.casefold().removesuffix(_UNSLOTH) for n in (base, ours)}) > 1:
        _log.warning("The adapter was trained on %s, not %s. Attacks need the same.", base, name)
    return settings
