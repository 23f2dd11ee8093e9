"""A run's result under LoRA, as the adapter folder that peft reads."""

import copy
from pathlib import Path

from transformers.pytorch_utils import Conv1D

from fedsim.core.config.schema import ModelConfig
from fedsim.core.update import write_arrays
from fedsim.models.lora import head_modules, lora_pair, peft_options, remove_lora
from fedsim.models.model import Model


def save_adapter(model: Model, settings: ModelConfig, folder: Path) -> None:
    """Write the adapter and the tokenizer, and the base only if it exists nowhere else."""
    assert settings.lora
    network, classifies = model.network, model.task == "classification"
    if settings.name == "tiny" or classifies:  # a classifier's config alone names its classes
        remove_lora(copy.deepcopy(network), merge=False).save_pretrained(folder)
    options = peft_options(
        settings.lora,
        base_model_name_or_path=settings.name,
        task_type="SEQ_CLS" if classifies else "CAUSAL_LM",
        fan_in_fan_out=any(isinstance(layer, Conv1D) for layer in network.modules()),
        modules_to_save=head_modules(network) or None,
    )
    if not settings.lora.targets:
        adapted = (name for name, layer in network.named_modules() if lora_pair(layer))
        options.target_modules = sorted({name.rpartition(".")[2] for name in adapted})
    options.save_pretrained(folder)
    arrays = model.weights(model.own).items()
    named = {f"base_model.model.{name.replace('.default', '')}": array for name, array in arrays}
    write_arrays(folder / "adapter_model.safetensors", named)
    model.tokenizer.save_pretrained(folder)
