"""All that fedsim takes from modules that Flower does not publish, which is why it is pinned.

Check these first when Flower is upgraded. A lint rule keeps other modules from naming them.
"""

import sys
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from flwr.common.config import flatten_dict, parse_config_args
from flwr.common.constant import (
    HEARTBEAT_DEFAULT_INTERVAL,
    NOOP_ACCOUNT_NAME,
    NOOP_FLWR_AID,
    ErrorCode,
    SubStatus,
)
from flwr.proto.runtime_pb2 import AcquireTaskRequest
from flwr.supercore.constant import TaskType
from flwr.supercore.credential_store.file_credential_store import FileCredentialStore
from flwr.supercore.heartbeat import HeartbeatSender, make_task_heartbeat_fn_http
from flwr.supercore.inflatable import inflatable_utils
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.run import Run as FlowerRun
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output

_PAUSE = 0.03  # seconds


def superlink_app(*options: str) -> Any:
    """Return the ASGI app that `flower-superlink` would serve with these options."""
    from flwr.superlink.cli.flower_superlink import (
        SuperLinkLifespan,
        _parse_superlink_lifespan_config,
    )
    from flwr.superlink.main import create_app

    with patch.object(sys, "argv", ["flower-superlink", *options]):
        return create_app(_parse_superlink_lifespan_config(), SuperLinkLifespan)


def run_server_app(*options: str) -> None:
    """Be `flwr-serverapp`."""
    from flwr.superlink.cli import flwr_serverapp

    with patch.object(sys, "argv", ["flwr-serverapp", *options]):
        flwr_serverapp()


def run_supernode() -> None:
    """Be `flower-supernode`, but without its pauses. The first argument names a file, the bell.

    Flower's waits 3 s between requests, where fedsim's SuperLink holds each until a message comes.
    The bell is made for each message, so that the executor need not keep asking for one.
    """
    from flwr.supernode import start_client_internal as node
    from flwr.supernode.cli import flower_supernode

    bell, push_reply = Path(sys.argv.pop(1)), node._push_messages

    def ring_and_push(**arguments: Any) -> None:
        bell.touch()
        push_reply(**arguments)

    shorten_waits()
    hasty = SimpleNamespace(**vars(time) | {"sleep": lambda _: time.sleep(_PAUSE)})
    with patch.multiple(node, time=hasty, _push_messages=ring_and_push):
        flower_supernode()


def shorten_waits() -> None:
    """A message is announced before its arrays are there. Flower asks again only after a second."""
    for pull in (inflatable_utils.pull_objects, inflatable_utils.pull_and_inflate_object_from_tree):
        pull.__kwdefaults__["initial_backoff"] = _PAUSE  # type: ignore[index]


def store_login(home: Path, address: str, token: bytes) -> None:
    """Have the `flwr` command of that home send a bearer token, as after `flwr login`."""
    store = FileCredentialStore(home / "credentials.yaml")
    login = {"authn-type": b"oidc", "oidc-access-token": token, "oidc-refresh-token": token}
    for key, value in login.items():
        store.set(f"flower.account-auth.{address}.{key}", value)
