"""One node serves all these tests. A test that needs other settings names a profile, as in
`@pytest.mark.profile("files")`; tests are grouped by profile, since each change costs a restart.
"""

import json
import shutil
import subprocess
from urllib.parse import quote

import packages
import pytest
from docker_api import Docker
from e2b import Sandbox
from e2e import AENV, FAILPOINTS, FIXTURE_PREFIX, PROGRAMS, ROOT, TIMEOUT, Node, self_signed, serve
from internet import DNS_PORT, HOST_FROM_NODE, make_certificates
from oci import FROM_NODE, Registry
from stock import StockNode

PROFILES = ["ublk", "files", "operated", "tuned", "online", "images", "images-evicted", "egress"]


def profile_of(item):
    marker = item.get_closest_marker("profile")
    return marker.args[0] if marker else PROFILES[0]


def pytest_collection_modifyitems(items):
    places = [place for place, item in enumerate(items) if "node" in getattr(item, "fixturenames", ())]
    ordered = sorted((items[place] for place in places), key=lambda item: PROFILES.index(profile_of(item)))
    for place, item in zip(places, ordered, strict=True):
        items[place] = item


@pytest.fixture(scope="session")
def certificate(tmp_path_factory):
    return self_signed(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="session")
def internet_directory(tmp_path_factory):
    make_certificates(directory := tmp_path_factory.mktemp("internet"), HOST_FROM_NODE)
    return directory


@pytest.fixture(scope="session")
def profiles(certificate, internet_directory):
    common = {"AENV_GUEST_TIMEOUT": str(TIMEOUT), "AENV_WARM_POOL": "2", "AENV_LOG_LEVEL": "debug"}
    # Uploads would compete with the guests for the one processor; test_repository.py waits for its own.
    common |= {"AENV_UPLOAD_DELAY": "3600"}
    common |= {"AENV_FAILPOINTS": FAILPOINTS}
    # Both lie in the world that test_network.py builds.
    common |= {"AENV_OPEN_RANGES": "192.168.77.0/24", "AENV_CLOSE_RANGES": "198.51.100.0/24"}
    # No name of an image leads anywhere but to the registry that test_images.py starts.
    common |= dict.fromkeys(
        ["AENV_DEFAULT_REGISTRY", "AENV_ALLOWED_REGISTRIES", "AENV_INSECURE_REGISTRIES"], FROM_NODE
    )
    online = common | {"AENV_OPEN_RANGES": "10.0.2.2/32"}
    online |= {"AENV_IMAGE_METADATA_KEY": "image", "AENV_IMAGE_TAG_TTL": "1h"}
    images = online | {"AENV_UPLOAD_DELAY": "0"}
    return {
        # It reaches the tests' registry and servers.
        "online": online,
        "images": images,
        "images-evicted": images | {"AENV_IMAGE_CACHE_SIZE": "1M", "AENV_IMAGE_TAG_TTL": "0"},
        "egress": common
        | {
            "AENV_OPEN_RANGES": f"{HOST_FROM_NODE}/32",
            "AENV_DNS_SERVERS": f"{HOST_FROM_NODE}:{DNS_PORT}",
            "AENV_UPSTREAM_CA": (internet_directory / "authority.pem").read_text(),
            "AENV_PACKAGE_HOSTS": packages.HOST,
        },
        "ublk": common | {"AENV_MEMORY_BACKING": "ublk"},
        "files": common | {"AENV_MEMORY_BACKING": "files"},
        "tuned": common | {"AENV_KERNEL": str(AENV.parents[1] / "kernel/vmlinux")},
        # Whatever an operator may turn on. The extension is a fixture of its own.
        "operated": common
        | {
            "AENV_TLS_CERT": certificate[0].read_text(),
            "AENV_TLS_KEY": certificate[1].read_text(),
            "AENV_ALLOW_PLAINTEXT": "true",
            "AENV_SANDBOX_PROXY_DOMAINS": "sbx.test",
            "AENV_CUSTOM_EXTENSION_URL": "http://127.0.0.1:9090/ext",
            "AENV_MAX_SANDBOXES": "3",
            "AENV_MAX_TIMEOUT": "3600",
            "AENV_MEMORY_RESERVE": "4800M",
            "AENV_METRICS_INTERVAL": "1",
            "AENV_ON_TIMEOUT": "pause",
            "AENV_API_KEY": f"e2b_{'1' * 40}, e2b_{'2' * 40}",
            "AENV_NODE_ID": "node-7",
            "AENV_LOG_FORMAT": "json",
        },
    }


@pytest.fixture(scope="session")
def shared_node(request, tmp_path_factory):
    node = (StockNode if request.config.getoption("stock") else Node)(tmp_path_factory.mktemp("node"))
    yield node
    node.power_off()
    shutil.rmtree(node.directory)


@pytest.fixture
def node(request, shared_node, profiles):
    """The node, which holds no sandbox, and no snapshot but those of `template`."""
    shared_node.offline = not profile_of(request.node).startswith(("online", "images", "egress"))
    shared_node.use(profiles[profile_of(request.node)])
    logged = len(shared_node.log())
    yield shared_node
    shared_node.clear()
    log = shared_node.log()[logged:]
    print(log[-20_000:])
    assert "panicked at" not in log and shared_node.key not in log


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.profile(name)) for name in ["ublk", "files"]])
def backing(request, node):
    """Runs a test once with each way of mapping guest memory."""
    return request.param


@pytest.fixture
def create(node):
    return lambda template=None, **options: Sandbox.create(
        template, **({"timeout": 3600, "request_timeout": TIMEOUT} | options)
    )


@pytest.fixture
def recipe(node, empty_registry, no_templates_left):
    """Builds one of `resources/recipes`, on the image that has what it would download."""

    def build(recipe, name, *arguments):
        empty_registry.push(f"oci:{AENV.parents[1]}/recipe-images:{recipe}", recipe)
        node.aenv("build", ROOT / "resources/recipes" / recipe, "--name", name, "--image", recipe, *arguments)

    return build


@pytest.fixture
def no_templates_left(node):
    yield
    for template in node.get("/templates"):
        node.api.delete(f"/templates/{quote(template['templateID'], safe='')}")
    node.api.delete("/build-cache")


@pytest.fixture
def docker(node, no_templates_left, tmp_path_factory):
    # A socket's path must be short.
    docker = Docker(node, tmp_path_factory.mktemp("docker"))
    yield docker
    docker.stop()


@pytest.fixture
def empty_registry(tmp_path_factory):
    registry = Registry(tmp_path_factory.mktemp("registry"))
    yield registry
    registry.stop()


@pytest.fixture
def sandbox(create):
    return create()


@pytest.fixture
def template(node, create):
    """Gives a snapshot in which one of `programs/` runs. It is made once, since Python is slow to start."""

    def running(program):
        name = FIXTURE_PREFIX + program.removesuffix(".py")
        if node.api.get(f"/snapshots/{name}").is_error:
            with create() as sandbox:
                serve(sandbox, program)
                sandbox.create_snapshot(name=name)
        return name

    return running


@pytest.fixture
def subject(create, template):
    return create(template("subject.py"))


@pytest.fixture
def web(create, template):
    return create(template("web.py"))


@pytest.fixture
def extension(node):
    """Runs the extension that the profile "operated" needs; calling this gives the next hook it received."""
    command = node.command("debug", "shell", "--", "python3", "-c", (PROGRAMS / "extension.py").read_text())
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as service:
        try:
            assert service.stdout.readline() == b"null\n"
            yield lambda: json.loads(service.stdout.readline())
        finally:
            service.kill()
