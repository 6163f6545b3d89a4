"""The template of a Harbor task, built once for all its trials. Its name holds a hash of its inputs."""

import asyncio
import hashlib
import json
import os
import re
import shutil
import tempfile
import weakref
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from e2b import AsyncTemplate
from harbor.environments.base import SandboxBuildFailedError

KEEP_ALIVE = ["sh", "-c", "sleep infinity"]
COMPOSE_FILE = "docker-compose.yaml"

_turns: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, defaultdict[str, asyncio.Lock]]
_turns = weakref.WeakKeyDictionary()
# So that --force-build builds a task once too.
_built: set[str] = set()


@dataclass(frozen=True)
class Definition:
    """All that a template depends on."""

    task: str
    directory: Path
    content_hash: str
    image: str | None
    """In place of the directory's Dockerfile."""
    flags: list[str]
    compose_files: list[Path] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    """For Compose."""

    def name(self) -> str:
        overlays = [file.read_text(errors="replace") for file in self.compose_files]
        inputs = json.dumps(
            [self.content_hash, self.image, self.flags, overlays, self.variables], sort_keys=True
        )
        slug = re.sub(r"[^a-z0-9]+", "-", self.task.lower())[:32].strip("-") or "task"
        return f"harbor/{slug}-{hashlib.sha256(inputs.encode()).hexdigest()[:16]}"

    def command(self, scratch: Path) -> list[str]:
        if self.compose_files:
            return ["build", *self._write_project(scratch / "environment")]
        source = ["pull", "--", self.image] if self.image else ["build", "--", str(self.directory)]
        return [source[0], "--no-cmd", *source[1:]]

    def _write_project(self, project: Path) -> list[str]:
        """A task's Compose files only add to a service `main`, which its environment must supply."""
        shutil.copytree(self.directory, project, symlinks=True)
        main: dict[str, object] = {"command": KEEP_ALIVE}
        if self.image:
            main["image"] = self.image
        elif (project / "Dockerfile").exists():
            main["build"] = {"context": "."}
        files = [project / f".harbor-{number}.yaml" for number in range(len(self.compose_files) + 1)]
        files[0].write_text(json.dumps({"services": {"main": main}}))
        for source, copy in zip(self.compose_files, files[1:], strict=True):
            shutil.copyfile(source, copy)
        return [f"--compose={file}" for file in files] + [f"--env={n}={v}" for n, v in self.variables.items()]


async def ensure(definition: Definition, is_forced: bool) -> str:
    """Gives the template's name."""
    name = definition.name()
    async with _turns.setdefault(asyncio.get_running_loop(), defaultdict(asyncio.Lock))[name]:
        is_forced = is_forced and name not in _built
        if is_forced or not await AsyncTemplate.exists(f"{name}:default"):
            await _build(definition, name, is_forced)
            _built.add(name)
    return name


async def _build(definition: Definition, name: str, is_forced: bool) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        verb, *arguments = await asyncio.to_thread(definition.command, Path(scratch))
        flags = [f"--name={name}", *definition.flags, *["--no-cache"] * (is_forced and verb == "build")]
        # It must reach the node that the SDK does.
        settings = {key: value for key, value in os.environ.items() if key != "AENV_DATA_DIR"}
        process = await asyncio.create_subprocess_exec(
            "aenv",
            verb,
            *flags,
            *arguments,
            env=settings,
            stdin=asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.DEVNULL,
            stderr=asyncio.subprocess.PIPE,
        )
        try:
            _, log = await process.communicate()
        finally:
            if process.returncode is None:
                # The build goes on, for the next trial.
                process.kill()
                await process.wait()
    if process.returncode != 0:
        raise SandboxBuildFailedError(f"aenv {verb} failed:\n{log.decode(errors='replace')[-4000:]}")
