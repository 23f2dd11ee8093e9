"""Where the recorder listens. Nothing is imported before the app imports it."""

from __future__ import annotations

import atexit
import sys
from collections.abc import Iterator
from typing import Any

from . import journal
from .patching import AfterImport, Listener, contained, listen

_TOKENIZERS = 4


def install() -> None:
    """Start listening."""
    hooks = {
        "transformers.modeling_utils": _models,
        "transformers.tokenization_utils_base": _tokenizers,
        "flwr.clientapp.client_app": _client_app,
        "flwr.client.client_app": _client_app,  # in older versions
        "flwr.serverapp.strategy.strategy": _strategy,
        "flwr.server.server": _older_server,
        "opacus": _opacus,
    }
    sys.meta_path.insert(0, AfterImport(hooks | RAY))


def _ray(usage: Any) -> None:
    """Ray asks cloud metadata addresses where it runs, even with its statistics off.

    A file in a scratch home would stop that too, but the app must keep the user's own home.
    """
    usage.get_cloud_from_metadata_requests = lambda: "unknown"


RAY = dict.fromkeys(("ray._common.usage.usage_lib", "ray._private.usage.usage_lib"), _ray)
"""That guard, where newer and older versions of Ray need it."""


def _models(modeling: Any) -> None:
    import torch
    from torch.optim import optimizer

    from . import training

    whole_graph = []

    def compiled(*_: Any, fullgraph: bool = False, **__: Any) -> Listener:
        if fullgraph:
            whole_graph.append(True)
            journal.write("failure", cause="it cannot see into torch.compile with fullgraph=True")
        yield

    def untraceable() -> bool:
        """Compiling steps round the recorder, unless it must make one whole graph."""
        exporting = getattr(torch.compiler, "is_exporting", bool)
        return torch.compiler.is_compiling() and (bool(whole_graph) or exporting())

    listen(torch, "compile", compiled)

    # On the class, since peft and many apps call `forward` directly, which skips torch's hooks.
    def new(kind: Any, /, *_: Any, **__: Any) -> Any:
        with contained():
            listen(kind, "forward", training.on_forward, untraceable)
        return object.__new__(kind)

    modeling.PreTrainedModel.__new__ = staticmethod(new)  # which copies and pickles pass too
    listen(torch.autograd, "backward", training.on_backward)
    optimizer.register_optimizer_step_pre_hook(contained()(training.before_step))
    optimizer.register_optimizer_step_post_hook(contained()(lambda *_: training.after_step()))
    atexit.register(contained()(training.end_script))
    atexit.register(contained()(training.flush_evaluated))


def _tokenizers(tokenization: Any) -> None:
    def made(tokenizer: Any, /, *_: Any, **__: Any) -> Listener:
        yield
        from .training import tokenizers

        tokenizers[:] = *tokenizers[1 - _TOKENIZERS :], tokenizer

    listen(tokenization.PreTrainedTokenizerBase, "__init__", made)


def _client_app(client_app: Any) -> None:
    def called(app: Any, message: Any, context: Any) -> Listener:
        from .training import on_message

        return on_message(app, message, context)

    listen(client_app.ClientApp, "__call__", called)


def _strategy(strategy: Any) -> None:
    def started(self: Any, /, *_: Any, **__: Any) -> Listener:
        if not isinstance(result := (yield), BaseException):
            _last_model(self, {key: array.data for key, array in result.arrays.items()})

    listen(strategy.Strategy, "start", started)


def _older_server(server: Any) -> None:
    def fitted(self: Any, /, *_: Any, **__: Any) -> Listener:
        if not isinstance((yield), BaseException):
            _last_model(self.strategy, dict(enumerate(self.parameters.tensors)))

    listen(server.Server, "fit", fitted)


def _last_model(strategy: Any, arrays: dict[Any, bytes]) -> None:
    from .training import decode, flush_evaluated

    flush_evaluated()
    if arrays and sum(map(len, arrays.values())) <= journal.room_for_arrays():
        (journal.folder() / "last.safetensors").unlink(missing_ok=True)  # an earlier strategy's
        journal.save("last", {str(key): decode(data) for key, data in arrays.items()})
    journal.write("strategy", name=type(strategy).__name__)


def _opacus(opacus: Any) -> None:
    import torch

    from . import privacy, training

    def made(optimizer: Any, /, *_: Any, **__: Any) -> Listener:
        yield
        listen(type(optimizer), "add_noise", training.on_noise)

    def made_private(engine: Any, **_: Any) -> Listener:
        if not isinstance(parts := (yield), BaseException):
            privacy.accountants[parts[1]] = engine.accountant

    def calibrated(_: Any, *, target_delta: float, **__: Any) -> Listener:
        yield
        journal.write("epsilon", delta=target_delta, epsilon=None)

    def asked(_: Any, delta: float) -> Listener:
        if not isinstance(epsilon := (yield), BaseException):
            journal.write("epsilon", delta=delta, epsilon=float(epsilon))

    sampler = opacus.utils.uniform_sampler.UniformWithReplacementSampler
    draw = sampler.__iter__

    def drawing(self: Any) -> Iterator[list[int]]:
        epoch = object()
        for indices in draw(self):
            with contained():
                guessable = privacy.is_guessable(self.generator or torch.default_generator)
                privacy.draws.append(privacy.Draw(len(indices), self.sample_rate, guessable, epoch))
            yield indices

    sampler.__iter__ = drawing
    listen(opacus.optimizers.DPOptimizer, "__init__", made)
    listen(opacus.PrivacyEngine, "make_private", made_private)
    listen(opacus.PrivacyEngine, "make_private_with_epsilon", calibrated)
    listen(opacus.PrivacyEngine, "get_epsilon", asked)
    if ghost := sys.modules.get("opacus.utils.fast_gradient_clipping_utils"):
        listen(ghost.DPTensorFastGradientClipping, "backward", training.on_ghost_backward)
