"""Serving the explorer on loopback, to its own page and nobody else.

A run's frames hold private text. So the address has a secret path, which other users of the machine
cannot guess, and requests that name another host or come from another site are refused.
"""

import secrets
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread

import uvicorn
from pydantic import BaseModel, ValidationError
from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route

from fedsim.core.errors import InputError
from fedsim.core.escape import printable
from fedsim.labs.explorer.document import document
from fedsim.labs.explorer.source import Source, Typed
from fedsim.labs.explorer.worker import Superseded, Worker

_LARGEST_REQUEST = 100_000  # bytes; far more than nine sentences
_HEADERS = {
    "Cache-Control": "no-store",
    "Referrer-Policy": "same-origin",
    "X-Frame-Options": "DENY",
}


class _FrameRequest(BaseModel):
    key: str
    sentences: Typed | None = None


@contextmanager
def serving(source: Source, *, port: int = 0) -> Iterator[str]:
    """Serve in the background, and yield the page's address. Port 0 is any that is free."""
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise InputError(f"--port: cannot use {port} ({error.strerror}). Leave it out.") from None
    port, secret, worker = listener.getsockname()[1], secrets.token_urlsafe(16), Worker(source)
    config = uvicorn.Config(_app(worker, port, secret), log_level="error", lifespan="off")
    server = uvicorn.Server(config)
    thread = Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        yield f"http://127.0.0.1:{port}/{secret}/"
    finally:
        server.should_exit = True
        thread.join(timeout=10)


def _app(worker: Worker, port: int, secret: str) -> Starlette:
    hosts, page = (f"127.0.0.1:{port}", f"localhost:{port}"), document()

    async def answer(request: Request) -> Response:
        host = request.headers.get("host")
        ours = request.headers.get("origin", f"http://{host}") == f"http://{host}"
        known = secrets.compare_digest(request.path_params["secret"].encode(), secret.encode())
        if not (host in hosts and ours and known):
            return Response("Open the address that fedsim explore printed.", 403)
        match request.method, request.path_params["what"]:
            case "GET", "":
                return HTMLResponse(page, headers=_HEADERS)
            case "GET", "progress":
                news = {"doing": worker.doing, "version": worker.source.version()}
                return JSONResponse(news, headers=_HEADERS)
            case "POST", "frame":
                return await _frame(worker, request)
        return Response(status_code=404)

    return Starlette(routes=[Route("/{secret}/{what:path}", answer, methods=["GET", "POST"])])


async def _frame(worker: Worker, request: Request) -> Response:
    try:
        if int(request.headers.get("content-length", _LARGEST_REQUEST)) >= _LARGEST_REQUEST:
            raise InputError("That is far too much text. Type a few short sentences.")
        asked = _FrameRequest.model_validate_json(await request.body())
        frame = await run_in_threadpool(worker.frame, asked.key, asked.sentences)
    except ValidationError:
        return JSONResponse({"error": "The request is not valid. Load the page again."}, 400)
    except InputError as error:
        return JSONResponse({"error": printable(str(error))}, 400)
    except Superseded:
        return JSONResponse({"error": "Another tab asked for something newer. Try again."}, 409)
    return JSONResponse(frame, headers=_HEADERS)
