"""Building blocks for attacks. The names in `__all__` are public.

A linear layer's update is a sum of rank-one terms, Σₜ aₜ δₜᵀ, with one for each token: the layer's
input aₜ (its activation) times the negative gradient δₜ at its output. These tools get that update,
test which inputs it holds, compute the term that a guessed token would have left, and fit terms.
"""

from fedsim.attacks.toolkit.activations import record_terms
from fedsim.attacks.toolkit.deadline import Deadline
from fedsim.attacks.toolkit.layers import LayerUpdate, input_span, layer_update
from fedsim.attacks.toolkit.least_squares import LeastSquares
from fedsim.attacks.toolkit.optimizers import undo_adam_step, undo_rescaling
from fedsim.attacks.toolkit.prefix_cache import PrefixCache
from fedsim.attacks.toolkit.prefix_tree import ROOT, PrefixTree
from fedsim.attacks.toolkit.subspace import InputSpan
from fedsim.attacks.toolkit.terms import RankOneTerms, Terms
from fedsim.attacks.toolkit.whitening import LayerWhitening, Whitening

__all__ = [
    "ROOT",
    "Deadline",
    "InputSpan",
    "LayerUpdate",
    "LayerWhitening",
    "LeastSquares",
    "PrefixCache",
    "PrefixTree",
    "RankOneTerms",
    "Terms",
    "Whitening",
    "input_span",
    "layer_update",
    "record_terms",
    "undo_adam_step",
    "undo_rescaling",
]
