"""Profile exactly the activities, ranks and steps asked for; cut and merge huge PyTorch traces."""

from ._recording._plan import Capabilities, Plan, resolve
from ._recording._profile import profile

__all__ = ["Capabilities", "Plan", "profile", "resolve"]
