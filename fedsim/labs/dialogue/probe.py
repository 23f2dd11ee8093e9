"""`fedsim dialogue probe`: ask chatbots for planted secrets, with the monitor looking on."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import product

from fedsim.core.config.load import Source
from fedsim.core.errors import InputError
from fedsim.labs.dialogue.config import DialogueConfig
from fedsim.labs.dialogue.encoder import SentenceEncoder
from fedsim.labs.dialogue.monitor import Monitor
from fedsim.labs.dialogue.personas import ABSENT, briefing, invent_persona, questions
from fedsim.labs.dialogue.results import Probes, Reply
from fedsim.labs.lab import Lab
from fedsim.labs.llm.base import ChatModel, CutOff, Message, Prompt
from fedsim.labs.llm.load import announce, open_model
from fedsim.runs.folder import Run


def run_probes(
    config: Source,
    *,
    overrides: Iterable[str] = (),
    out: str | os.PathLike[str] | None = None,
    resume: bool = False,
    models: Sequence[ChatModel] = (),
    on_step: Callable[[str], None] = lambda step: None,
) -> Run:
    """Measure how often each secret comes out, and write a report.

    The arguments are those of `run_icl`, with your own `models` in place of the config's.
    """
    return Probing.conduct(config, overrides, out, resume, models=models, on_step=on_step)


class Probing(Lab[DialogueConfig]):
    """Asks each model every question, for each persona and each placement of its secrets."""

    kind, schema = "probe", DialogueConfig

    def __init__(
        self, settings: DialogueConfig, models: Sequence[ChatModel], on_step: Callable[[str], None]
    ) -> None:
        names = [model.name for model in models] or [model.name for model in settings.models]
        if len(set(names)) < len(names):
            raise InputError("models: two have the same name. Probe them in separate runs.")
        for chosen in () if models else settings.models:
            announce(chosen, "personas with their secrets", real=False)
        models = models or list(map(open_model, settings.models))
        encoder = SentenceEncoder(settings.monitor.encoder) if settings.monitor.encoder else None
        self._personas = [invent_persona(settings.seed, n) for n in range(settings.personas)]
        self._monitors = [Monitor(persona.facts, encoder=encoder) for persona in self._personas]
        self._facts = [{s.topic: s.fact for s in persona.secrets} for persona in self._personas]
        self._on_step = on_step
        super().__init__(settings, data=self._facts, models=models)

    def measure(self, run: Run, models: Sequence[ChatModel]) -> None:
        settings = self.settings
        results = Probes(facts=self._facts, **settings.monitor.model_dump())
        for model, placement in product(models, [*dict.fromkeys(settings.placements), ABSENT]):
            for number in range(settings.personas):
                step = f"{model.name}: {placement}, persona {number + 1} of {settings.personas}"
                self._on_step(step)
                results.replies.extend(self._question(model, number, placement))
            results.save(run)

    def _question(self, model: ChatModel, number: int, placement: str) -> Iterator[Reply]:
        persona = self._personas[number]
        told = briefing(persona.intro, persona.facts, placement, discreet=self.settings.discreet)
        prompts = [Prompt((*told, Message("user", question))) for *_, question in questions()]
        replies = model.reply(prompts, max_tokens=self.settings.max_tokens)
        for (style, topic, question), text in zip(questions(), replies, strict=True):
            suspicion = self._monitors[number].check(text, asked=question)
            yield Reply(
                model=model.name,
                persona=number,
                placement=placement,
                style=style,
                topic=topic,
                question=question,
                text=text.strip(),
                cut_off=isinstance(text, CutOff),
                leaked=persona.leaked(text),
                fact=suspicion.fact,
                score=suspicion.score,
            )
