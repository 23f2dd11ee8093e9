import torch

from fedsim.attacks.toolkit import PrefixCache, PrefixTree


def test_shared_prefix_is_one_node_and_every_prediction_an_edge():
    tree = PrefixTree()
    edges = tree.edges_of([(5, 6, 7), (5, 6, 8), (9,)])
    assert [tree.record(edge) for edge in edges] == [(5, 6), (5, 6, 7), (5, 6), (5, 6, 8)]
    assert len(tree.edges) == 2


def test_pruned_nodes_are_used_again_and_the_rest_keep_their_activations(tiny):
    pruned, fresh = (PrefixCache(tiny, torch.arange(3)) for _ in range(2))
    kept, _ = pruned.nodes_of([(5, 6, 7), (8, 9)])
    pruned.keep_only([kept])
    prefixes = [(5, 6, 7, 4), (3,), (8, 9)]
    nodes = pruned.nodes_of(prefixes)
    assert sorted(pruned.edges) == list(range(7))
    expected = fresh.nodes_of(prefixes)
    torch.testing.assert_close(pruned.activation[nodes], fresh.activation[expected])
