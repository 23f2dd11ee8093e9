import json

import pytest
import torch
from huggingface_hub import is_offline_mode
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing
from transformers import AutoTokenizer, modeling_utils
from transformers.integrations import hub_kernels

from fedsim import InputError, load_model
from fedsim.core.update import fingerprint
from fedsim.models.load import load_causal, load_encoder
from fedsim.models.model import Example
from fedsim.models.untrusted import fetching_only


@pytest.fixture(scope="module", autouse=True)
def tiny():
    """In this file `tiny` is 16 wide, since nothing is attacked."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedsim.models.tiny._WIDTH", 16)
        yield load_model()


@given(st.text() | st.just("a <|endoftext|> b"))
def test_tiny_spells_any_text(tiny, text):
    assert tiny.decode(tiny.encode(text)) == text


def test_tiny_is_one_model_whatever_the_seed(tiny):
    assert fingerprint(load_model(seed=5).weights()) == fingerprint(tiny.weights())


@pytest.mark.parametrize("task", ["causal_lm", "classification"])
def test_padding_changes_no_loss(task, texts):
    model = load_model(task=task)
    batch = [Example(model.encode(text), 1) for text in ("Hi there", *texts[:3])]
    alone = [torch.cat(part) for part in zip(*(model.losses([e]) for e in batch), strict=True)]
    torch.testing.assert_close(list(model.losses(batch)), alone)


def test_untied_head_survives_saving(tmp_path):
    model = load_model(tied=False)
    model.parameter(model.adapter.head).add_(1)
    model.save(tmp_path)
    assert fingerprint(load_model(str(tmp_path)).weights()) == fingerprint(model.weights())


def test_pickled_weights_are_refused(tiny, tmp_path):
    tiny.save(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    torch.save(tiny.network.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match="safetensors"):
        load_model(str(tmp_path))


@pytest.fixture
def edited(tiny, tmp_path, monkeypatch):
    """Save `tiny` with some keys of one of its files changed. No kernel may be asked for."""
    monkeypatch.setattr(
        hub_kernels, "get_kernel_hub", lambda *a, **k: pytest.fail("fetched"), False
    )

    def edited(file, **changes):
        tiny.save(tmp_path)
        stored = json.loads((tmp_path / file).read_bytes()) if (tmp_path / file).exists() else {}
        (tmp_path / file).write_text(json.dumps(stored | changes))
        return str(tmp_path)

    return edited


@pytest.mark.parametrize("load", [load_model, load_causal, load_encoder])
@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"attn_implementation": "someone/kernel@main"}, "code on the hub"),
        ("config.json", {"experts_implementation": "someone/kernel"}, "code on the hub"),
        ("config.json", {"quantization_config": {"quant_method": "fp8"}}, "quantized by fp8"),
        ("adapter_config.json", {"megatron_config": {"a": 1}}, "would import code"),
    ],
)
def test_folder_that_names_code_is_refused(load, file, changes, message, edited):
    with pytest.raises(InputError, match=message):
        load(edited(file, **changes))


def test_folder_that_asks_for_flash_attention_loads_without_it(edited):
    model = load_model(edited("config.json", attn_implementation="flash_attention_2"))
    assert model.network.config._attn_implementation == "sdpa"


def test_no_family_can_fetch_a_kernel_or_another_model_while_a_folder_loads(edited):
    with fetching_only(edited("config.json")):
        with pytest.raises(FileNotFoundError, match="code from the hub"):
            hub_kernels.get_kernel_hub("someone/kernel")
        assert is_offline_mode()


def test_token_without_a_row_is_refused(tiny, edited):
    added = json.loads(tiny.tokenizer.backend_tokenizer.to_str())["added_tokens"]
    word = added[0] | {"id": 1779, "content": "4711", "special": False}
    with pytest.raises(InputError, match="token id 1779, but its embedding has only 1,779"):
        load_model(edited("tokenizer.json", added_tokens=[*added, word]))
    special = load_model(edited("tokenizer.json", added_tokens=[*added, word | {"special": True}]))
    assert max(special.encode("It is 4711.")) < 1779


def test_model_that_is_not_causal_is_refused_by_name(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "t5"}')
    with pytest.raises(InputError, match="cannot learn to predict the next token"):
        load_model(str(tmp_path))


def test_hub_model_with_only_pickles_asks_no_conversion_service(tiny, monkeypatch):
    asked = []
    monkeypatch.setattr(modeling_utils, "cached_file", lambda *args, **kwargs: None)
    monkeypatch.setattr(modeling_utils, "auto_conversion", lambda *a, **k: asked.append(a))
    with pytest.raises(OSError, match=r"model\.safetensors"):
        modeling_utils._get_resolved_checkpoint_files(
            "someone/only-bin", None, None, True, None, False
        )
    assert asked == []


def test_trained_classifier_keeps_the_order_of_its_head(tmp_path):
    trained = load_model(task="classification", labels=["spam", "ham"])
    trained.save(tmp_path)
    again = load_model(str(tmp_path), task="classification", labels=["ham", "spam"])
    assert again.network.config.label2id == {"spam": 0, "ham": 1}
    assert fingerprint(again.weights()) == fingerprint(trained.weights())


def test_plain_text_gets_the_start_token_that_its_tokenizer_adds(tiny, tmp_path):
    tiny.save(tmp_path)
    tokenizer, start = AutoTokenizer.from_pretrained(tmp_path), tiny.tokenizer.eos_token_id
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        "<|endoftext|> $A", special_tokens=[("<|endoftext|>", start)]
    )
    tokenizer.save_pretrained(tmp_path)
    model = load_model(str(tmp_path))
    assert model.example("My code").ids == (start, *tiny.encode("My code"))
    assert model.cut(model.encode("My code is 4711."), 2) == (start, *tiny.encode("My"))
    assert model.encode_part(" 47") == tiny.encode(" 47")


def test_chat_template_that_prints_the_date_gets_a_fixed_one(tiny, tmp_path):
    tiny.save(tmp_path)
    model = load_model(str(tmp_path))
    model.tokenizer.chat_template = (
        "{{ strftime_now('%d %b %Y') }}{% for m in messages %}: {{ m.content }}{% endfor %}"
    )
    model.use_template("chat")
    assert model.template.before == "26 Jul 2024: "
