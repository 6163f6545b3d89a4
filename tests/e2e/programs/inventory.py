"""Runs on the node's host, and prints all that a sandbox could leave behind there."""

import collections
import contextlib
import glob
import json
import os
import re
import sys

data = sys.argv[1]
with open(f"{data}/server.pid") as file:
    server = int(file.read())

processes, descriptors, vmms, idle_vmms = collections.Counter(), collections.Counter(), [], []
for pid in filter(str.isdigit, os.listdir("/proc")):
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        with open(f"/proc/{pid}/stat") as file:
            name, _, rest = file.read().partition("(")[2].rpartition(")")
        if name.startswith("aenv-") or int(rest.split()[1]) == server:
            processes[name] += 1
        if name == "aenv-vmm":
            vmms.append(int(pid))
            if not any(os.readlink(link).startswith(data) for link in glob.glob(f"/proc/{pid}/fd/*")):
                idle_vmms.append(int(pid))


def without_pid(path):
    """The warm pool's VMMs are replaced by others."""
    return re.sub(r"/vmms/\d+", "/vmms/PID", path)


# Connections of clients come and go.
with open("/proc/net/tcp") as file:
    connections = {f"socket:[{line.split()[9]}]" for line in file}
for link in glob.glob(f"/proc/{server}/fd/*"):
    with contextlib.suppress(FileNotFoundError):
        if (target := os.readlink(link)) not in connections:
            descriptors[without_pid(target) if target.startswith(data) else re.sub(r"\d+", "", target)] += 1

held = {
    "processes": processes,
    "descriptors": descriptors,
    "devices": sorted(glob.glob("/dev/ublk[bc][0-9]*")),
    # A build's status and log are meant to outlast it.
    "files": sorted(
        without_pid(f"{parent}/{name}")
        for parent, _, names in os.walk(data)
        for name in names
        if parent != f"{data}/builds"
    ),
    "cgroups": sum(1 for _ in os.walk("/sys/fs/cgroup")),
}
with open(f"/proc/{server}/status") as file:
    status = dict(line.split()[:2] for line in file if line.startswith(("Threads:", "RssAnon:")))
disk = os.statvfs(data)
usage = {
    "threads": int(status["Threads:"]),
    "memory_kib": int(status["RssAnon:"]),
    "disk_kib": (disk.f_blocks - disk.f_bfree) * disk.f_frsize >> 10,
}
print(json.dumps({"held": held, "usage": usage, "vmms": vmms, "idle_vmms": idle_vmms}))
