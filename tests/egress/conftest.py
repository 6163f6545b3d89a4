"""The egress gateway, on a native node: see `native.py`."""

import os
import subprocess

import packages
import pytest
from e2b import Sandbox
from internet import Internet, make_certificates
from native import OTHER, PUBLIC, Guest, NativeNode


@pytest.fixture(scope="session")
def servers(tmp_path_factory):
    if os.stat("/").st_uid != 0 or os.geteuid() != 0 or not os.access("/dev/kvm", os.W_OK):
        assert "CI" not in os.environ, "the gateway's tests need root and /dev/kvm"
        pytest.skip("NOT RUN: the gateway's tests need root and /dev/kvm")
    for address in [PUBLIC, OTHER]:
        subprocess.run(["ip", "address", "add", address, "dev", "lo"], check=True)
    make_certificates(directory := tmp_path_factory.mktemp("internet"), PUBLIC)
    internet = Internet(directory, PUBLIC, PUBLIC)
    packages.publish(internet.files)
    yield internet
    internet.stop()
    for address in [PUBLIC, OTHER]:
        subprocess.run(["ip", "address", "delete", f"{address}/32", "dev", "lo"], check=True)


@pytest.fixture
def internet(servers):
    servers.forget()
    return servers


@pytest.fixture
def settings():
    return {}


@pytest.fixture
def native(internet, settings):
    (node := NativeNode(internet)).use(settings)
    yield node
    node.remove()


@pytest.fixture
def plug(native):
    """Gives a sandbox's guest."""
    guests = []
    yield lambda sandbox, node=native: guests.append(Guest(node, sandbox)) or guests[-1]
    for guest in guests:
        guest.holder.communicate()


@pytest.fixture
def guest_with(native, plug):
    """Creates a sandbox with this `network`, as the API spells it."""

    def create(template="base", **network):
        made = native.post("/v2/sandboxes", 201, templateID=template, timeout=3600, network=network)
        return plug(Sandbox.connect(made["sandboxID"], timeout=3600))

    return create
