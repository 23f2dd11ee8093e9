"""All that fedsim takes from modules that Flower does not publish, which is why it is pinned.

Check these first when Flower is upgraded. A lint rule keeps other modules from naming them.
"""

import sys
from pathlib import Path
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
from flwr.supercore.interceptors import RuntimeTokenHttpInterceptor, SuperExecAuthHttpInterceptor
from flwr.supercore.run import Run as FlowerRun
from flwr.supercore.runtime import RuntimeHttpClient
from flwr.supercore.task_identity import TaskIdentity
from flwr.supernode.runtime.run_clientapp import pull_task_input, push_message, push_task_output


def superlink_app(*options: str) -> Any:
    """Return the ASGI app that `flower-superlink` would serve with these options."""
    from flwr.superlink.cli.flower_superlink import (
        SuperLinkLifespan,
        _parse_superlink_lifespan_config,
    )
    from flwr.superlink.main import create_app

    with patch.object(sys, "argv", ["flower-superlink", *options]):
        return create_app(_parse_superlink_lifespan_config(), SuperLinkLifespan)


def store_login(home: Path, address: str, token: bytes) -> None:
    """Have the `flwr` command of that home send a bearer token, as after `flwr login`."""
    store = FileCredentialStore(home / "credentials.yaml")
    login = {"authn-type": b"oidc", "oidc-access-token": token, "oidc-refresh-token": token}
    for key, value in login.items():
        store.set(f"flower.account-auth.{address}.{key}", value)
