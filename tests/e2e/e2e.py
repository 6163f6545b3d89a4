"""The node that the end-to-end tests share, and what they do with it."""

import contextlib
import json
import os
import shlex
import signal
import subprocess
import time
from pathlib import Path

import httpx
from prometheus_client.openmetrics.parser import text_string_to_metric_families

ROOT = Path(__file__).parents[2]
AENV = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).absolute() / "release/aenv"
PROGRAMS = Path(__file__).parent / "programs"
# The data directory, as the emulated node sees it.
DATA = "/var/lib/aenv"
FAILPOINTS = "/run/failpoints"
FIXTURE_PREFIX = "fixture-"
MIB = 1 << 20
# Only to end a hang: an emulated node that shares its core can be very slow.
TIMEOUT = 600


def answers(url):
    try:
        return httpx.get(url).is_success
    except httpx.TransportError:
        return False


def eventually(probe, accept=bool):
    """Calls `probe` until `accept` takes its result, and ever less often: it slows what it waits for."""
    began = time.monotonic()
    while not accept(result := probe()):
        assert (waited := time.monotonic() - began) < TIMEOUT, f"still {result!r}"
        time.sleep(min(0.2 + waited / 10, 3))
    return result


def error_of(response, status):
    """The message of an error, which must have the shape that the SDKs parse."""
    assert response.status_code == status, response.text
    assert response.json()["code"] == status
    return response.json()["message"]


def self_signed(directory):
    """A self-signed certificate and its key."""
    directory.mkdir(exist_ok=True)
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2 -subj /CN=test"
    extensions = ["subjectAltName=IP:127.0.0.1,DNS:*.sbx.test", "basicConstraints=critical,CA:FALSE"]
    command = [*request.split(), "-keyout", "key.pem", "-out", "cert.pem"]
    command += [word for extension in extensions for word in ["-addext", extension]]
    subprocess.run(command, cwd=directory, check=True, capture_output=True)
    return directory / "cert.pem", directory / "key.pem"


class Node:
    """An emulated node, started with `aenv up`. The SDKs find it through this process's variables."""

    def __init__(self, directory, offline=True, program=AENV):
        self.program = program
        self.directory = directory
        self.offline = offline
        self.settings = None

    def command(self, *arguments):
        return [self.program, "--data-dir", self.directory, *arguments]

    def variables(self):
        """What leads the `aenv` command to it."""
        return {"AENV_DATA_DIR": str(self.directory)}

    def aenv(self, *arguments, check=True, **options):
        options.setdefault("input", "")
        result = subprocess.run(self.command(*arguments), capture_output=True, text=True, **options)
        assert not check or result.returncode == 0, result.stderr
        return result

    def shell(self, script):
        """Runs a script on the node's host."""
        return self.aenv("debug", "shell", "--", "bash", "-ec", script).stdout

    def python(self, program, *arguments):
        """Runs one of `programs/` on the node's host, and reads the JSON that it prints."""
        source = (PROGRAMS / program).read_text()
        return json.loads(self.aenv("debug", "shell", "--", "python3", "-", *arguments, input=source).stdout)

    def use(self, settings):
        """Makes the node run with these settings, which takes a restart if it has others."""
        if settings == self.settings:
            return
        self.stop()
        inherited = {name: value for name, value in os.environ.items() if name != "AENV_API_KEY"}
        self.aenv("up", *["--offline"] * self.offline, "--port", "0", env=inherited | settings)
        self.batch_timers()
        for line in self.aenv("env").stdout.splitlines():
            name, _, value = shlex.split(line)[1].partition("=")
            os.environ[name] = value
        self.connect(settings)

    def batch_timers(self):
        """Lets QEMU fire timers up to 10 ms late, and so together, which makes guests about 15% faster.

        Each tick of the node or of a guest costs it all the addresses that it has translated.
        """
        Path(f"/proc/{self.emulator()}/timerslack_ns").write_text("10000000")

    def connect(self, settings):
        self.settings = settings
        self.url, self.key = os.environ["E2B_API_URL"], os.environ["E2B_API_KEY"]
        self.port = httpx.URL(self.url).port
        self.api = httpx.Client(base_url=self.url, headers={"X-API-Key": self.key}, timeout=TIMEOUT)
        self.anonymous = httpx.Client(base_url=os.environ["E2B_SANDBOX_URL"], timeout=TIMEOUT)

    def stop(self):
        if self.settings is not None:
            self.settings = None
            self.api.close()
            self.anonymous.close()
            self.stop_server()

    def stop_server(self):
        self.aenv("down")

    def power_off(self):
        self.stop()

    def emulator(self):
        """The ID of its QEMU."""
        for process in Path("/proc").glob("[0-9]*"):
            with contextlib.suppress(OSError):
                if f"file={self.directory}/data.ext4".encode() in (process / "cmdline").read_bytes():
                    return int(process.name)
        raise AssertionError("no emulator runs")

    def cut_power(self):
        """Kills its emulator, and starts it again."""
        settings = self.settings
        os.kill(self.emulator(), signal.SIGKILL)
        self.stop()
        self.use(settings)

    def vmm_of(self, sandbox):
        journal = self.shell(f"cd {DATA}/vmms; grep -l {sandbox.sandbox_id} *.books")
        return int(journal.partition(".")[0])

    def restart_server(self):
        """Kills the server alone, and waits for the one that `aenv up` starts in its place."""
        self.aenv("restart")

    def get(self, path, **params):
        response = self.api.get(path, params=params)
        assert response.status_code == 200, response.text
        return response.json()

    def post(self, path, status, **body):
        response = self.api.post(path, json=body)
        assert response.status_code == status, response.text
        return response.json() if response.content else None

    def metrics(self):
        """Each sample's value, by its name and the values of its labels."""
        families = text_string_to_metric_families(self.api.get("/metrics").text)
        return {
            (sample.name, *sample.labels.values()): sample.value for one in families for sample in one.samples
        }

    def clear(self):
        """Deletes every sandbox and volume, and every snapshot but the fixtures'."""
        for sandbox in self.get("/v2/sandboxes", limit=1000):
            self.api.delete(f"/sandboxes/{sandbox['sandboxID']}")
        for volume in self.get("/volumes"):
            self.api.delete(f"/volumes/{volume['volumeID']}")
        for snapshot in self.get("/snapshots", limit=1000):
            if not "".join(snapshot["names"]).startswith(FIXTURE_PREFIX):
                self.api.delete(f"/templates/{snapshot['snapshotID']}")

    def log(self):
        return (self.directory / "node.log").read_text(errors="replace")


def run(sandbox, command, **options):
    return sandbox.commands.run(command, timeout=TIMEOUT, **options).stdout


def fork(sandbox, count):
    children = sandbox.fork(count=count, timeout=3600)
    assert not [child for child in children if isinstance(child, Exception)]
    return children


def routing(sandbox, port):
    return {"E2b-Sandbox-Id": sandbox.sandbox_id, "E2b-Sandbox-Port": str(port)}


def serve(sandbox, program, *arguments):
    """Starts one of `programs/` in the sandbox, and returns its PID once it says that it is ready."""
    sandbox.files.write(program, (PROGRAMS / program).read_text())
    command = shlex.join(["exec", "python3", program, *map(str, arguments)])
    process = sandbox.commands.run(command, background=True, timeout=0)
    for stdout, stderr, _ in process:
        assert not stderr
        if "ready" in stdout:
            process.disconnect()
            return process.pid
    raise AssertionError(f"{program} ended")


def ask(node, sandbox, *words):
    """Has `programs/subject.py` do something."""
    response = node.anonymous.get("/" + "/".join(map(str, words)), headers=routing(sandbox, 7000))
    assert response.status_code == 200, response.text
    return response.json()
