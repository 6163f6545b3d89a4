"""A create that mounts snapshots' disks, for which E2B's SDK has no keyword."""

from collections.abc import Mapping
from dataclasses import dataclass

from . import calls
from .calls import Call, Saved, id_of
from .options import BasicOptions


@dataclass(frozen=True)
class Mount:
    """A directory of a snapshot's disk, read-only."""

    snapshot: Saved
    path: str = "/"
    follow_links: bool = False
    """Whether its symbolic links work. They can then lead to the new sandbox's own files."""


def create(template: Saved, mounts: Mapping[str, Mount], options: BasicOptions) -> Call[str]:
    """Gives the sandbox's ID."""
    drives = [
        {
            "driveID": f"mount{number}",
            "source": {"snapshotID": id_of(mount.snapshot)},
            "mountPath": at,
            "subPath": mount.path.strip("/") or None,
            "followLinks": mount.follow_links,
        }
        for number, (at, mount) in enumerate(mounts.items())
    ]
    return calls.create("with_mounts", template, options, {"attachedDrives": drives})
