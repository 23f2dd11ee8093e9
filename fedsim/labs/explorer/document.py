"""The explorer as one HTML file, which can load nothing from elsewhere."""

import base64
import hashlib
from collections.abc import Mapping
from pathlib import Path

from fedsim.evaluation.report.page import render
from fedsim.labs.explorer.source import Frame

_PAGE = Path(__file__).with_name("page")
_SCRIPTS = (
    *("dom", "session", "text", "chart"),
    *("round", "words", "sentences", "noise", "masks", "recap", "main"),
)


def document(frames: Mapping[str, Frame] | None = None) -> str:
    """Return the page. With `frames` it needs no server."""
    script = "\n".join((_PAGE / f"{name}.js").read_text(encoding="utf-8") for name in _SCRIPTS)
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return render(_PAGE / "explorer.html.jinja", frames=frames, script=script, script_hash=digest)
