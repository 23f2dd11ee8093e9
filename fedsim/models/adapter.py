"""What attacks and defenses need to know about a model family."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

from torch import Tensor, nn


class BlockWeights(NamedTuple):
    """Parameter names of a transformer block's four linear layers."""

    attention_in: str
    attention_out: str
    mlp_in: str
    mlp_out: str


class Attention(NamedTuple):
    """A block's attention inputs for n tokens."""

    layer_input: Tensor
    """What the `attention_in` layer reads, shape (n, width)."""
    query: Tensor
    """Already scaled. Like `key` and `value`, shape (n, heads, head width)."""
    key: Tensor
    value: Tensor


class BlockOutput(NamedTuple):
    """The rest of a block's activations for n tokens."""

    mlp_input: Tensor
    """What the `mlp_in` layer reads, shape (n, width)."""
    mlp_hidden: Tensor
    """What the `mlp_out` layer reads, shape (n, MLP width)."""
    hidden: Tensor
    """The residual stream after the block, shape (n, width)."""


class Adapter(ABC):
    """Says where a network's parts are, and runs its blocks one piece at a time."""

    embedding: str
    """Parameter name of the token embedding, shape (vocabulary, width)."""
    positions: str
    """Parameter name of the position embedding, shape (positions, width)."""
    head: str
    """Parameter name of the head, shape (outputs, width). It is `embedding` when tied."""
    blocks: tuple[BlockWeights, ...]
    first_norm: nn.LayerNorm
    """The norm between the embeddings and the first attention layer."""
    final_norm: nn.LayerNorm
    """The norm between the last block and the head."""

    @abstractmethod
    def __init__(self, network: Any) -> None: ...

    @staticmethod
    @abstractmethod
    def dropout_settings(rate: float) -> dict[str, float]:
        """Return the Hugging Face config keys that set every dropout to `rate`."""

    @abstractmethod
    def inputs_by_outputs(self, weight: Tensor) -> Tensor:
        """Return a block's weight matrix, or its update, with shape (inputs, outputs)."""

    @abstractmethod
    def embed(self, tokens: Tensor, positions: Tensor | int) -> Tensor:
        """Return the residual stream before the first block."""

    @abstractmethod
    def start_block(self, index: int, hidden: Tensor) -> Attention:
        """Run a block up to the point where tokens look at each other."""

    @abstractmethod
    def finish_block(self, index: int, hidden: Tensor, attended: Tensor) -> BlockOutput:
        """Run the rest of a block, given the joined heads' output, shape (n, width)."""
