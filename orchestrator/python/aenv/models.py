"""What the node answers, as plain values."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, Self

After = Literal["command", "request"]
RecordingMode = Literal["record", "replay"]


@dataclass(frozen=True)
class Checkpoint:
    """A sandbox's state after one step. Its `snapshot_id` serves wherever a snapshot's does."""

    snapshot_id: str
    step: int
    command: str | None
    """None if the checkpoint was asked for."""
    exit_code: int | None
    created_at: datetime
    promoted: bool
    parent_id: str | None
    own_bytes: int

    @classmethod
    def parse(cls, item: dict[str, Any]) -> Self:
        return cls(
            snapshot_id=item["snapshotID"],
            step=item["step"],
            command=item["command"],
            exit_code=item["exitCode"],
            created_at=datetime.fromisoformat(item["createdAt"]),
            promoted=item["promoted"],
            parent_id=item["parentID"],
            own_bytes=item["ownBytes"],
        )


@dataclass(frozen=True)
class CheckpointPolicy:
    """When a sandbox takes checkpoints, and how many of the latest it keeps."""

    after: After
    keep: int


@dataclass(frozen=True)
class LineageItem:
    """One node of the tree of templates, snapshots, checkpoints and sandboxes."""

    id: str
    kind: Literal["template", "snapshot", "checkpoint", "sandbox"]
    name: str | None
    parent_id: str | None
    """The nearest ancestor that still exists."""
    created_at: datetime
    own_bytes: int
    shared_bytes: int

    @classmethod
    def parse(cls, item: dict[str, Any]) -> Self:
        return cls(
            id=item["id"],
            kind=item["kind"],
            name=item.get("name"),
            parent_id=item["parentID"],
            created_at=datetime.fromisoformat(item["createdAt"]),
            own_bytes=item["ownBytes"],
            shared_bytes=item["sharedBytes"],
        )


@dataclass(frozen=True)
class FileState:
    """What is at a path of a snapshot."""

    path: str
    type: Literal["file", "directory", "symlink", "unknown"]
    size: int
    mode: int
    uid: int
    gid: int
    target: str | None
    """Where a link points."""

    @classmethod
    def parse(cls, item: dict[str, Any]) -> Self:
        fields = {name: item[name] for name in ["path", "type", "size", "mode", "uid", "gid"]}
        return cls(**fields, target=item.get("target"))


@dataclass(frozen=True)
class Change:
    """A path whose type, contents, mode or owner differs between two snapshots."""

    path: str
    change: Literal["added", "modified", "deleted"]
    old: FileState | None
    new: FileState | None

    @classmethod
    def parse(cls, item: dict[str, Any]) -> Self:
        old = FileState.parse(item["old"] | {"path": item["path"]}) if "old" in item else None
        return cls(item["path"], item["change"], old, FileState.parse(item) if "type" in item else None)


@dataclass(frozen=True)
class Contact:
    """A lookup, a connection, or a request that the egress gateway has read."""

    time: datetime
    kind: Literal["lookup", "connection", "request"]
    allowed: bool
    host: str | None
    address: str | None
    port: int | None
    protocol: str | None
    method: str | None
    path: str | None
    status: int | None
    source: Literal["server", "cache", "recording"] | None
    error: str | None
    bytes_sent: int
    bytes_received: int

    @classmethod
    def parse(cls, item: dict[str, Any]) -> Self:
        same = [
            "kind",
            "allowed",
            "host",
            "address",
            "port",
            "protocol",
            "method",
            "path",
            "status",
            "source",
            "error",
        ]
        return cls(
            time=datetime.fromisoformat(item["time"]),
            bytes_sent=item["bytesSent"],
            bytes_received=item["bytesReceived"],
            **{name: item[name] for name in same},
        )


@dataclass(frozen=True)
class NetworkLog:
    """What a sandbox has contacted since `since`, oldest first. It had no room for `dropped` more entries."""

    since: datetime
    dropped: int
    entries: list[Contact]

    @classmethod
    def parse(cls, log: dict[str, Any]) -> Self:
        entries = [Contact.parse(item) for item in log["entries"]]
        return cls(datetime.fromisoformat(log["since"]), log["dropped"], entries)
