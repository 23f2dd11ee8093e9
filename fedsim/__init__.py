"""See what federated learning leaks, what stops it, and what that costs.

The names in `__init__.pyi` are the public interface. They load on first use, so that importing
fedsim does not import torch.
"""

import os

import lazy_loader

# Flower reads these when it is imported. Nothing may call out.
os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
os.environ["FLWR_DISABLE_UPDATE_CHECK"] = "1"
os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"  # or transformers asks a service to convert .bin
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
