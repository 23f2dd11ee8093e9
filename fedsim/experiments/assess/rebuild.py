"""The recorded model as fedsim's own, and the recorded arrays as its weights and updates.

The app's classes are not at hand. A language model or a classifier of transformers' is rebuilt
whole. Under any other head, the backbone is rebuilt below a stand-in, and only the attacks that
need no head apply.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import PreTrainedTokenizerFast
from transformers.models.auto import modeling_auto

from fedsim.core.config.schema import LoraConfig, ModelConfig
from fedsim.core.errors import InputError
from fedsim.core.template import Template
from fedsim.core.update import Arrays
from fedsim.experiments.assess.recording import Recording, Turn
from fedsim.models.families.registry import dropout_rates, is_bidirectional
from fedsim.models.load import build_model, in_float32, load_tokenizer, quiet, tokenizer_of
from fedsim.models.lora import SETTINGS_KEY, head_modules
from fedsim.models.model import STAND_IN_KEY, Model
from fedsim.models.state_dict import align
from fedsim.models.templating import TEMPLATE_KEY
from fedsim.models.untrusted import read_config
from fedsim.recorder.weights import OWN

WRITING, CLASSIFYING = "write text", "put each record in a class"
_TRANSLATING, _FILLING = "turn one text into another", "fill in hidden words"
_TASKS = {
    "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES": CLASSIFYING,
    "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES": _TRANSLATING,
    "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES": "label each word",
    "MODEL_FOR_MASKED_LM_MAPPING_NAMES": _FILLING,
    "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES": WRITING,
}
_OWN_TASK = "do a task of the app's own"


def task_of(recording: Recording) -> str:
    """Return what the model learned. The loss knows better than the class, which may be wrapped."""
    by_class, target = _task_by_class(recording), recording.trained[0].target
    if target == "class" and by_class in (WRITING, None):
        return CLASSIFYING
    return by_class or (WRITING if target == "tokens" else _OWN_TASK)


def _task_by_class(recording: Recording) -> str | None:
    known = ((task, getattr(modeling_auto, names).values()) for names, task in _TASKS.items())
    return next((t for t, names in known if any(c in names for c in recording.model.classes)), None)


def recorded_tokenizer(recording: Recording) -> Any:
    """Return the app's tokenizer, or the model's, or else one that writes each token's number."""
    folder = recording.folder / "model"
    with suppress(Exception):
        if (folder / "tokenizer_config.json").exists():
            return load_tokenizer(folder)
    with suppress(Exception), quiet():
        return tokenizer_of(recording.model.name)
    rows = json.loads((folder / "config.json").read_bytes()).get("vocab_size", 2**18)
    numbers = WordLevel({f"token{number}": number for number in range(rows)}, unk_token="token0")
    return PreTrainedTokenizerFast(tokenizer_object=Tokenizer(numbers))


def settings_of(recording: Recording) -> ModelConfig:
    """Return the model's public settings."""
    first, adapted = recording.trained[0], recording.model.lora
    rank, alpha, dropout = next(iter(adapted.values()), (8, 8, 0))
    lora = LoraConfig(rank=rank, alpha=alpha, dropout=dropout, targets=tuple(adapted))
    return ModelConfig(
        name=recording.model.name or next(iter(recording.model.classes), "unknown"),
        task="causal_lm" if task_of(recording) == WRITING else "classification",
        dropout=first.dropout,
        dtype="bfloat16" if first.dtype == "bfloat16" else "float32",
        lora=lora if adapted else None,
    )


@dataclass(frozen=True)
class Rebuilt:
    """The model at the start of the first update that was kept.

    Attributes:
        head: The recorder's name for an LM head of the app's own, if there is one.
        whole: Whether it computes what the app's does, so that its quality can be measured.
    """

    model: Model
    settings: ModelConfig
    head: str | None
    whole: bool

    @classmethod
    def of(cls, recording: Recording, first: Turn, tokenizer: Any) -> Self:
        """Build it, or raise the reason why it cannot be."""
        if len(set(recording.model.lora.values())) > 1:
            raise InputError("its LoRA layers differ in rank, α or dropout")
        settings, config = settings_of(recording), read_config(recording.folder / "model")
        sent, text, head = recording.arrays(first.sent), config.get_text_config(), None
        for key in ("quantization_config", TEMPLATE_KEY, SETTINGS_KEY):
            vars(config).pop(key, None)
        text.update(dict.fromkeys(dropout_rates(config), settings.dropout))
        text.pad_token_id = getattr(text, "pad_token_id", None) or tokenizer.pad_token_id or 0
        if settings.lora:
            config.update({SETTINGS_KEY: settings.lora.model_dump(mode="json")})

        task = task_of(recording)
        if task == WRITING and is_bidirectional(config):
            task, settings = _OWN_TASK, settings.model_copy(update={"task": "classification"})
        classifies = task == CLASSIFYING and first.target == "class"
        whole = task == _task_by_class(recording) and not first.own_parameters
        whole &= classifies or (task == WRITING and first.target != "other")
        if task == WRITING:
            own = {sent[k].shape: name for k, name in first.names.items() if name.startswith(OWN)}
            if not _task_by_class(recording):  # a bare backbone
                head = own.get((text.vocab_size, text.hidden_size))
                config.tie_word_embeddings = head is None
            if any(loss_from for *_, loss_from in first.records):  # that much is a public setting
                config.update(
                    {TEMPLATE_KEY: Template(before="", between="", after="").model_dump()}
                )
        elif not whole:
            tied = task in (_TRANSLATING, _FILLING) and config.tie_word_embeddings
            config.update({STAND_IN_KEY: "tied" if tied else "untied"})

        model = in_float32(build_model(config, tokenizer, settings))
        rebuilt = cls(model, settings, head, whole)
        weights = rebuilt._aligned(recording.arrays("base")) | rebuilt.weights(sent, first)
        spare = () if whole else tuple(f"{name}." for name in head_modules(model.network))
        for name, _ in model.network.named_parameters():
            if name not in weights and not name.startswith(spare):
                raise InputError(f"the recording lacks its '{name}'")
        model.set_weights(weights)
        return rebuilt

    def weights(self, arrays: Arrays, turn: Turn) -> Arrays:
        """Return a turn's arrays under the model's names, without those of an app's own head."""
        names = {
            k: "lm_head.weight" if name == self.head else name for k, name in turn.names.items()
        }
        return self._aligned({names[key]: array for key, array in arrays.items() if key in names})

    def update(self, sent: Arrays, reply: Arrays, turn: Turn) -> Arrays:
        """Return Δθ of the parameters that changed. A reply holds weights, or their change."""
        if all(key.isdecimal() for key in reply) and reply.keys() != sent.keys():
            return {}  # places in a list of another length mean nothing
        reply = {k: a for k, a in reply.items() if k in sent and a.shape == sent[k].shape}
        change = {key: array - sent[key] for key, array in reply.items()}
        smaller = min(change, reply, key=lambda arrays: sum(map(np.linalg.norm, arrays.values())))
        return {name: delta for name, delta in self.weights(smaller, turn).items() if delta.any()}

    def _aligned(self, arrays: Arrays) -> Arrays:
        named = {name: array for name, array in arrays.items() if not name.startswith(OWN)}
        if self.whole:
            return align(named, self.model)
        aligned: Arrays = {}
        for name, array in named.items():
            with suppress(InputError):  # the real head's, for which a stand-in has no place
                aligned |= align({name: array}, self.model)
        return aligned
