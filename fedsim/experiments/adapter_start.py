"""The adapter that a client started from, which its files may give only in part."""

import numpy as np

from fedsim.core.errors import InputError
from fedsim.core.update import Arrays
from fedsim.models.model import Model
from fedsim.models.state_dict import plain_name

_LEAST_COSINE = 0.2  # training leaves A near where it was, and two random draws are orthogonal


def first_round(trained: Arrays, model: Model) -> Arrays:
    """Return the start of a first round. While B is zero A has no gradient, so it has not moved."""
    start, drawn = model.weights(trained), set(model.own) if len(model.base) else set()
    for name in trained.keys() & drawn:  # a classifier's head was random too, and has moved little
        if "lora_magnitude" not in name:
            start[name] = np.zeros_like(trained[name]) if ".lora_B" in name else trained[name]
    return start


def cut_to_rank(sent: Arrays, returned: Arrays) -> Arrays:
    """Return the part of an adapter that a client of lower rank took: its first directions."""
    cut = dict(sent)
    for name in sent.keys() & returned.keys():
        if sent[name].ndim == returned[name].ndim == 2:
            rows, columns = returned[name].shape
            if ".lora_A" in name:
                cut[name] = sent[name][:rows]
            elif ".lora_B" in name:
                cut[name] = sent[name][:, :columns]
    return cut


def require_same_draw(initial: Arrays, trained: Arrays) -> None:
    """Refuse two adapters of which neither was trained from the other."""
    if not (names := sorted(name for name in trained if ".lora_A" in name)):
        return
    first, last = (np.concatenate([each[n].ravel() for n in names]) for each in (initial, trained))
    if first @ last < _LEAST_COSINE * np.linalg.norm(first) * np.linalg.norm(last):
        raise InputError(
            f"The two adapters have different A, such as '{plain_name(names[0])}', so one was not "
            "trained from the other. Give the adapter that this client was sent, or if it is from "
            "the first round, leave out --before."
        )
