"""A create that mounts snapshots' disks, for which E2B's SDK has no keyword."""

from collections.abc import Mapping
from dataclasses import dataclass

from .calls import Call, Saved, id_of
from .options import BasicOptions

FIELDS = {
    "timeout": "timeout",
    "metadata": "metadata",
    "envs": "envVars",
    "allow_internet_access": "allowInternetAccess",
    "cpu_count": "cpuCount",
    "memory_mb": "memoryMB",
}


@dataclass(frozen=True)
class Mount:
    """A directory of a snapshot's disk, read-only."""

    snapshot: Saved
    path: str = "/"
    follow_links: bool = False
    """Whether its symbolic links work. They can then lead to the new sandbox's own files."""


def create(template: Saved, mounts: Mapping[str, Mount], options: BasicOptions) -> Call[str]:
    """Gives the sandbox's ID."""
    if unknown := options.keys() - BasicOptions.__annotations__.keys():
        raise TypeError(f"with_mounts() does not take {', '.join(sorted(unknown))}")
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
    body = {FIELDS[name]: value for name, value in options.items() if name in FIELDS and value is not None}
    body |= {"templateID": id_of(template), "attachedDrives": drives}
    return Call("POST", ("v2", "sandboxes"), lambda made: str(made["sandboxID"]), body)
