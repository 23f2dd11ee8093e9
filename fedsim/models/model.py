"""A network with its tokenizer, its loss and its adapter."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy
from torch.nn.utils.rnn import pad_sequence

from fedsim.config import Task
from fedsim.errors import InputError
from fedsim.models.adapter import Adapter
from fedsim.models.gpt2 import Gpt2Adapter
from fedsim.update import Arrays

_ADAPTERS: dict[str, type[Adapter]] = {"gpt2": Gpt2Adapter}
_IGNORED = -100


@dataclass(frozen=True)
class Example:
    """A record as the model reads it."""

    ids: tuple[int, ...]
    label: int | None = None


def adapter_for(family: str) -> type[Adapter]:
    """Return the adapter for a Hugging Face `model_type`."""
    if family not in _ADAPTERS:
        raise InputError(
            f"model.name: '{family}' models are not supported. "
            "Use tiny or a GPT-2 model, such as distilbert/distilgpt2."
        )
    return _ADAPTERS[family]


class Model:
    """A Hugging Face network and its tokenizer.

    Attributes:
        network: The torch module.
        tokenizer: Its tokenizer.
        adapter: Where its embeddings, blocks and head are.
        task: `causal_lm` if it has a language-model head, else `classification`.
    """

    def __init__(self, network: Any, tokenizer: Any) -> None:
        self.network = network
        self.tokenizer = tokenizer
        self.adapter = adapter_for(network.config.model_type)(network)
        predicts_tokens = network.get_output_embeddings() is not None
        self.task: Task = "causal_lm" if predicts_tokens else "classification"

    @property
    def tied(self) -> bool:
        """Whether the head and the token embedding are one matrix."""
        return self.adapter.head == self.adapter.embedding

    @property
    def max_length(self) -> int:
        """The most tokens that one record can have."""
        return self.network.config.max_position_embeddings

    def parameter(self, name: str) -> Tensor:
        """Return one parameter's current value."""
        return self.network.get_parameter(name).detach()

    def weights(self) -> Arrays:
        """Return a copy of θ. A tied head appears once, as the embedding."""
        return {k: p.detach().cpu().numpy().copy() for k, p in self.network.named_parameters()}

    def set_weights(self, weights: Arrays) -> None:
        """Overwrite the named parameters."""
        for name, array in weights.items():
            self.parameter(name).copy_(torch.tensor(array))

    def trainable(self, frozen: Iterable[str] = ()) -> dict[str, nn.Parameter]:
        """Return the parameters that none of the `clients.frozen` entries names."""
        adapter = self.adapter
        parts = {"embeddings": [adapter.embedding, adapter.positions], "head": [adapter.head]}
        everything = dict(self.network.named_parameters())
        excluded: set[str] = set()
        for entry in frozen:
            names = parts.get(entry) or [name for name in everything if fnmatchcase(name, entry)]
            if not names:
                raise InputError(
                    f"clients.frozen: '{entry}' matches no parameter. Use embeddings, head, "
                    f"or a pattern for names such as {adapter.blocks[0].mlp_in}."
                )
            excluded.update(names)
        if len(excluded) == len(everything):
            raise InputError("clients.frozen: every parameter is frozen. Leave some to train.")
        return {name: p for name, p in everything.items() if name not in excluded}

    def encode(self, text: str) -> tuple[int, ...]:
        """Tokenize text. No special token is added, and text that spells one stays text."""
        return tuple(
            self.tokenizer.encode(
                text, add_special_tokens=False, split_special_tokens=True, verbose=False
            )
        )

    def decode(self, ids: Iterable[int]) -> str:
        """Return the text of token ids, without special tokens."""
        return self.tokenizer.decode(
            list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False
        )

    def predict(self, batch: Sequence[Example]) -> tuple[Tensor, Tensor]:
        """Run the network on a padded batch.

        Returns:
            Logits of shape (examples, predictions, classes), and targets of shape
            (examples, predictions), negative where there is nothing to predict.
        """
        device = self.network.device
        rows = [torch.tensor(example.ids, device=device) for example in batch]
        padded = pad_sequence(rows, batch_first=True, padding_value=_IGNORED)
        real = padded != _IGNORED
        logits = self.network(
            input_ids=padded.where(real, self.network.config.pad_token_id or 0),
            attention_mask=real.long(),
            # One row an example, or per-example gradients of the positions get mixed.
            position_ids=torch.arange(real.shape[1], device=device).repeat(len(batch), 1),
            use_cache=False,
        ).logits
        if self.task == "classification":
            return logits[:, None], torch.tensor([[e.label] for e in batch], device=device)
        return logits, nn.functional.pad(padded[:, 1:], (0, 1), value=_IGNORED)

    def losses(self, batch: Sequence[Example]) -> tuple[Tensor, Tensor]:
        """Return each example's summed cross-entropy, and its number of predictions."""
        logits, targets = self.predict(batch)
        losses = cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
        return losses.view_as(targets).sum(1), (targets != _IGNORED).sum(1)

    def save(self, folder: Path) -> None:
        """Write the network and tokenizer as `save_pretrained` does."""
        self.network.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)
