"""Adapters and checkpoints as people really train and save them."""

import json
import zipfile

import pytest
import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict, set_peft_model_state_dict
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig, LlamaForCausalLM

from fedsim import Guess, InputError, Sentence, attack_run, attack_update, load_model
from fedsim.attacks.inversion.auto import Sequences
from fedsim.attacks.inversion.dager.attack import SpanCheck
from fedsim.models import four_bit
from fedsim.models.load import clone
from fedsim.models.model_for_weights import load_for
from fedsim.models.saved_weights import read_weights

TEXTS = ["My alarm code is 4711.", "Call the doctor on Monday, and do not be late."]
BRIEF = {"name": "sequences", "seconds": 0.1}


@pytest.fixture(scope="module", autouse=True)
def tiny():
    """In this file `tiny` is 128 wide, which is enough for two sentences."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedsim.models.tiny._WIDTH", 128)
        yield load_model()


@pytest.fixture(scope="module")
def base(tiny, tmp_path_factory):
    folder, sizes = tmp_path_factory.mktemp("base"), {"hidden_size": 192, "intermediate_size": 384}
    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=len(tiny.tokenizer),
        num_hidden_layers=3,
        num_attention_heads=3,
        tie_word_embeddings=True,
        **sizes,
    )
    LlamaForCausalLM(config).save_pretrained(folder)
    tiny.tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture
def step(tiny):
    def step(network, side="right"):
        rows = [torch.tensor(tiny.encode(text)) for text in TEXTS]
        labels = torch.nn.utils.rnn.pad_sequence(rows, True, -100, side)
        network(
            labels.clamp(min=0), attention_mask=(labels >= 0).long(), labels=labels
        ).loss.backward()
        torch.optim.SGD(network.parameters(), lr=0.01).step()
        return network

    return step


@pytest.fixture
def adapter(base):
    def adapter(change=lambda network: None, **options):
        change(network := AutoModelForCausalLM.from_pretrained(base))
        options = {"r": 32, "lora_alpha": 64, "target_modules": ["q_proj", "v_proj"]} | options
        return get_peft_model(network, LoraConfig(task_type="CAUSAL_LM", **options)).train()

    return adapter


@pytest.fixture
def attack(base, step, tmp_path):
    def attack(network, sent=None, **options):
        (sent or network).save_pretrained(tmp_path / "before")
        step(network).save_pretrained(tmp_path / "after")
        files = {"before": tmp_path / "before", "after": tmp_path / "after"}
        return attack_update(base, **{"attack": BRIEF} | files | options)

    return attack


def verified(finding):
    return {sentence.text for sentence in finding.guess.sequences if sentence.verified}


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_saved_head_of_a_tied_model_and_added_tokens_are_read(adapter, attack, tiny):
    assert verified(attack(adapter(modules_to_save=["lm_head"]))) == set(TEXTS)
    grown = adapter(
        lambda n: n.resize_token_embeddings(len(tiny.tokenizer) + 1, mean_resizing=False)
    )
    assert verified(attack(grown)) == set(TEXTS)


def test_client_of_lower_rank_is_read(adapter, attack):
    wide, narrow = adapter(r=64, lora_alpha=128), adapter()
    state = get_peft_model_state_dict(wide).items()
    set_peft_model_state_dict(narrow, {k: t[:32] if "lora_A" in k else t[:, :32] for k, t in state})
    assert verified(attack(narrow, sent=wide)) == set(TEXTS)


def test_first_round_needs_no_before_but_another_draw_is_refused(adapter, attack):
    assert verified(attack(adapter(), before=None)) == set(TEXTS)
    with pytest.raises(InputError, match="different A"):
        attack(adapter(), sent=adapter())
    with pytest.raises(InputError, match="did not begin at zero"):
        attack(adapter(init_lora_weights=False), before=None)


def test_attack_that_reads_little_names_the_cause(adapter, attack):
    assert "LoRA's dropout of 0.05" in attack(adapter(lora_dropout=0.05)).remark


@pytest.mark.slow
def test_adapter_on_the_mlps_is_read(adapter, attack):
    finding = attack(adapter(target_modules=["up_proj", "down_proj"]), attack="sequences")
    assert {sentence.text for sentence in finding.guess.sequences} == set(TEXTS)


@pytest.mark.slow
def test_adapter_with_only_a_trained_is_read(adapter, attack):
    finding = attack(adapter(init_lora_weights="mica"), attack="sequences")
    assert {sentence.text for sentence in finding.guess.sequences} & set(TEXTS)


@pytest.mark.parametrize("name", ["tiny", "llama"])
def test_records_that_were_padded_on_the_left_are_read(name, base, step):
    name = "tiny" if name == "tiny" else str(base)
    trained = step(load_model(name).network, side="left").state_dict()
    assert verified(attack_update(name, attack="span_check", after=trained)) == set(TEXTS)


def test_four_bit_base_is_found_where_no_file_names_it(adapter, attack, caplog):
    assert verified(attack(adapter(lambda n: four_bit.round_base(n, "fp4")))) == set(TEXTS)
    assert "quantize=fp4" in caplog.text


def test_span_check_that_reads_an_adapter_runs_once(adapter, attack, monkeypatch):
    calls, run = [], SpanCheck.run
    monkeypatch.setattr(SpanCheck, "run", lambda *given: calls.append(given) or run(*given))
    assert (verified(attack(adapter())), len(calls)) == (set(TEXTS), 1)


def test_four_bit_levels_are_the_papers(tiny):
    """Those of NF4 are in appendix E of Dettmers et al."""
    network = clone(tiny).network
    four_bit.round_base(network, "nf4")
    blocks = network.transformer.h[0].mlp.c_fc.weight.T.reshape(-1, 64)
    levels = (blocks / blocks.abs().amax(1, keepdim=True)).round(decimals=3).unique().tolist()
    assert len(levels) == 16
    assert [levels[n] for n in (1, 7, 8, 14)] == pytest.approx([-0.696, 0, 0.080, 0.723])
    assert torch.equal(network.lm_head.weight, tiny.network.lm_head.weight)


def test_model_whose_config_says_four_bits_is_rounded_or_unpacked(base, tmp_path):
    (model := load_model(str(base))).save(tmp_path)
    said = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    config = json.loads((tmp_path / "config.json").read_text()) | {"quantization_config": said}
    (tmp_path / "config.json").write_text(json.dumps(config))
    name = "model.layers.0.mlp.up_proj.weight"
    rounded = load_model(str(base), lora={"targets": ["q_proj"]}, quantize="nf4").parameter(name)
    assert torch.equal(load_model(str(tmp_path)).parameter(name), rounded)
    assert not torch.equal(model.parameter(name), rounded)

    stored = {key: model.parameter(key) for key in model.own}
    state = json.dumps({"blocksize": 64, "shape": [384, 192]}).encode()
    stored |= {
        name: torch.full((384 * 96, 1), 0x12, dtype=torch.uint8),
        f"{name}.absmax": torch.full((384 * 3,), 0.5),
        f"{name}.quant_map": torch.arange(16.0),
        f"{name}.quant_state.bitsandbytes__nf4": torch.tensor(list(state), dtype=torch.uint8),
    }
    save_file(stored, tmp_path / "model.safetensors")
    assert load_model(str(tmp_path)).parameter(name)[0, :4].tolist() == [0.5, 1, 0.5, 1]


def test_run_on_a_four_bit_base_is_attacked_again(run_small):
    settings = "model={lora: {rank: 32}, quantize: nf4_double}", "clients={count: 1, batch_size: 1}"
    run = run_small(*settings, "eavesdrop.keep=first")
    (finding,) = attack_run(run, "span_check")
    assert len(verified(finding)) == 1


def test_folder_holds_only_what_transformers_would_load(tiny, step, tmp_path):
    step(clone(tiny).network).save_pretrained(tmp_path, max_shard_size="500KB")
    save_file(
        {k: t.clone() for k, t in tiny.network.state_dict().items()},
        tmp_path / "model_old.safetensors",
    )
    assert verified(attack_update("tiny", attack="span_check", after=tmp_path)) == set(TEXTS)
    min(tmp_path.glob("model-*")).unlink()
    with pytest.raises(InputError, match="which is missing"):
        attack_update("tiny", after=tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"r": "32"}, "r: Input should be a valid integer"),
        ({"r": 10**7}, "r: Input should be less"),
        ({"r": 16_000}, "has the rank 16,000"),
        ({"lora_alpha": None}, "lora_alpha"),
        ({"bias": "yes"}, "config does not fit"),
        ({"target_modules": "("}, "config does not fit"),
        ({"base_model_name_or_path": 5}, "base_model_name_or_path"),
        ({"trainable_token_indices": [3]}, "trainable_token_indices"),
    ],
)
def test_bad_adapter_config_is_named(change, message, adapter, base, tmp_path):
    adapter().save_pretrained(tmp_path)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(InputError, match=message):
        attack_update(base, after=tmp_path)


@pytest.mark.parametrize(
    ("stored", "message"),
    [
        ({"a": torch.zeros(1).expand(200_000, 200_000)}, "the limit for this model"),
        ({"a": torch.zeros(2, device="meta")}, "has no values"),
        ({"a": torch.eye(2).to_sparse()}, "is sparse"),
        ({"net": {"a": torch.zeros(2)}}, "'net' is no array"),
    ],
)
def test_pickle_without_plain_arrays_is_named(stored, message, tmp_path):
    torch.save(stored, tmp_path / "a.pt")
    with pytest.raises(InputError, match=message):
        attack_update("tiny", after=tmp_path / "a.pt")


@pytest.mark.parametrize("role", ["update", "after"])
def test_archive_far_larger_than_the_model_is_refused_unread(role, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("a.npy", bytes(80_000_000))
    with pytest.raises(InputError, match="unpacks to 80 MB"):
        attack_update("tiny", **{role: tmp_path / "a.npz"})


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_added_token_keeps_its_text_or_gets_a_placeholder(adapter, base, tiny, tmp_path):
    size = len(tiny.tokenizer)
    adapter(lambda n: n.resize_token_embeddings(size + 1, mean_resizing=False)).save_pretrained(
        tmp_path
    )

    def text():
        saved = read_weights(tmp_path / "adapter_model.safetensors", name="", most_bytes=2**30)
        return load_for(str(base), saved).decode([size])

    assert text() == f"<token {size}>"
    (tokenizer := AutoTokenizer.from_pretrained(base)).add_tokens("Zorblax")
    tokenizer.save_pretrained(tmp_path)
    assert text() == "Zorblax"


def test_four_bit_base_beyond_the_span_check_is_told_from_guessed_sentences(
    adapter, base, step, tmp_path, tiny, caplog
):
    step(adapter(lambda n: four_bit.round_base(n, "nf4"), r=4)).save_pretrained(tmp_path)

    class Knows(Sequences):
        def run(self, observation):
            return Guess(sequences=[Sentence(ids=tiny.encode(text), text=text) for text in TEXTS])

    attack_update(base, attack=Knows(), after=tmp_path)
    assert "quantize=nf4." in caplog.text


def test_adding_lora_lets_no_library_fetch_a_kernel(monkeypatch):
    """peft imports bitsandbytes if that is installed, which asks the hub for code."""
    import kernels
    import peft

    monkeypatch.setattr(peft, "inject_adapter_in_model", lambda *_: kernels.get_kernel("a/b"))
    with pytest.raises(InputError, match="code from the hub"):
        load_model(lora={})
