"""The frames of a run folder, finished or still running. Its attacks are not run again."""

from collections.abc import Iterator
from dataclasses import asdict

import torch

from fedsim.attacks.base import Hints, Observation
from fedsim.core.catalog import defense_trait
from fedsim.core.escape import printable
from fedsim.core.ground_truth import GroundTruth
from fedsim.core.results import Finding, Target
from fedsim.evaluation.report import formats
from fedsim.evaluation.report.sentences import pairs, side_by_side, withheld
from fedsim.evaluation.report.summary import Summary
from fedsim.evaluation.report.update_picture import draw_kept_update
from fedsim.evaluation.report.verdict import judge
from fedsim.evaluation.scoring.base import Metric
from fedsim.experiments.replay import base_weights
from fedsim.labs.explorer.reading import lay_open
from fedsim.labs.explorer.source import Frame, Progress, Source
from fedsim.models.load import in_float32, restore_model
from fedsim.runs.folder import Run

_MOST_UPLOADS = 12  # of a round; a cohort of hundreds would not fit on the page
_NOT_KEPT = "This upload is not stored. To keep every round's, run with --set eavesdrop.keep=all."


class RecordedRun(Source):
    """Reads the folder again for each overview, so that new rounds appear."""

    def __init__(self, run: Run, *, for_file: bool = False) -> None:
        """Raise `InputError` for a lab's folder, or a damaged one.

        A file travels, so like a report it holds of the user's records only what was read.
        """
        self._run = run.require("federated")
        self._summary = Summary.of(run)
        self._withholds = for_file and self._summary.has_users_records

    def frame_keys(self) -> Iterator[str]:
        yield "overview"
        for log in self._summary.rounds[1:]:
            yield from (f"round/{log.round}", f"masks/{log.round}")
            for target in self._targets(log.round):
                yield from (f"update/{log.round}/{target}", f"reading/{log.round}/{target}")

    def frame(self, key: str, progress: Progress) -> Frame:
        if key == "overview":
            return self._overview()
        kind, number, *whose = key.split("/")
        with self._run.reading():
            if kind == "round":
                return self._round(int(number))
            if kind == "masks":
                return self._masks(int(number))
            target: Target = "sum" if whose == ["sum"] else int(whose[0])
            if kind == "update":
                return self._update(int(number), target, rows=20)
            return self._reading(int(number), target, progress)

    def _overview(self) -> Frame:
        summary = self._summary = Summary.of(self._run)
        verdict, metric = judge(summary), summary.utility_metric
        rounds = [
            {
                "number": log.round,
                "targets": self._targets(log.round),
                "epsilon": formats.epsilon(
                    summary.any_epsilon.get(log.round), simulated=summary.simulated
                ),
                "utility": formats.quality(summary.utility.get(log.round), summary),
                "scores": [self._best_score(log.round, m) for m in summary.metrics],
            }
            for log in summary.rounds[1:]
        ]
        return {
            "kind": "recorded",
            "title": printable(f"{self._run.path.resolve().name}: {summary.title}"),
            "status": summary.manifest.status,
            "error": printable(summary.manifest.error),
            "rounds": rounds,
            "metrics": [
                {"label": m.label, "meaning": m.meaning} for m in (metric, *summary.metrics)
            ],
            "verdict": [verdict.result, *map(printable, (verdict.headline, *verdict.details))],
        }

    def _best_score(self, number: int, metric: Metric) -> str:
        best = self._summary.strongest(metric)
        return formats.beside_baseline(best[1].get(number) if best else None)

    def _round(self, number: int) -> Frame:
        # The server's own log lacks the clients' errors, which may quote a record.
        log = (self._run.server.rounds() if self._withholds else self._summary.rounds)[number]
        clients = [
            {"client": client, "dropped": printable(log.dropped.get(client, ""))}
            | {"texts": [printable(t.text) for _, t in self._truths(number, (client,))]}
            for client in log.cohort[:_MOST_UPLOADS]
        ]
        facts = {"cohort": len(log.cohort), "bytes": log.received_bytes}
        return facts | {"clients": clients, "aborted": printable(log.aborted)}

    def _update(self, number: int, target: Target, *, rows: int) -> Frame:
        picture = draw_kept_update(self._run, number, target, rows=rows, typical=rows // 5)
        frozen = "The embedding is frozen, so its rows say nothing. Other layers still can."
        owned = self._truths(number, self._contributors(number, target))
        return {
            "picture": asdict(picture) if picture else None,
            "why_no_picture": frozen if self._run.server.has_upload(number, target) else _NOT_KEPT,
            "used": sorted({token for _, truth in owned for token in truth.ids}),
        }

    def _reading(self, number: int, target: Target, progress: Progress) -> Frame:
        finding = self._finding(number, target)
        found = (finding.guess.sequences or ()) if finding and finding.guess else ()
        opened: Frame = {"grid": None, "steps": [], "why_no_grid": _NOT_KEPT}
        if self._run.server.has_upload(number, target):
            progress("Loading the model, and testing tokens against the update")
            opened = lay_open(self._observation(number, target), found)
        return opened | self._beside_truth(number, target)

    def _masks(self, number: int) -> Frame:
        if "sum" not in self._targets(number):
            return {"stages": []}
        targets: list[Target] = [*self._summary.rounds[number].contributors[:3], "sum"]
        return {
            "stages": [
                {"target": t} | self._update(number, t, rows=10) | self._beside_truth(number, t)
                for t in targets
            ]
        }

    def _beside_truth(self, number: int, target: Target) -> Frame:
        if finding := self._finding(number, target):
            rows, note = pairs(self._run, finding), f"{finding.attack}. {finding.remark}"
        else:
            owned = self._run.private.truths(number, self._contributors(number, target))
            rows, note = side_by_side(owned, ()), "None read sentences here, so this is unknown."
        rows = list(map(withheld, rows)) if self._withholds else rows
        return {"pairs": [asdict(pair) for pair in rows], "note": printable(f"Attack: {note}")}

    def _truths(self, number: int, clients: tuple[int, ...]) -> list[tuple[int, GroundTruth]]:
        return [] if self._withholds else self._run.private.truths(number, clients)

    def _targets(self, number: int) -> list[Target]:
        """Return the uploads that the server could read: the clients', or only their sum."""
        log = self._summary.rounds[number]
        if self._secure:
            return ["sum"] if log.contributors and not log.aborted else []
        return list(log.contributors[:_MOST_UPLOADS])

    @property
    def _secure(self) -> bool:
        defenses = self._summary.config.defenses
        return any(defense_trait(name, "hides_updates", default=False) for name in defenses) or any(
            finding.target == "sum" and not finding.on_model for finding in self._summary.findings
        )

    def _contributors(self, number: int, target: Target) -> tuple[int, ...]:
        return self._summary.rounds[number].contributors if target == "sum" else (target,)

    def _finding(self, number: int, target: Target) -> Finding | None:
        """Return the attempt that found the most sentences."""
        here = [f for f in self._summary.findings if (f.round, f.target) == (number, target)]
        claims = {
            index: len(f.guess.sequences)
            for index, f in enumerate(here)
            if f.guess and f.guess.sequences is not None and not f.on_model
        }
        return here[max(claims, key=claims.__getitem__)] if claims else None

    def _observation(self, number: int, target: Target) -> Observation:
        server, config = self._run.server, self._summary.config
        weights = base_weights(self._run) | server.kept_weights(number, target)
        model = in_float32(restore_model(server.architecture, config.model, weights))
        upload = next(upload for upload in server.kept_uploads(number) if upload.target == target)
        update = {name: torch.from_numpy(array) for name, array in upload.update.items()}
        return Observation(model, update, upload.contributors, Hints.from_config(config))
