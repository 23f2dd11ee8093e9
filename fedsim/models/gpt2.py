"""The adapter for GPT-2 and models of its shape."""

from typing import Any

from torch import Tensor

from fedsim.models.adapter import Adapter, Attention, BlockOutput, BlockWeights


class Gpt2Adapter(Adapter):
    """Wraps `GPT2LMHeadModel` and `GPT2ForSequenceClassification`."""

    def __init__(self, network: Any) -> None:
        self._body = body = network.transformer
        names = {parameter: name for name, parameter in network.named_parameters()}
        head = network.score if hasattr(network, "score") else network.lm_head
        self.embedding = names[body.wte.weight]
        self.positions = names[body.wpe.weight]
        self.head = names[head.weight]
        self.blocks = tuple(
            BlockWeights(
                attention_in=names[block.attn.c_attn.weight],
                attention_out=names[block.attn.c_proj.weight],
                mlp_in=names[block.mlp.c_fc.weight],
                mlp_out=names[block.mlp.c_proj.weight],
            )
            for block in body.h
        )
        self.first_norm = body.h[0].ln_1
        self.final_norm = body.ln_f

    @staticmethod
    def dropout_settings(rate: float) -> dict[str, float]:
        return dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), rate)

    def inputs_by_outputs(self, weight: Tensor) -> Tensor:
        return weight  # Conv1D stores it that way round

    def embed(self, tokens: Tensor, positions: Tensor | int) -> Tensor:
        return self._body.wte.weight[tokens] + self._body.wpe.weight[positions]

    def start_block(self, index: int, hidden: Tensor) -> Attention:
        block = self._body.h[index]
        normed = block.ln_1(hidden)
        projected = block.attn.c_attn(normed).unflatten(-1, (3, block.attn.num_heads, -1))
        query, key, value = projected.unbind(-3)
        return Attention(normed, query * block.attn.scaling, key, value)

    def finish_block(self, index: int, hidden: Tensor, attended: Tensor) -> BlockOutput:
        block = self._body.h[index]
        hidden = hidden + block.attn.c_proj(attended)
        normed = block.ln_2(hidden)
        activated = block.mlp.act(block.mlp.c_fc(normed))
        return BlockOutput(normed, activated, hidden + block.mlp.c_proj(activated))
