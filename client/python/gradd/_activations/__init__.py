"""What a forward pass saves for backward: recomputed, quantised or parked."""

from .context import Activations, Reminder, activations
from .settings import Settings

__all__ = ["Activations", "Reminder", "Settings", "activations"]
