"""A round on `tiny` with sentences that a person typed, computed as each frame is asked for."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from functools import cache, cached_property

import numpy as np
import torch

from fedsim.attacks.base import Hints, Observation
from fedsim.attacks.inversion.auto import Sequences
from fedsim.attacks.runner import attempt
from fedsim.attacks.tokens.embedding_rows import EmbeddingTokens
from fedsim.core.config.schema import ClientsConfig
from fedsim.core.errors import InputError
from fedsim.core.escape import printable
from fedsim.core.ground_truth import GroundTruth
from fedsim.core.privacy import DpEvent
from fedsim.core.results import NO_SIGNAL, Guess
from fedsim.core.update import Arrays
from fedsim.data.messages import generate_messages
from fedsim.defenses.dp.accounting import calibrate_noise, guarantee
from fedsim.defenses.dp.dp_sgd import DpSgd
from fedsim.evaluation.report import formats
from fedsim.evaluation.report.sentences import side_by_side
from fedsim.evaluation.report.update_picture import UpdatePicture, draw_update
from fedsim.evaluation.scoring.similarity import token_metrics
from fedsim.labs.explorer.masks import masked_sum
from fedsim.labs.explorer.reading import lay_open
from fedsim.labs.explorer.source import Frame, Progress, Source, Typed
from fedsim.models.load import clone, load_model
from fedsim.models.model import Example, Model
from fedsim.models.training.evaluate import measure_utility
from fedsim.models.training.job import Job
from fedsim.models.training.sgd import train_minibatches

EXAMPLES: Typed = (
    ("My alarm code is 4711.", "Please don't tell Omar about my insomnia."),
    ("Leo will be fired on Monday.", "The spare key is under the piano."),
    ("Ada owes Ben 950 dollars.", "I was diagnosed with asthma in March."),
)
# All of a round's tokens then number fewer than `tiny` is wide, so that even the sum is read fast.
MOST_SENTENCES, MOST_TOKENS = 3, 48
_RATE, _PRIVATE_RATE = 0.03, 0.2  # clipped gradients are shorter
_DELTA = 1e-5
# Close together where the sentences vanish. The last stops are set by their ε.
_NOISE = (0.0002, 0.001, 0.003, 0.005, 0.006, 0.007, 0.008, 0.01, 0.014, 0.02, 0.05, 0.2)
_BUDGETS = (8, 1)
_SEARCH_SECONDS = 6
_HELD_OUT = 24


def seated(texts: Sequence[str]) -> Typed:
    """Deal `--text` to the clients in turn, in place of the examples."""
    hands = (tuple(texts[client :: len(EXAMPLES)]) for client in range(len(EXAMPLES)))
    return tuple(own + usual[len(own) :] for own, usual in zip(hands, EXAMPLES, strict=True))


class TypedRound(Source):
    """Three clients take one step of SGD, each on all of its sentences."""

    def __init__(self, sentences: Typed = EXAMPLES) -> None:
        """Raise `InputError` unless every client has something to train on."""
        if len(sentences) != len(EXAMPLES):
            raise InputError(f"Give sentences for {len(EXAMPLES)} clients.")
        self._sentences, self._model = sentences, _tiny()
        self._batches = [_batch(self._model, *numbered) for numbered in enumerate(sentences)]
        self._frames: dict[str, Frame] = {}
        self._guesses: dict[int, Guess] = {}

    def with_sentences(self, sentences: Typed) -> "TypedRound":
        return self if sentences == self._sentences else TypedRound(sentences)

    def frame_keys(self) -> Iterator[str]:
        yield from ("overview", "round/1", "masks/1/everyone", "masks/1/dropout")
        for client in range(len(EXAMPLES)):
            yield from (f"update/1/{client}", f"reading/1/{client}")
        yield from (f"noise/{level}" for level in range(len(_noise_levels())))

    def frame(self, key: str, progress: Progress) -> Frame:
        if key not in self._frames:
            frame = self._compute(key.split("/"), progress)
            progress("Done")  # which raises if an attack was cut short, so that it is not kept
            self._frames[key] = frame
        return self._frames[key]

    def _compute(self, key: list[str], progress: Progress) -> Frame:
        match key:
            case ["round", _]:
                return self._round(progress)
            case ["update", _, client]:
                picture = self._picture(self._updates[int(client)], rows=20, typical=4)
                return {"picture": asdict(picture), "used": self._tokens(int(client))}
            case ["reading", _, client]:
                guess = self._guess(int(client), progress)
                opened = lay_open(self._seen(self._updates[int(client)]), guess.sequences or ())
                return opened | self._beside_truth(guess, [int(client)])
            case ["noise", level]:
                return self._noise(_noise_levels()[int(level)][0], progress)
            case ["masks", _, who]:
                return self._masks(len(EXAMPLES) - 1 if who == "dropout" else None, progress)
        return {
            "kind": "typed",
            "sentences": self._sentences,
            "most_sentences": MOST_SENTENCES,
            "rounds": [{"number": 1, "targets": list(range(len(EXAMPLES)))}],
            "levels": [
                {"noise": noise, "epsilon": epsilon, "label": formats.epsilon(epsilon)}
                for noise, epsilon in _noise_levels()
            ],
            "delta": _DELTA,
        }

    def _round(self, progress: Progress) -> Frame:
        progress("The clients train")
        layer = self._model.adapter.name(self._model.adapter.blocks[0]["attention_in"][0].weight)
        clients = [
            {"client": client, "numbers": update[layer].ravel()[:8].tolist()}
            | self._beside_truth(self._guess(client, progress), [client])
            for client, update in enumerate(self._updates)
        ]
        return {"weights": sum(map(np.size, self._updates[0].values())), "clients": clients}

    def _noise(self, multiplier: float, progress: Progress) -> Frame:
        """Everyone trains with DP-SGD, and client 0 is attacked."""
        progress("The clients clip their gradients, and add noise")
        private = DpSgd(noise_multiplier=multiplier, delta=_DELTA)
        updates = [self._train(client, private) for client in range(len(EXAMPLES))]
        trained = clone(self._model)
        trained.set_weights(
            {k: w + np.mean([u[k] for u in updates], 0) for k, w in trained.weights().items()}
        )
        progress("The server searches client 0's update")
        guess, used = self._attack(updates[0], [0]), self._tokens(0)
        tokens = EmbeddingTokens().run(self._seen(updates[0])).tokens or ()
        blind = [token for other in _held_out()[: len(self._batches[0])] for token in other.ids]
        return self._beside_truth(guess, [0]) | {
            "picture": asdict(self._picture(updates[0], rows=7, typical=3, tokens=used)),
            "tokens": [printable(self._model.decode([token])) for token in tokens[:60]],
            "token_f1": [token_metrics(used, named)["token_f1"] for named in (tokens, blind)],
            "perplexity": [
                _perplexity(_tiny()),
                measure_utility(trained, _held_out())["perplexity"],
            ],
        }

    def _masks(self, dropout: int | None, progress: Progress) -> Frame:
        survivors = [client for client in range(len(EXAMPLES)) if client != dropout]
        tokens = [token for client in survivors for token in self._batches[client][0].ids[:3]]
        stages = []
        for stage in masked_sum(dict(enumerate(self._updates)), dropout=dropout):
            progress("The server adds the masked uploads, and attacks each total")
            picture = self._picture(stage.total, rows=9, typical=3, tokens=tokens)
            stages.append(
                {"added": stage.added, "masks": stage.masks, "removed": stage.removed}
                | {"picture": asdict(picture)}
                | self._beside_truth(self._attack(stage.total, survivors), survivors)
            )
        return {"dropout": dropout, "stages": stages}

    @cached_property
    def _updates(self) -> list[Arrays]:
        return [self._train(client) for client in range(len(EXAMPLES))]

    def _train(self, client: int, private: DpSgd | None = None) -> Arrays:
        model, batch = clone(self._model), self._batches[client]
        settings = ClientsConfig(batch_size=len(batch), lr=_PRIVATE_RATE if private else _RATE)
        job = Job(model, batch, settings, rounds=1, seed=client, client=client)
        (private.train if private else train_minibatches)(job)
        before = self._model.weights()
        return {name: after - before[name] for name, after in model.weights().items()}

    def _seen(self, update: Arrays, clients: Sequence[int] = (0,)) -> Observation:
        tensors = {name: torch.from_numpy(array) for name, array in update.items()}
        hints = Hints(optimizer="sgd", local_steps=1, batch_size=MOST_SENTENCES)
        return Observation(self._model, tensors, tuple(clients), hints)

    def _attack(self, update: Arrays, clients: Sequence[int]) -> Guess:
        attack, seen = Sequences(seconds=_SEARCH_SECONDS), self._seen(update, clients)
        return attempt("sequences", attack, seen, server_round=1, target=0).guess or NO_SIGNAL

    def _guess(self, client: int, progress: Progress) -> Guess:
        if client not in self._guesses:
            progress(f"The server reads client {client}'s update")
            guess = self._attack(self._updates[client], [client])
            progress("Done")
            self._guesses[client] = guess
        return self._guesses[client]

    def _beside_truth(self, guess: Guess, clients: Sequence[int]) -> Frame:
        owned = [
            (client, GroundTruth(ids=example.ids, text=self._model.decode(example.ids)))
            for client in clients
            for example in self._batches[client]
        ]
        pairs = [asdict(pair) for pair in side_by_side(owned, guess.sequences or ())]
        return {"pairs": pairs, "out_of_time": guess.status == "out_of_time"}

    def _tokens(self, client: int) -> list[int]:
        return [token for example in self._batches[client] for token in example.ids]

    def _picture(
        self, update: Arrays, *, rows: int, typical: int, tokens: Sequence[int] = ()
    ) -> UpdatePicture:
        embedding, tokenizer = update[self._model.adapter.embedding], self._model.tokenizer
        return draw_update(embedding, tokenizer, rows=rows, typical=typical, tokens=tokens)


def _batch(model: Model, client: int, sentences: Sequence[str]) -> list[Example]:
    """Blank lines, and spaces around a sentence, are left out."""
    texts = [text.strip() for text in sentences if text.strip()]
    if not 1 <= len(texts) <= MOST_SENTENCES:
        raise InputError(
            f"Client {client} has {formats.count(len(texts), 'sentence')}. "
            f"Give it from 1 to {MOST_SENTENCES}."
        )
    batch = [model.example(text.encode(errors="replace").decode()) for text in texts]
    for text, example in zip(texts, batch, strict=True):
        if not 2 <= len(example.ids) <= MOST_TOKENS:
            raise InputError(
                f"Client {client}: “{text[:30]}{'…' * (len(text) > 30)}” has "
                f"{formats.count(len(example.ids), 'token')}. Give it from 2 to {MOST_TOKENS}. "
                "A common word is one token, and a rare one several."
            )
    return batch


@cache
def _tiny() -> Model:
    return load_model()


@cache
def _held_out() -> list[Example]:
    return [_tiny().example(record.text) for record in generate_messages(_HELD_OUT, seed=0)]


@cache
def _perplexity(model: Model) -> float:
    return measure_utility(model, _held_out())["perplexity"]


@cache
def _noise_levels() -> list[tuple[float, float]]:
    """Return the slider's noise multipliers, each with the ε of one step on every record."""
    needed = (calibrate_noise(epsilon=e, delta=_DELTA, sample_rate=1, steps=1) for e in _BUDGETS)
    charges = (DpEvent(sample_rate=1, noise_multiplier=n, steps=1) for n in (*_NOISE, *needed))
    return [(c.noise_multiplier, guarantee([c], delta=_DELTA).epsilon) for c in charges]
