import runpy

import pytest
import torch
import transformers
from tokenizers import SentencePieceBPETokenizer

from fedsim import InputError, NotApplicable, Observation, load_model
from fedsim.attacks.inversion.sparse.fields.attack import TemplateFields
from fedsim.attacks.inversion.sparse.fields.forms import Form, token_text, tokenize
from fedsim.attacks.runner import choose_attacks
from fedsim.models.model import Model

FORMS = [{"text": "The door code is {code}."}, {"text": "My {pet} lives near the river."}]
FIELDS = {"code": r"\d{4}"}


@pytest.mark.parametrize("loss", [None, pytest.param("response", marks=pytest.mark.slow)])
def test_field_is_read_and_a_form_that_is_absent_is_left_out(loss, root, texts):
    model = load_model(lora={"rank": 32}, loss=loss)
    batch = [model.example(text) for text in ("The door code is 4821.", *texts[:3])]
    step = runpy.run_path(str(root / "benchmarks/common.py"))["client_step"]
    torch.manual_seed(0)
    update, _ = step(model, batch, lr=5e-5, optimizer=torch.optim.AdamW)
    guess = TemplateFields(forms=FORMS, fields=FIELDS).run(Observation(model, update))
    assert [(s.ids, s.verified) for s in guess.sequences] == [(batch[0].ids, False)]


def test_tokenizer_that_marks_a_texts_start_gives_the_records_own_tokens(tiny):
    pieces, text = SentencePieceBPETokenizer(), "My cat , 0 is ill."
    pieces.train_from_iterator([text] * 2, show_progress=False)
    model = Model(tiny.network, transformers.PreTrainedTokenizerFast(tokenizer_object=pieces))
    opening, place = tokenize(Form(text="My {pet} , 0 is ill."), {}, model)
    first, pet, *rest = model.encode(text)
    (typed,) = place.typings(token_text(model, pet))
    assert (opening, typed.past_fixed(rest[0]).steps) == ((first,), (*rest[1:],))


def test_update_with_no_signal_gives_nothing(without_signal):
    seen = without_signal(load_model(lora={"rank": 32}))
    assert TemplateFields(forms=FORMS).run(seen).sequences == ()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"forms": [{"text": "No field."}]}, "with braces"),
        ({"forms": [{"text": "Open {field"}]}, "expected '}'"),
        ({"forms": FORMS, "fields": {"code": "(\\d"}}, "'code' is no regular expression"),
        ({"forms": FORMS, "fields": {"coed": "\\d"}}, "no form has the field 'coed'"),
    ],
)
def test_bad_form_is_named(options, message):
    with pytest.raises(InputError, match=message):
        choose_attacks([{"name": "template_fields", **options}])


@pytest.mark.parametrize(
    ("forms", "reason"),
    [
        ([], "needs `forms`"),
        ([{"text": "{name} is ill."}], "starts with"),
        ([{"text": "On and on. " * 500 + "{end}"}], "longer than"),
    ],
)
def test_what_it_cannot_read_is_named(forms, reason, observe, texts):
    seen = observe(load_model(lora={"rank": 8}), texts[:1])
    with pytest.raises(NotApplicable, match=reason):
        TemplateFields(forms=forms).run(seen)
