"""Dockerfiles build as Docker builds them. Those in `dockerfiles/` are built by buildah too, and compared."""

import functools
import hashlib
import http.server
import os
import secrets
import subprocess
import threading
from pathlib import Path

import pytest
from buildah import PACK_ROOT, Buildah, base_images, listing, make_context
from e2b import Template
from e2e import DATA, TIMEOUT, run
from oci import sh, write

pytestmark = pytest.mark.usefixtures("no_templates_left")
CORPUS = Path(__file__).parent / "dockerfiles"
# An emulated node that is not offline finds this machine's loopback there.
HOST_FROM_NODE = "10.0.2.2"
CONFIG = (
    "User WorkingDir Entrypoint Cmd Shell OnBuild Labels ExposedPorts Volumes StopSignal Healthcheck".split()
)


def file(contents, access="644 0:0", *other_names):
    return (f"file {access}", contents, *other_names)


def directory(access="755 0:0"):
    return (f"directory {access}", "")


def gateways_trust(node):
    """What a template gets before its start command runs."""
    made = ["", "/local", "/local/sbin", "/local/share", "/local/share/ca-certificates"]
    return {f"usr{path}": directory() for path in made} | {
        "usr/local/sbin/runc": ("link 777 0:0", "/dev/.aenv-runc"),
        "usr/local/share/ca-certificates/aenv-egress.crt": file(node.api.get("/network/authority").text),
    }


# Where buildah departs from Docker's reference and source: what Docker has at the path, if anything.
DOCKER_DIFFERS = {
    "variables": {
        # Variables in a here-document are expanded unless its name is quoted.
        "out/global/deep/inline/FIRST": file("\"2\" 'two  words' $ONE\n"),
        # WORKDIR makes its directory even if nothing uses it.
        "out/relative": directory(),
    },
    "files": {
        # Every --exclude counts, and from the directory that is copied.
        "out/excluded/main.c": None,
        "out/excluded/sub/util.h": None,
    },
    "mounts": {
        # A bind mount of the context lacks what .dockerignore leaves out.
        "out/context": file("kept.log\n"),
    },
}


@pytest.fixture(scope="module")
def layout(tmp_path_factory):
    return base_images(tmp_path_factory.mktemp("images"))


@pytest.fixture
def context(tmp_path):
    return make_context(tmp_path / "context")


@pytest.fixture
def build(node, layout, context, tmp_path):
    """Builds a Dockerfile's text, in which `base` and `other` are the images of `layout`."""

    def build(text, *options, name="built", **how):
        write(tmp_path, {"Dockerfile": text})
        images = [f"--build-context={image}=oci-layout://{layout}:{image}" for image in ["base", "other"]]
        return node.aenv(
            "build", context, "-f", tmp_path / "Dockerfile", "-t", name, *images, *options, **how
        )

    return build


@pytest.fixture
def result(node, create):
    """A template's files and its configuration."""

    def result(name="built"):
        sandbox = create(name)
        run(sandbox, f"{PACK_ROOT} >/tmp/root.tar", user="root")
        archive = sandbox.files.read("/tmp/root.tar", format="bytes", request_timeout=TIMEOUT)
        return listing(bytes(archive)), node.get(f"/v2/templates/{name}")["imageConfig"]

    return result


class Files(http.server.SimpleHTTPRequestHandler):
    """Serves a directory. Under /smart, its repository is served as a git host does, and not as files."""

    def upload_pack(self, kind, start, *options, request=b""):
        command = ["git", "upload-pack", "--stateless-rpc", *options, f"{self.directory}/project.git"]
        answer = start + subprocess.run(command, input=request, capture_output=True).stdout
        self.send_response(200)
        self.send_header("Content-Type", f"application/x-git-upload-pack-{kind}")
        self.end_headers()
        self.wfile.write(answer)

    def do_POST(self):
        self.upload_pack("result", b"", request=self.rfile.read(int(self.headers["Content-Length"])))

    def send_head(self):
        if self.path.startswith("/smart/"):
            return self.upload_pack(
                "advertisement", b"001e# service=git-upload-pack\n0000", "--advertise-refs"
            )
        if self.path.startswith("/private") and self.headers["Authorization"] != "Bearer opensesame":
            return self.send_error(401)
        return super().send_head()


def git(tree, *arguments):
    return sh(
        "git", "-C", tree, "-c", "user.name=test", "-c", "user.email=test@example.com", *arguments
    ).strip()


def publish(project, files, served):
    git(write(project, files), "add", ".")
    git(project, "commit", "--message", "A change")
    git(project, "push", "--follow-tags", served / "project.git", "main")
    git(served / "project.git", "update-server-info")


@pytest.fixture
def server(tmp_path):
    """The port of a server for `served/`, which has a context's files and the repository `project/`."""
    served, project = make_context(tmp_path / "served"), tmp_path / "project"
    git(tmp_path, "init", "--bare", "--initial-branch=main", served / "project.git")
    git(tmp_path, "init", "--initial-branch=main", project)
    publish(project, {"docs/page": "first\n"}, served)
    git(project, "tag", "--message", "The first", "v1")
    publish(project, {"docs/page": "second\n", "readme": "second\n"}, served)
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Files, directory=served)
    ) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_port
        server.shutdown()


EVERYDAY = """\
FROM base AS a
ARG V=1
CMD ["parent"]
FROM a
ARG FLAVOUR=argument
RUN --mount=type=cache,target=/c --mount=type=secret,id=token touch /c/f && cat /run/secrets/token
RUN cat >/f << 'EOF' && echo $V $FLAVOUR >>/f
FROM $V
EOF
ENTRYPOINT ["/bin/false"]
"""


def test_everyday_forms(build, create, node):
    built = build(EVERYDAY, "--secret", "id=token", env=os.environ | {"token": "opensesame"})
    assert "  ****\n" in built.stderr and "opensesame" not in built.stderr
    report = "cat /f; echo $FLAVOUR ${V-unset}; ls -d /c /run/secrets 2>/dev/null || true"
    assert run(create("built"), report) == "FROM $V\n1 argument\nmusl unset\n"
    config = node.get("/v2/templates/built")["imageConfig"]
    assert (config["Entrypoint"], config.get("Cmd")) == (["/bin/false"], None)


@pytest.mark.full
@pytest.mark.profile("online")
@pytest.mark.parametrize("name", ["variables", "files", "mounts", "triggers", "addresses"])
def test_it_is_what_buildah_builds(name, node, build, result, layout, context, server, tmp_path):
    buildah, dockerfile = Buildah(tmp_path / "buildah"), CORPUS / f"{name}.Dockerfile"
    triggers = "FROM base\nONBUILD COPY a.txt /out/\nONBUILD RUN echo trigger of the image >/out/order\n"
    write(tmp_path, {"token": "opensesame", "named/note": "note\n", "triggering": triggers})
    for image in ["base", "other"]:
        buildah.load(f"oci:{layout}:{image}", image)
    buildah.build("triggering", tmp_path / "triggering", context)
    buildah("push", "triggering", f"docker-archive:{tmp_path}/triggering.tar")
    checksum = hashlib.sha256(b"a.txt\n").hexdigest()
    options = [f"--secret=id={id},src={tmp_path}/token" for id in ["token", "key"]]
    options += [f"--build-context=named={tmp_path}/named", f"--build-arg=CHECKSUM=sha256:{checksum}"]
    options += ["--build-arg=GIVEN=given", "--build-arg=FTP_PROXY=ftp://127.0.0.1:9"]

    # buildah does not see that a trigger needs a stage.
    theirs = [f"--build-arg=SERVER=http://127.0.0.1:{server}", f"--skip-unused-stages={name != 'triggers'}"]
    buildah.build(name, dockerfile, context, *options, *theirs)
    expected, expected_config = buildah.result(name)
    # buildah keeps a repository's .git, which Docker does only with --keep-git-dir.
    expected = {path: entry for path, entry in expected.items() if ".git" not in path.split("/")}
    for path, entry in DOCKER_DIFFERS.get(name, {}).items():
        assert expected.pop(path, None) != entry, f"buildah now agrees on {path}"
        expected |= {path: entry} if entry else {}
    if expected_config.get("Entrypoint"):
        expected |= gateways_trust(node)

    ours = [f"--build-arg=SERVER=http://{HOST_FROM_NODE}:{server}"]
    ours += [f"--build-context=triggering=docker-image://{tmp_path}/triggering.tar"]
    build(dockerfile.read_text(), *options, *ours)
    files, config = result()
    assert any(path.startswith("out/") for path in files)
    assert dict(files.items() - expected.items()) == dict(expected.items() - files.items())
    assert sorted(config["Env"]) == sorted(expected_config["Env"])
    assert {key: config.get(key) or None for key in CONFIG} == {
        key: expected_config.get(key) or None for key in CONFIG
    }


@pytest.mark.full
@pytest.mark.profile("online")
def test_what_buildah_cannot_show_is_as_docker_has_it(build, result, context):
    write(context, {"special/one": "linked\n"})
    os.link(context / "special/one", context / "special/two")
    os.mkfifo(context / "special/fifo", 0o600)
    build((CORPUS / "beyond-buildah.Dockerfile").read_text())
    files = {path.removeprefix("out/"): entry for path, entry in result()[0].items()}
    expected = {
        "spaced": file("FROM $FLAVOUR\n"),
        "program": file("argument\n"),
        "offline": file("lo\n"),
        "online": file("eth0\n"),
        "small": None,
        "symbolic/run.sh": file("src/run.sh\n", "755 0:0"),
        "symbolic/notes": file("src/sub/notes\n"),
        "private": file("a.txt\n", "600 0:50"),
        "link": directory(),
        "real/a.txt": None,
        "layered": directory(),
        "layered/directory": file("a.txt\n"),
        "real/target": file("a.txt\n"),
        "last": file("b.md\n"),
        "special/one": file("linked\n", "644 0:0", "out/special/two"),
        "special/fifo": ("fifo 600 0:0", ""),
        "packed/bundle.tar.gz": file((context / "bundle.tar.gz").read_bytes().decode("latin-1")),
        "chowned/inner": directory("711 1000:1001"),
        "nodes/null": ("device 640 0:0", ""),
        "numbers": file("1:3\n"),
        "seed": file("seed\n"),
    }
    assert {path: files.get(path) for path in expected} == expected
    assert sorted(path for path in files if path.startswith(("bare/", "excluded/"))) == [
        "bare/a.txt",
        "excluded/b.md",
    ]


@pytest.mark.full
@pytest.mark.profile("online")
def test_a_cache_outlasts_builds_until_it_is_pruned(node, build):
    def runs(number, *options):
        """How often the cache has been used. The build fails, which saves booting a template."""
        text = f"FROM base\nRUN --mount=type=cache,target=/c echo {number} >>/c/runs"
        text += "; echo runs: $(cat /c/runs); false"
        return build(text, *options, check=False).stderr.split("\n  runs: ")[1].splitlines()[0]

    assert [runs(1), runs(2), runs(3, "--no-cache"), runs(4)] == ["1", "1 2", "3", "3 4"]
    node.aenv("template", "prune")
    assert runs(5) == "5"


@pytest.mark.full
@pytest.mark.profile("images")
def test_a_secret_is_kept_nowhere(node, build, create, tmp_path):
    secret, written = secrets.token_hex(20), secrets.token_hex(20)
    text = "FROM base\nRUN --mount=type=secret,id=a,env=A,target=/a,required echo $A; cat /a\n"
    text += f'RUN test -z "$A" && ! test -e /a && echo {written} >/written\n'
    assert 'the secret "a", which was not given' in build(text, check=False).stderr
    log = build(text, "--secret", f"id=a,src={write(tmp_path, {'a': secret})}/a").stderr
    assert log.count("  ****\n") == 2 and secret not in log + node.log()
    # The reserve is gigabytes of zeros, which grep would take for one line.
    search = f"grep -rlazF -D skip --exclude=reserve {{}} {DATA} || [ $? = 1 ]"
    assert node.shell(search.format(written)) and not node.shell(search.format(secret))
    assert (
        build(text, "--secret", "id=a,env=OTHER", env=os.environ | {"OTHER": "other"}).stderr.count(
            "cached\n"
        )
        == 2
    )


@pytest.mark.full
@pytest.mark.profile("online")
def test_an_address_is_looked_at_again(build, create, server, tmp_path):
    url, served = f"http://{HOST_FROM_NODE}:{server}", write(tmp_path / "served", {"private": "first\n"})
    first = git(tmp_path / "project", "rev-parse", "v1^{commit}")
    text = f"FROM base\nADD --unpack {url}/bundle.tar.gz /unpacked\n"
    text += f"ADD --keep-git-dir --checksum={first} {url}/smart/project.git#v1 /pinned\n"
    text += f"ADD {url}/project.git /latest\nADD {url}/private /\n"
    options = [
        "--secret",
        f"id=HTTP_AUTH_TOKEN_{HOST_FROM_NODE},src={write(tmp_path, {'token': 'opensesame'})}/token",
    ]
    assert "401" in build(text, check=False).stderr
    assert build(text + "RUN false", *options, check=False).stderr.count("cached\n") == 3
    write(served, {"private": "second\n"})
    assert build(text + "RUN false", *options, check=False).stderr.count("cached\n") == 3
    publish(tmp_path / "project", {"readme": "third\n"}, served)
    assert build(text, *options).stderr.count("cached\n") == 2
    report = (
        "cat /private /latest/readme /pinned/.git/HEAD; ls /pinned/.git/refs/tags /unpacked; ls -A /latest"
    )
    assert run(create("built"), report).split() == (
        f"second third {first} /pinned/.git/refs/tags: v1 /unpacked: inner docs readme".split()
    )
    for source, expected in [
        (f"--checksum=sha256:{'0' * 64} {url}/a.txt", "its checksum is sha256:"),
        (f"--checksum={first} {url}/project.git", "its commit is"),
        (f"{url}/project.git#none", "no branch, tag or commit none"),
    ]:
        assert expected in build(f"FROM base\nADD {source} /a", check=False).stderr


@pytest.mark.full
@pytest.mark.profile("online")
def test_a_templates_triggers_and_configuration_are_inherited(node, build, create, context):
    os.setxattr(context / "a.txt", "user.note", b"two\nlines")
    build("FROM template://base\nLABEL a=b\nONBUILD COPY a.txt /triggered/\n", name="parent")
    node.restart_server()
    # Nothing in this text says that the context is needed.
    build("FROM template://parent\n", name="child")
    config = node.get("/v2/templates/child")["imageConfig"]
    assert (config["Labels"], config.get("OnBuild")) == ({"a": "b"}, None)
    build("FROM template://base\nCOPY --from=template://child /triggered/a.txt /\n")
    report = """python3 -c "import os; print(os.getxattr('/a.txt', 'user.note'))" """
    assert run(create("built"), report) == "b'two\\nlines'\n"


@pytest.mark.full
@pytest.mark.profile("online")
def test_e2bs_steps_leave_directories_alone_and_know_home(node, create, tmp_path):
    write(tmp_path, {"root/etc/new/file": ""})
    steps = Template(file_context_path=tmp_path).from_base_image().copy("root", "/")
    Template.build(steps.set_envs({"P": "$HOME/bin"}), "built")
    report = "echo $P $(stat -c %U / /etc /etc/new /etc/new/file)"
    assert run(create("built"), report) == "/root/bin root root user user\n"
