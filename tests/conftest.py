"""Moves the whole run into a network namespace of its own, so that nothing it sends can leave the machine.

Whatever a test needs from the network must be fetched before: by `make`, or in `pytest_configure` here.
"""

import ctypes
import os
import subprocess
import warnings
from pathlib import Path

import pytest

AENV = Path(os.environ.get("CARGO_TARGET_DIR", Path(__file__).parents[1] / "target")) / "release/aenv"
CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
LOOPBACK_UP = ["ip", "link", "set", "lo", "up"]
# These have nodes of their own, or need more than the package.
NOT_ON_STOCK = (
    "cluster code_interpreter compose desktop docker egress guides kernel repository soak upgrade".split()
)


def pytest_addoption(parser):
    parser.addoption("--native", action="store_true", help="leave out the tests that start an emulated node")
    parser.addoption(
        "--stock", action="store_true", help="run what can run on the package, in a stock Debian"
    )
    parser.addoption("--no-stock", action="store_true", help="leave out what --stock runs")


def is_emulated(item):
    return {"shared_node", "cluster", "host"} & set(item.fixturenames)


def runs_on_stock(item):
    is_short = not item.get_closest_marker("full")
    return item.path.parent.name == "e2e" and is_short and item.path.stem[len("test_") :] not in NOT_ON_STOCK


def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        if config.option.stock:
            return runs_on_stock(item)
        if item.get_closest_marker("stock") or (config.option.no_stock and runs_on_stock(item)):
            return False
        return not (config.option.native and is_emulated(item))

    config.hook.pytest_deselected(items=[item for item in items if not is_wanted(item)])
    # The node that those of `e2e` share runs until the end, so tests with nodes of their own go first.
    items[:] = sorted(filter(is_wanted, items), key=lambda item: item.path.parent.name == "e2e")


def pytest_configure(config):
    if hasattr(config, "workerinput"):
        return
    if AENV.exists() and not config.getoption("native"):
        subprocess.run([AENV, "debug", "images", "--node"], stdout=subprocess.DEVNULL, check=True)
    for name in [name for name in os.environ if name.lower().endswith("_proxy") or name.startswith("E2B_")]:
        del os.environ[name]

    # Entering a namespace cannot be undone, so another process tries it first.
    uid, gid = os.geteuid(), os.getegid()
    trial = ["unshare", "--net", *(["--map-root-user"] if uid else []), *LOOPBACK_UP]
    if subprocess.run(trial, capture_output=True).returncode != 0:
        warnings.warn(
            pytest.PytestWarning("NOT ISOLATED: this host allows no network namespace"), stacklevel=1
        )
        return
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET | (CLONE_NEWUSER if uid else 0)) != 0:
        raise OSError(ctypes.get_errno(), "cannot enter a network namespace")
    if uid:
        for name, text in [("uid_map", f"0 {uid} 1"), ("setgroups", "deny"), ("gid_map", f"0 {gid} 1")]:
            Path("/proc/self", name).write_text(text)
    subprocess.run(LOOPBACK_UP, check=True)
