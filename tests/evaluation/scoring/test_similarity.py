import pytest

from fedsim import Sentence
from fedsim.evaluation.scoring.similarity import sentence_metrics, token_metrics


def sentences(*texts):
    return [Sentence(ids=tuple(text.encode()), text=text) for text in texts]


def test_token_metrics_by_hand():
    assert token_metrics({1, 2, 3, 4}, [3, 4, 4, 9]) == pytest.approx(
        {"token_precision": 2 / 3, "token_recall": 1 / 2, "token_f1": 4 / 7}
    )
    assert set(token_metrics({1}, []).values()) == {0}


def test_rouge_by_hand():
    scores = sentence_metrics(
        sentences("the cat sat on the mat"), sentences("The mat, the cat sat")
    )
    assert scores == pytest.approx(
        {
            "exact_match": 0,
            "rouge1": 10 / 11,
            "rouge2": 6 / 9,
            "rougeL": 6 / 11,
            "guess_rougeL": 6 / 11,
        }
    )


def test_one_guess_reads_every_copy_of_its_record_and_no_other():
    assert sentence_metrics(sentences("a b", "a b"), sentences("a b"))["exact_match"] == 1
    assert sentence_metrics(sentences("a b", "a b c"), sentences("a b"))["rouge1"] == 0.5


def test_guessing_more_does_not_pay():
    assert sentence_metrics(sentences("a b"), sentences("c", "a b", "d", "e"))["rouge1"] == 0.25


def test_exact_match_wins_the_pairing_in_any_script():
    truths = sentences("привет мир", "Привет, мир!", "= =")
    assert set(sentence_metrics(truths, truths[::-1]).values()) == {1}
