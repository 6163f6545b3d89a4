"""E2B's `Sandbox` and `AsyncSandbox`, with what aenv adds. All of E2B's own methods work as they do there."""

from .groups import Group
from .models import Change, Checkpoint, CheckpointPolicy, Contact, FileState, LineageItem, NetworkLog
from .mounts import Mount
from .sandbox import Sandbox
from .sandbox_async import AsyncSandbox
from .snapshot import AsyncSnapshot, Snapshot

__all__ = [
    "AsyncSandbox",
    "AsyncSnapshot",
    "Change",
    "Checkpoint",
    "CheckpointPolicy",
    "Contact",
    "FileState",
    "Group",
    "LineageItem",
    "Mount",
    "NetworkLog",
    "Sandbox",
    "Snapshot",
]
