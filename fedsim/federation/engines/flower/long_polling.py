"""Answering a request for messages when one comes, so that nobody need sleep between requests."""

import asyncio
from contextlib import suppress

from starlette.types import ASGIApp, Receive, Scope, Send

_LONGEST_WAIT = 1.0  # seconds. A message that expires, or a node that dies, pushes nothing
_MOST_CONNECTIONS = 10_000


class LongPolling:
    """Holds a pull back while nothing has been pushed since that connection's last pull."""

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._pushed = app, asyncio.Event()
        self._up_to_date: set[tuple[object, ...]] = set()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = scope.get("path", "").rpartition("/")[2]
        if route == "pull-messages":
            if (connection := tuple(scope["client"])) in self._up_to_date:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._pushed.wait(), _LONGEST_WAIT)
            if len(self._up_to_date) >= _MOST_CONNECTIONS:
                self._up_to_date.clear()
            self._up_to_date.add(connection)
        await self._app(scope, receive, send)
        if route == "push-messages":
            self._up_to_date.clear()
            self._pushed.set()
            self._pushed = asyncio.Event()
