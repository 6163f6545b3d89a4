"""Templates from E2B's steps and from Dockerfiles. None of these needs a registry."""

import io
import tarfile

import pytest
from e2b import BuildException, Template, wait_for_port
from e2e import error_of, eventually, run
from oci import Layout, like_alpine, sh, write

pytestmark = pytest.mark.usefixtures("no_templates_left")


@pytest.fixture(scope="module")
def alpine(tmp_path_factory):
    """As `docker save` would write it."""
    directory = tmp_path_factory.mktemp("alpine")
    settings = ["--config.env", "PATH=/opt/bin:/bin", "--config.env", "FLAVOUR=musl"]
    image = Layout(directory / "layout").add("v1", like_alpine(directory / "tree"), *settings)
    sh("skopeo", "copy", image, f"docker-archive:{directory}/saved.tar:alpine:v1")
    return directory / "saved.tar"


def build(template, name, **options):
    """The build, and its log."""
    log = []
    info = Template.build(template, name, on_build_logs=lambda entry: log.append(entry.message), **options)
    return info, log


def test_a_dockerfile_saved_on_windows_becomes_a_template(node, create, alpine, tmp_path):
    dockerfile = "from scratch\ncopy . /app/\nworkdir /app\nenv PATH=/app:$PATH\n"
    dockerfile += 'run <<EOF\ncat kept >"$FLAVOUR"\nEOF\n'
    files = {"kept": "text", "left.log": "", ".dockerignore": "*.log\r\nDockerfile\r\n.*\r\n"}
    write(tmp_path, files | {"Dockerfile": "\ufeff" + dockerfile.replace("\n", "\r\n")})
    built = node.aenv("build", tmp_path, "--name", "app:v1", "--image", alpine, "--disk-size-mb", "300")
    assert "[4/4] RUN <<EOF (line 5)" in built.stderr

    sandbox = create(built.stdout.strip())
    assert run(sandbox, "echo $PATH * $(cat musl) $(whoami)") == "/app:/opt/bin:/bin kept musl text root\n"
    assert node.get(f"/sandboxes/{sandbox.sandbox_id}")["diskSizeMB"] == 300
    assert Template.exists("app") and [tag.tag for tag in Template.get_tags("app")] == ["v1"]


def test_wrong_requests_are_refused_before_anything_runs(node, tmp_path):
    write(tmp_path, {"Dockerfile": "FROM scratch\n\nRUN --mount=type=ssh,required true\n"})
    assert "line 3: RUN --mount=type=ssh" in node.aenv("build", tmp_path, "--name", "a", check=False).stderr
    assert not Template.exists("a")
    error_of(node.api.get("/templates/a/tags"), 404)
    error_of(node.api.post("/v3/templates", json={"name": "base"}), 409)
    error_of(node.api.post("/v3/templates", json={"name": "a", "diskSizeMB": 1 << 30}), 400)
    for image in [
        "/var/lib/aenv/api-key",
        "oci:/var/lib/aenv",
        "docker-archive:../api-key",
        "upload://../api-key",
    ]:
        assert node.api.post("/sandboxes-cold", json={"image": image}).status_code in (400, 403)

    url = node.api.get("/templates/a/files/abc").json()["url"]
    error_of(node.anonymous.put(url.replace("/abc?", "/abd?"), content=b""), 403)
    assert "not a tar archive" in error_of(node.anonymous.put(url, content=b"text" * 200), 400)
    assert not node.api.get("/templates/a/files/abc").json()["present"]


@pytest.mark.full
def test_only_what_changed_runs_again(node, create, tmp_path):
    write(tmp_path, {"site/index.html": "first"})

    def template(last):
        steps = Template(file_context_path=tmp_path).from_base_image().set_user("web").set_workdir("/www")
        steps = (
            steps.set_envs({"PATH": "/www:$PATH"}).copy("site", "site").run_cmd("echo $RANDOM$RANDOM >random")
        )
        return steps.run_cmd(last).set_start_cmd("python3 -m http.server -d site", wait_for_port(8000))

    first, log = build(template("echo one | tee last"), "site")
    assert "  one" in log and "cached" not in log
    second, log = build(template("echo two | tee last"), "site", tags=["default", "v2"])
    assert log.count("cached") == 4 and "  two" in log and second.template_id == first.template_id

    old, new = create(f"site:{first.build_id}"), create(second.template_id)
    assert run(old, "cat random") == run(new, "cat random")
    report = "echo $(cat last) $(curl -s localhost:8000) $(stat -c %U site/*) $USER $PWD ${PATH%%:*}"
    assert [run(old, report), run(new, report)] == [
        f"{last} first web web /www /www\n" for last in ["one", "two"]
    ]
    assert new.get_info().template_id == "site"
    # At another size it is booted again, and so is its server.
    resized = node.post("/v2/sandboxes", 201, templateID="site:v2", memoryMB=512)["sandboxID"]
    assert node.aenv("exec", resized, "curl", "-s", "localhost:8000").stdout == "first"

    Template.assign_tags(f"site:{first.build_id}", ["v2", "stable"])
    Template.remove_tags("site", "stable")
    node.restart_server()
    tags = {tag.tag: tag.build_id for tag in Template.get_tags("site")}
    assert tags == {"default": second.build_id, "v2": first.build_id}
    assert Template.get_build_status(first).status.value == "ready"
    assert Template.get_info("site").default_build.build_id == second.build_id
    assert [item.tags for item in Template.list_builds("site").next_items()] == [["default"], ["v2"]]
    assert {item.template_id: item.build_count for item in Template.list().next_items()} == {
        "base": 1,
        "site": 2,
    }
    assert Template.delete("site") and not Template.exists("site")


@pytest.mark.full
def test_builds_run_together_and_a_failed_one_leaves_no_name(node, create):
    shared = "echo $RANDOM$RANDOM >shared"
    steps = [Template().from_template("base").run_cmd(shared).run_cmd(f"echo {tag} >tag") for tag in "ab"]
    builds = [
        Template.build_in_background(step, f"task:{tag}") for step, tag in zip(steps, "ab", strict=True)
    ]
    assert {tag.tag: tag.build_id for tag in Template.get_tags("task")} == {
        "a": builds[0].build_id,
        "b": builds[1].build_id,
    }
    unfinished = node.api.post("/v2/sandboxes", json={"templateID": f"task:{builds[0].build_id}"})
    assert "does not exist" in error_of(unfinished, 404)
    for info in builds:
        status = eventually(
            lambda info=info: Template.get_build_status(info).status.value, lambda now: now != "building"
        )
        assert status == "ready"
    first, second = (run(create(f"task:{tag}"), "cat shared tag").split() for tag in "ab")
    assert first[0] == second[0] and (first[1], second[1]) == ("a", "b")

    failing = Template().from_template("base").run_cmd(shared).run_cmd("echo $((6 * 7)) >&2; exit 3")
    for name in ["broken", "task:a"]:
        with pytest.raises(BuildException, match=r"(?s)step 2, RUN echo .*exit status 3\n  42"):
            build(failing, name)
    assert not Template.exists("broken") and run(create("task:a"), "cat tag") == "a\n"
    error_of(node.api.get("/templates/broken/tags"), 404)
    assert "exit status 3" in node.aenv("template", "watch", "broken", check=False).stderr
    with pytest.raises(BuildException, match="the start command failed: exit status 4"):
        build(Template().from_template("base").set_start_cmd("exit 4", "false"), "broken")


STAGES = """\
ARG WORD=default
FROM scratch AS tools
ARG WORD
SHELL ["/bin/sh", "-euc"]
RUN mkdir -p /out/deep && echo $WORD >/out/deep/word && chown 7:8 /out/deep/word \\
    && chmod 4755 /out/deep/word && (sleep 1000 &)
RUN <<EOF
#!/bin/awk -f
BEGIN { exit system("! pidof sleep") }
EOF

FROM tools AS unused
RUN false

FROM scratch
COPY --from=tools /bin /bin
COPY --from=tools /ou* /copied/
ADD bundle.tar.xz plain.txt /added/
COPY --chown=5 --chmod=750 <<EOF /greet
echo hello ${WORD:-unset} >/tmp/greeted; exec sleep 1000
EOF
USER 5:5
ENTRYPOINT ["/bin/sh"]
CMD ["/greet"]
"""


@pytest.mark.full
def test_stages_arguments_and_archives(node, create, alpine, tmp_path):
    write(tmp_path, {"recipe": STAGES, "context/plain.txt": "plain"})
    with tarfile.open(tmp_path / "context/bundle.tar.xz", "w:xz") as bundle:
        bundle.addfile(tarfile.TarInfo("inner/file"), io.BytesIO())
    command = [
        "build",
        "-f",
        tmp_path / "recipe",
        tmp_path / "context",
        "--name",
        "staged",
        "--image",
        alpine,
    ]
    command += ["--build-arg", "WORD=given", "--ready-cmd", "test -s /tmp/greeted"]
    assert "cached" not in node.aenv(*command).stderr
    report = "cat /copied/deep/word /tmp/greeted; stat -c '%n %a %u:%g' /copied/deep/* /greet;"
    report += "find /added -type f | sort"
    expected = [
        "given",
        "hello unset",
        "/copied/deep/word 4755 7:8",
        "/greet 750 5:5",
        "/added/inner/file",
        "/added/plain.txt",
    ]
    assert run(create("staged"), report).splitlines() == expected

    (tmp_path / "context/plain.txt").touch()
    write(tmp_path, {"context/unrelated": ""})
    assert node.aenv(*command).stderr.count("cached\n") == 6
    (tmp_path / "context/plain.txt").unlink()
    failure = node.aenv(*command, check=False).stderr
    assert 'ADD bundle.tar.xz plain.txt /added/ (line 18): "plain.txt" does not exist' in failure


@pytest.mark.full
def test_a_templates_disk_grows_to_have_the_room_asked_for(node, create):
    build(Template().from_template("base"), "roomy", min_free_disk_mb=20_000)
    assert int(run(create("roomy"), "df -m --output=avail / | tail -1")) >= 20_000
