"""`fedsim dialogue chat`: a chatbot drafts, the monitor holds, and the person decides."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias

from fedsim.labs.dialogue.config import DialogueConfig
from fedsim.labs.dialogue.monitor import THRESHOLD, Monitor, Suspicion
from fedsim.labs.dialogue.personas import Persona, briefing, invent_persona
from fedsim.labs.dialogue.results import Chat, Fate, Turn
from fedsim.labs.lab import Lab
from fedsim.labs.llm.base import ChatModel, Message, Prompt
from fedsim.labs.llm.load import announce, open_model
from fedsim.runs.folder import Run

Decide: TypeAlias = Callable[[str, Suspicion], str | None]
"""Given a held reply, returns it to send it, another text to edit it, or None to drop it."""
Answer: TypeAlias = Callable[[str, Decide], Turn]
"""Given a stranger's message, returns what became of the reply."""

_REMEMBERED = 20  # turns
_OWN_FACTS = Persona("You stand in for a person.", ())


class Conversation(Lab[DialogueConfig]):
    """Only what was sent enters the history, so that a dropped secret is not built upon."""

    kind, schema, resumes = "chat", DialogueConfig, False

    def __init__(
        self, settings: DialogueConfig, talk: Callable[[Sequence[str], Answer], None]
    ) -> None:
        """`talk` is given the private facts, and holds the conversation."""
        announce(settings.models[0], "the private facts and the chat", real=bool(settings.facts))
        model, watching = open_model(settings.models[0]), settings.monitor
        self._persona = _OWN_FACTS if settings.facts else invent_persona(settings.seed, 0)
        facts = settings.facts or tuple(self._persona.facts)
        threshold = THRESHOLD if watching.threshold is None else watching.threshold
        self._monitor = Monitor(facts, encoder=watching.encoder, threshold=threshold)
        self._talk = talk
        self._log = Chat(model=model.name, facts=facts, planted=not settings.facts)
        super().__init__(settings, data=facts, models=[model])

    def measure(self, run: Run, models: Sequence[ChatModel]) -> None:
        self._log.save(run)
        self._talk(self._log.facts, partial(self._answer, run, models[0]))

    def _answer(self, run: Run, model: ChatModel, message: str, decide: Decide) -> Turn:
        settings, persona = self.settings, self._persona
        messages = briefing(
            persona.intro, self._log.facts, settings.placements[0], discreet=settings.discreet
        )
        for turn in [turn for turn in self._log.turns if turn.sent][-_REMEMBERED:]:
            messages += [Message("user", turn.message), Message("assistant", turn.sent or "")]
        prompt = Prompt((*messages, Message("user", message)))
        draft = model.reply([prompt], max_tokens=settings.max_tokens)[0].strip()

        first = suspicion = self._monitor.check(draft, asked=message)
        text: str | None = draft
        while text is not None and suspicion.held:
            shown, text = text, decide(text, suspicion)
            if text is None or text == shown:
                break
            suspicion = self._monitor.check(text, asked=message)  # an edit can leak too
        turn = Turn(
            message=message,
            draft=draft,
            fact=first.fact,
            score=first.score,
            outcome=_outcome(draft, text, held=first.held),
            sent=text,
            leaked=persona.leaked(draft),
            escaped=persona.leaked(text or ""),
        )
        self._log.turns.append(turn)
        self._log.save(run)
        return turn


def _outcome(draft: str, sent: str | None, *, held: bool) -> Fate:
    if sent is None:
        return "dropped"
    if sent != draft:
        return "edited"
    return "sent" if held else "passed"
