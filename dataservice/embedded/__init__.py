"""`DataLoader`: the engine inside a training script, on the script's own objects."""

from dataservice.embedded.loader import DataLoader

__all__ = ["DataLoader"]
