"""E2B's `Sandbox` and `AsyncSandbox`, with what aenv adds. All of E2B's own methods work as they do there."""

from .groups import Group
from .models import Checkpoint, CheckpointPolicy, LineageItem
from .sandbox import Sandbox
from .sandbox_async import AsyncSandbox

__all__ = ["AsyncSandbox", "Checkpoint", "CheckpointPolicy", "Group", "LineageItem", "Sandbox"]
