"""A prior on each edge: a token's row in the LM head's update sums the states before it."""

from torch import Tensor
from torch.nn.functional import normalize

from fedsim.attacks.inversion.sparse import presets
from fedsim.attacks.toolkit.whitening import inverse_root


class HeadPrior:
    """Tests whether a prefix's final state is in a token's row.

    A row's noise is its own, so it does not grow with the batch. But found edges are not
    subtracted from it, so it serves only as a prior.

    Attributes:
        common: The bag's columns whose rows hold so much that one more state does not show.
    """

    def __init__(self, rows: Tensor, later_states: Tensor) -> None:
        """
        Args:
            rows: The head's update for the bag's tokens, shape (bag, width).
            later_states: Typical inputs to the head after position 0, shape (n, width).
        """
        moments = later_states.double().T @ later_states.double()
        self._whiten = inverse_root(moments, presets.HEAD_ENERGY_FLOOR).float()
        white = rows / rows.abs().max().clamp(min=1e-30) @ self._whiten
        self._rows = normalize(white)
        self.common = white.norm(dim=1).topk(min(presets.COMMON_WORDS, len(rows))).indices

    def evidence(self, states: Tensor) -> Tensor:
        """Return by how much each z-score is more than clear, shape (states, bag)."""
        z_score = normalize(states @ self._whiten) @ self._rows.T * len(self._whiten) ** 0.5
        return (z_score - presets.CLEAR_Z).clamp(min=0)
