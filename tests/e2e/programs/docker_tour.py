"""docker-py's calls, against DOCKER_HOST."""

import io
import tarfile

import docker
import pytest

client = docker.from_env(timeout=600)
with pytest.raises(docker.errors.ImageNotFound):
    client.images.get("alpine:3")
assert client.images.pull("alpine:3").tags == ["alpine:3"]
image, _ = client.images.build(fileobj=io.BytesIO(b"FROM alpine:3\nENV WORD=built"), tag="mine", rm=True)
assert client.containers.run(image, ["sh", "-c", "echo $WORD"], remove=True) == b"built\n"

container = client.containers.run("mine", "sleep 9999", detach=True, mem_limit="256m", labels={"task": "7"})
assert client.containers.list(filters={"label": "task=7"}) == [container]
packed = io.BytesIO()
with tarfile.open(fileobj=packed, mode="w") as archive:
    archive.add(__file__, "tour")
assert container.put_archive("/etc", packed.getvalue())
pieces, stat = container.get_archive("/etc/tour")
with tarfile.open(fileobj=io.BytesIO(b"".join(pieces))) as archive, open(__file__, "rb") as own:
    assert archive.extractfile("tour").read() == own.read() and stat["size"] == own.tell()

assert container.exec_run(["sh", "-c", "echo out; echo err >&2; exit 5"], demux=True) == (
    5,
    (b"out\n", b"err\n"),
)
assert container.exec_run("tty", tty=True).output.startswith(b"/dev/pts/")
lines = b"".join(container.exec_run("seq 200000", stream=True).output).split()
assert lines == [str(number).encode() for number in range(1, 200001)]

with pytest.raises(docker.errors.APIError, match="HostConfig.Binds"):
    client.containers.create("mine", volumes=["/tmp:/tmp"])
container.kill()
assert container.wait()["StatusCode"] == 137
container.remove()
with pytest.raises(docker.errors.NotFound):
    container.reload()
