"""Why an update is not an exact low-rank gradient, from the settings that the server knows."""

from fedsim.attacks.base import Observation
from fedsim.core.catalog import defense_trait
from fedsim.core.registry import short_name
from fedsim.models.lora import SETTINGS_KEY, has_lora, lora_dropout


def distortions(observation: Observation) -> list[str]:
    """Return the settings in force that make the update differ from one exact gradient."""
    hints, found = observation.hints, []
    if hints.optimizer not in (None, "sgd"):
        found.append(f"{hints.optimizer} rescales each entry")
    if hints.dropout and hints.dropout == lora_dropout(observation.model.network):
        found.append(f"LoRA's dropout of {hints.dropout:g} hides a part of every input")
    elif hints.dropout:
        found.append(f"the clients use dropout of {hints.dropout:g}")
    if (hints.local_steps or 1) > 1:
        found.append(f"the weights move over {hints.local_steps} local steps")
    if hints.dtype not in (None, "float32"):
        found.append(f"{hints.dtype} rounds away small changes")
    if hints.weight_decay:
        found.append("weight decay adds to every entry")
    defenses = (d for d in hints.defenses if defense_trait(d, "changes_update", default=True))
    return [*found, *(f"{short_name(name)} changes the update" for name in defenses)]


def why_no_span(observation: Observation) -> str:
    """Return a clause that says why a layer's update does not show its inputs."""
    network, hints = observation.model.network, observation.hints
    causes = distortions(observation)
    if has_lora(network):
        rank = getattr(network.config, SETTINGS_KEY)["rank"]
        if not causes or rank < (hints.batch_size or 1) * len(observation.contributors):
            causes.append(f"the batch holds more tokens than LoRA's rank of {rank}")
    too_wide = f"the batch holds more tokens than the model is wide ({network.config.hidden_size})"
    if causes or hints.optimizer:
        return " and ".join(causes) or too_wide
    return f"{too_wide}, if it comes from plain SGD. The hints do not say"
