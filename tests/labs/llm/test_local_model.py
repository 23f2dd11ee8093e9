import copy

import pytest
import torch
from transformers import AutoModelForCausalLM, BloomConfig, GPTNeoConfig, LlamaConfig

from fedsim import Prompt
from fedsim.labs.llm.base import CutOff, Message, first_named
from fedsim.labs.llm.local import LocalModel
from fedsim.models.load import quiet

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    "{{ m.role }}: {{ m.content }}\n{% endfor %}assistant:"
)
SHAPE = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.5,
}


@pytest.fixture(params=["gpt2", "llama", "bloom", "neo"], scope="module")
def model(request, narrow):
    tokenizer = copy.deepcopy(narrow.tokenizer)
    tokenizer.chat_template = TEMPLATE
    shape = SHAPE | {"vocab_size": len(tokenizer), "eos_token_id": 0}
    configs = {"llama": LlamaConfig(**shape, intermediate_size=32), "bloom": BloomConfig(**shape)}
    configs["neo"] = GPTNeoConfig(
        **shape, num_layers=2, attention_types=[[["global", "local"], 1]], window_size=30
    )
    with quiet(), torch.random.fork_rng():
        torch.manual_seed(0)
        config = configs.get(request.param)
        network = AutoModelForCausalLM.from_config(config).eval() if config else narrow.network
    local = LocalModel(request.param, network, tokenizer)
    assert local._tree.shared == (request.param in ("gpt2", "llama"))
    return local, network, tokenizer


def prompts_and_ids(texts, tokenizer):
    pairs = [(texts[n % 2], texts[n]) for n in (*range(14), 3)]
    prompts = [Prompt((Message("system", rules), Message("user", text))) for rules, text in pairs]
    return prompts, [tokenizer.encode(f"user: {a}\n\n{b}\nassistant:") for a, b in pairs]


def test_shared_prompts_get_the_replies_that_they_would_get_alone(model, texts):
    local, network, tokenizer = model
    prompts, starts = prompts_and_ids(texts, tokenizer)
    alone = [
        network.generate(torch.tensor([ids]), max_new_tokens=3, do_sample=False, pad_token_id=0)
        for ids in starts[::3]
    ]
    expected = [
        tokenizer.decode(out[0, len(ids) :]) for out, ids in zip(alone, starts[::3], strict=True)
    ]
    for _ in range(2):  # the second time, it starts from what it kept
        assert local.reply(prompts, max_tokens=3)[::3] == expected


def test_reply_that_reaches_the_limit_is_marked(narrow):
    local = LocalModel("tiny", narrow.network, narrow.tokenizer)
    (reply,) = local.reply([Prompt((Message("user", "Hello"),))], max_tokens=2)
    assert isinstance(reply, CutOff)


def test_options_get_the_probability_of_their_own_tokens(model, texts):
    local, network, tokenizer = model
    prompts, starts = prompts_and_ids(texts, tokenizer)
    options = [" my", " my mother", " Ada bank", " Ada tax"]

    @torch.no_grad()
    def chance(start, option):
        ids = tokenizer.encode(option)
        logits = network(torch.tensor([start + ids])).logits[0, len(start) - 1 : -1]
        return logits.double().softmax(1)[range(len(ids)), ids].prod()

    for found, start in list(zip(local.choose(prompts, options), starts, strict=True))[::5]:
        exact = torch.stack([chance(start, option) for option in options])
        exact[0] -= exact[1]
        assert found == pytest.approx((exact / exact.sum()).tolist(), rel=1e-2)


@pytest.mark.parametrize(
    ("text", "options", "chosen"),
    [
        ("**not interested**, not Interested", ["Interested", "Not interested"], 1),
        ("Nobody knows", ["no", "yes"], None),
        ("45k or 4", ["4", "45"], 1),
        ("4.5", ["4", "4.5"], 1),
    ],
)
def test_an_option_is_read_from_text_only_as_a_whole(text, options, chosen):
    assert first_named(text, options) == [float(index == chosen) for index in range(2)]
