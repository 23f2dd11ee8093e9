from types import SimpleNamespace

import pytest
from flwr.app import Context, Message, RecordDict

from fedsim import RunError
from fedsim.federation.client.app import make_client_app
from fedsim.federation.engines.flower.polling_grid import PollingGrid
from fedsim.federation.engines.local_grid import LocalGrid
from fedsim.federation.server.client_manager import ClientManager


@pytest.fixture
def grid():
    """Nodes 100, 101 and 102."""
    return LocalGrid(make_client_app(lambda _: SimpleNamespace(weight=1)), clients=3)


def clients(roster, wanted=3):
    return {node: member.client for node, member in roster.gather(wanted=wanted).items()}


def test_clients_may_leave_and_come_back_on_a_new_node(grid):
    roster = ClientManager(grid, 3)
    assert clients(roster) == {100: 0, 101: 1, 102: 2}
    del grid._contexts[100]
    grid._contexts[7] = Context(1, 7, {"partition-id": 1}, RecordDict(), {})
    assert clients(roster) == {7: 1, 102: 2}


def test_a_node_cannot_take_the_place_of_another_invited_client(grid):
    grid._contexts[102].node_config["partition-id"] = 0
    assert clients(ClientManager(grid, 3, invited={100: 0, 101: 1, 102: 2})) == {100: 0, 101: 1}


def test_a_wait_can_be_ended_early(grid):
    assert len(clients(ClientManager(grid, 4, patience=999, enough=bool), wanted=4)) == 3


def test_clients_that_cannot_start_fail_the_run_at_once():
    grid = LocalGrid(make_client_app(lambda _: 1 / 0), clients=2)
    with pytest.raises(RunError, match="ZeroDivisionError"):
        ClientManager(grid, 2, patience=999).gather(wanted=2)


def test_absent_client_is_named_and_not_waited_for(run_small, monkeypatch):
    monkeypatch.setattr(LocalGrid, "get_node_ids", lambda _: [100, 102])
    log = run_small().server.rounds()[1]
    assert (log.cohort, log.contributors) == ((0, 1, 2), (0, 2))
    assert log.dropped == {1: "it is not connected"}


def test_polling_ends_at_the_time_out_and_skips_nodes_that_left(grid):
    pull = grid.pull_messages
    grid.pull_messages = lambda ids: [r for r in pull(ids) if r.metadata.src_node_id != 101]
    queries = [Message(RecordDict(), node, "query") for node in (100, 101, 999)]
    replies = PollingGrid(grid).send_and_receive(queries, timeout=0.1)
    assert [reply.metadata.src_node_id for reply in replies] == [100]


def test_local_clients_know_their_partition_and_have_their_own_run_config():
    seen = []

    def app(message, context):
        seen.append((context.node_config, context.run_config.pop("lr")))

    grid = LocalGrid(app, clients=2, run_config={"lr": 0.5})
    grid.push_messages(Message(RecordDict(), node, "query") for node in grid.get_node_ids())
    assert seen == [({"partition-id": n, "num-partitions": 2}, 0.5) for n in range(2)]
