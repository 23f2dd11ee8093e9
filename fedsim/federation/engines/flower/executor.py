"""Running a ClientApp in this process for a SuperNode that has `--isolation process`.

Flower's own executor starts a process for each message, which imports torch again and runs
whatever code the server bundled. This one keeps the model loaded, and never opens the bundle.
"""

import gc
import traceback

import httpx
from flwr.app import Error, Message
from flwr.clientapp.typing import ClientAppCallable

from fedsim.core.client_log import FAILED
from fedsim.federation.flower_internals import (
    AcquireTaskRequest,
    ErrorCode,
    HeartbeatSender,
    RuntimeHttpClient,
    RuntimeTokenHttpInterceptor,
    SubStatus,
    SuperExecAuthHttpInterceptor,
    TaskType,
    make_task_heartbeat_fn_http,
    pull_task_input,
    push_message,
    push_task_output,
)


class Executor:
    """Answers a SuperNode's messages, one at a time."""

    def __init__(self, app: ClientAppCallable, address: str, secret: bytes) -> None:
        self._app, self._url = app, f"http://{address}"
        login = SuperExecAuthHttpInterceptor(
            master_secret=secret, protected_methods={"/flwr.proto.Runtime/AcquireTask"}
        )
        self._node = RuntimeHttpClient(self._url, interceptors=[login], verify=False)

    def step(self) -> bool:
        """Answer the next message. Return False if there is none, or no SuperNode."""
        try:
            request = AcquireTaskRequest(supported_task_types=[TaskType.CLIENT_APP])
            if token := self._node.AcquireTask(request).token:
                self._answer(token)
                gc.collect()  # the last message's arrays are held in cycles
        except httpx.TransportError:
            return False
        return bool(token)

    def _answer(self, token: str) -> None:
        credential = [RuntimeTokenHttpInterceptor(token)]
        with RuntimeHttpClient(self._url, interceptors=credential, verify=False) as node:
            heartbeat = HeartbeatSender(make_task_heartbeat_fn_http(node))
            heartbeat.start()
            try:
                message, context, _, _ = pull_task_input(node)
                try:
                    reply = self._app(message, context)
                except Exception:  # such as a full disk, which has no room for the error either
                    traceback.print_exc()
                    code = ErrorCode.CLIENT_APP_RAISED_EXCEPTION
                    reply = Message(Error(code, FAILED), reply_to=message)
                push_message(node, reply, context)
            finally:
                if heartbeat.is_running:
                    heartbeat.stop()
            push_task_output(node, context, SubStatus.COMPLETED, "")
