"""Model files come from others. They must not fetch or run code, or make training fail by text."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any
from unittest.mock import patch

from huggingface_hub import constants
from pydantic import BaseModel, ConfigDict, Field, PositiveFloat, ValidationError
from transformers import AutoConfig

from fedsim.core.errors import InputError, describe
from fedsim.models import four_bit

ADAPTER_CONFIG = "adapter_config.json"
_OWN_ATTENTION = (None, "eager", "sdpa")  # any other is, or falls back on, a kernel from the hub
_LARGEST_ADAPTER_CONFIG = 2**20
_REFUSED = {
    "megatron_config": "would import code",
    "trainable_token_indices": "trains single rows of the embedding, which are not read",
    "layer_replication": "changes the model's depth, which is not read",
}
_Rank = Annotated[int, Field(gt=0, le=16_384)]


@contextmanager
def fetching_only(name: str | Path) -> Iterator[None]:
    """Allow the download of a model that is named, or of an adapter's base, but of no kernel."""
    complete = Path(name).is_dir() and not Path(name, ADAPTER_CONFIG).is_file()
    offline = patch.object(constants, "HF_HUB_OFFLINE", constants.HF_HUB_OFFLINE or complete)
    with without_kernels(), offline:
        yield


@contextmanager
def without_kernels() -> Iterator[None]:
    """Refuse code from the hub, which transformers fetches, and so does importing bitsandbytes."""
    # A library that can do without its kernel takes this error to mean that there is none.
    refusal = FileNotFoundError("it needs code from the hub, which fedsim does not run")
    fetchers = ["transformers.integrations.hub_kernels.get_kernel_hub"]
    fetchers += ["kernels.get_kernel"] if find_spec("kernels") else []
    with ExitStack() as patches:
        for name in fetchers:
            patches.enter_context(patch(name, side_effect=refusal, create=True))
        yield


def read_config(name: str | Path) -> Any:
    """Return a model's config, without the choices that would load code as the model runs."""
    if (adapter := Path(name, ADAPTER_CONFIG)).is_file():
        read_adapter(adapter)
    config = AutoConfig.from_pretrained(holding(name, "config.json"), trust_remote_code=False)
    for attribute in ("_attn_implementation", "_experts_implementation"):
        if "/" in str(chosen := getattr(config, attribute, None)):
            raise InputError(
                f"{name}: config.json sets {attribute[1:]} to code on the hub, which fedsim does "
                "not run. Remove that key."
            )
        # Set in any case, since that also overrides the configs inside this one.
        setattr(config, attribute, chosen if chosen in _OWN_ATTENTION else None)
    settings = getattr(config, "quantization_config", None) or {}
    if settings and not four_bit.kind_of(settings):
        raise InputError(
            f"{name}: is quantized by {settings.get('quant_method')}, whose kernels are code from "
            "elsewhere. Use the model that it was made from, or one in bitsandbytes' 4 bits."
        )
    return config


def holding(name: str | Path, file: str) -> str | Path:
    """Return a model's name, or its base's if it is an adapter's folder without that file."""
    if Path(name, file).exists() or not Path(name, ADAPTER_CONFIG).is_file():
        return name
    return read_adapter(Path(name, ADAPTER_CONFIG))["base_model_name_or_path"]


class _Adapter(BaseModel):
    """The keys of peft's that decide how much is built, or that peft would fail on much later."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    r: _Rank = 8
    lora_alpha: PositiveFloat = 8
    lora_dropout: float = Field(0, ge=0, lt=1)
    rank_pattern: dict[str, _Rank] | None = None
    alpha_pattern: dict[str, PositiveFloat] | None = None
    target_modules: list[str] | str | None = None
    modules_to_save: list[str] | None = None
    base_model_name_or_path: str | None = None


def read_adapter(path: Path) -> dict[str, Any]:
    """Return an `adapter_config.json`, or raise `InputError`."""
    try:
        with path.open("rb") as file:
            settings = dict(json.loads(file.read(_LARGEST_ADAPTER_CONFIG)))
        _Adapter.model_validate(settings)
    except ValidationError as error:
        fault = error.errors()[0]
        raise InputError(f"{path}: {fault['loc'][0]}: {fault['msg']}. Correct it.") from None
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise InputError(
            f"{path}: not peft's adapter_config.json, of at most 1 MiB. ({describe(error)})"
        ) from None
    for key, why in _REFUSED.items():
        if settings.get(key):
            raise InputError(f"{path}: {key} {why}. Remove that key, or give the merged models.")
    return {key: value for key, value in settings.items() if value or not key.endswith("_pattern")}


def check_ids(name: str | Path, network: Any, tokenizer: Any) -> None:
    """Refuse ids that have no row, since only a record that holds one would fail."""
    rows = len(network.get_input_embeddings().weight)
    # Text that spells a special token stays text, and Gemma's image token has no row.
    special = {n for n, token in tokenizer.added_tokens_decoder.items() if token.special}
    ids = {*tokenizer.get_vocab().values()} - special
    ids.add(getattr(network.config.get_text_config(), "pad_token_id", None) or 0)
    if outside := ids - set(range(rows)):
        raise InputError(
            f"{name}: has the token id {min(outside)}, but its embedding has only {rows:,} rows. "
            "Use the tokenizer that belongs to this model."
        )
