"""Runs on the node's host, and prints what /proc shows of every VMM that runs a guest, by its PID."""

import contextlib
import glob
import json
import os
from pathlib import Path

NAMESPACES = ["mnt", "pid", "net", "ipc", "uts", "cgroup"]


def fields(path):
    return {
        name: value.split()
        for name, _, value in (line.partition(":") for line in path.open(errors="replace"))
    }


def describe(process):
    cgroup = Path("/sys/fs/cgroup" + (process / "cgroup").read_text().strip().removeprefix("0::"))
    return {
        "threads": {task.name: fields(task / "status") for task in (process / "task").iterdir()},
        "namespaces": [os.readlink(process / "ns" / name) for name in NAMESPACES],
        "root": os.listdir(process / "root"),
        "mounts": (process / "mounts").read_text().splitlines(),
        "interfaces": [line.split(":")[0].strip() for line in (process / "net/dev").open() if ":" in line],
        "environment": (process / "environ").read_text(),
        "files": [
            [
                os.readlink(link),
                int(fields(process / "fdinfo" / link.name)["flags"][0], 8) & os.O_ACCMODE != 0,
            ]
            for link in (process / "fd").iterdir()
        ],
        "cgroup": {
            name: (cgroup / name).read_text().split() for name in ["cpu.max", "memory.max", "pids.max"]
        },
        "members": (cgroup / "cgroup.procs").read_text().split(),
    }


vmms = {}
for process in map(Path, glob.glob("/proc/[0-9]*")):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        if (process / "comm").read_text() == "aenv-vmm\n":
            found = describe(process)
            # Those of the warm pool have no tap yet.
            if any(name == "/dev/net/tun" for name, _ in found["files"]):
                vmms[process.name] = found
print(json.dumps({"vmms": vmms, "host": [os.readlink(f"/proc/1/ns/{name}") for name in NAMESPACES]}))
