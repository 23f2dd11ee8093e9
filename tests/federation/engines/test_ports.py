"""No port takes code or commands without a secret."""

import asyncio
import re

import httpx
import pytest

from fedsim.federation.engines.flower.keys import Keys
from fedsim.federation.engines.flower.processes import LOOPBACK
from fedsim.federation.engines.flower.superlink_process import guard, make_app

OWN, PUBLIC = "https://127.0.0.1:1", "https://127.0.0.1:2"
PROTOBUF = {"content-type": "application/protobuf"}


@pytest.fixture(scope="module")
def app(tmp_path_factory):
    keys = Keys(tmp_path_factory.mktemp("keys"))
    keys.create(host=LOOPBACK, clients=1)
    return make_app(keys)


def status(app, url, method="POST", content=b"", **headers):
    transport = httpx.ASGITransport(guard(app, "token", own=(LOOPBACK, 1)))
    client = httpx.AsyncClient(transport=transport, headers=PROTOBUF | headers)
    return asyncio.run(client.request(method, url, content=content)).status_code


def test_every_route_of_the_superlink_asks_for_a_secret(app):
    routes = [
        (re.sub("{.*?}", "1", path), method)
        for path, methods in app.openapi()["paths"].items()
        for method in methods
    ]
    assert {"/v1/control/start-run", "/v1/runtime/acquire-task"} <= {path for path, _ in routes}
    answers = {path: status(app, OWN + path, method) for path, method in routes}
    assert {path: code for path, code in answers.items() if code != 401} == {}


@pytest.mark.parametrize(
    ("url", "token", "expected"),
    [
        (f"{OWN}/v1/control/list-runs", "token", 200),
        (f"{OWN}/v1/control/list-runs", "toke", 401),
        (f"{OWN}/v1/runtime/acquire-task", "token", 401),
        (f"{OWN}/v1/fleet/..%2Fcontrol%2Flist-runs", "", 404),
        (f"{PUBLIC}/v1/control/list-runs", "token", 404),
        (f"{PUBLIC}/v1/runtime/acquire-task", "", 404),
        (f"{PUBLIC}/v1/fleet/pull-messages", "", 401),
    ],
)
def test_token_opens_only_the_control_api_on_the_own_address(url, token, expected, app):
    assert status(app, url, authorization=f"Bearer {token}") == expected


def test_oversized_request_is_refused_unread(app):
    assert status(app, f"{PUBLIC}/v1/fleet/push-object", content=bytes(65 << 20)) == 413
