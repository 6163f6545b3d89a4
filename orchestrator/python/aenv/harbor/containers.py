"""Where a Harbor task's commands run: in its sandbox, or in one of that sandbox's Compose services."""

import asyncio
import contextlib
import posixpath
import shlex
import tempfile
import uuid
from collections.abc import AsyncIterator
from pathlib import Path

import httpx
from e2b import AsyncSandbox, CommandExitException, TimeoutException
from harbor.environments.base import ExecResult
from harbor.environments.tar_transfer import extract_dir, pack_dir

CHUNK_BYTES = 1 << 20
TRANSFER_SECONDS = 600


class Machine:
    """The sandbox itself. Its transfers need no tools in the image."""

    def __init__(self, sandbox: AsyncSandbox) -> None:
        self.sandbox = sandbox

    async def run(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout: int | None = None,
        user: str | None = None,
    ) -> ExecResult:
        try:
            ran = await self.sandbox.commands.run(command, cwd=cwd, envs=env, user=user, timeout=timeout or 0)
        except CommandExitException as failed:
            ran = failed
        except TimeoutException as error:
            raise RuntimeError(f"Command timed out after {timeout} seconds") from error
        return ExecResult(stdout=ran.stdout, stderr=ran.stderr, return_code=ran.exit_code)

    async def check(self, *words: str, user: str | None = None) -> str:
        ran = await self.run(shlex.join(words), user=user)
        if ran.return_code != 0:
            raise RuntimeError(f"{shlex.join(words)} failed: {ran.stderr}")
        return ran.stdout or ""

    async def upload_file(self, source: Path, target: str) -> None:
        with source.open("rb") as file:
            await self.sandbox.files.write(target, file, user="root", request_timeout=TRANSFER_SECONDS)
        if source.stat().st_mode & 0o100:
            await self.check("chmod", "+x", "--", target, user="root")

    async def upload_dir(self, source: Path, target: str) -> None:
        with tempfile.TemporaryFile() as archive:
            await asyncio.to_thread(pack_dir, source, archive, compress=False, include_root=False)
            archive.seek(0)

            async def pieces() -> AsyncIterator[bytes]:
                while piece := archive.read(CHUNK_BYTES):
                    yield piece

            async with self._request("POST", "/archive", target, pieces()):
                pass

    async def download_file(self, source: str, target: Path) -> None:
        async with self._request("GET", "/files", source) as response:
            with target.open("wb") as file:
                async for piece in response.aiter_bytes():
                    file.write(piece)

    async def download_dir(self, source: str, target: Path) -> None:
        with tempfile.TemporaryFile() as archive:
            async with self._request("GET", "/archive", source) as response:
                async for piece in response.aiter_bytes():
                    archive.write(piece)
            archive.seek(0)
            await asyncio.to_thread(extract_dir, archive, target)

    @contextlib.asynccontextmanager
    async def _request(
        self, method: str, route: str, path: str, content: AsyncIterator[bytes] | None = None
    ) -> AsyncIterator[httpx.Response]:
        url, headers = self.sandbox.envd_api_url + route, self.sandbox.connection_config.sandbox_headers
        query = {"path": path, "username": "root"}
        async with (
            httpx.AsyncClient(headers=headers, timeout=TRANSFER_SECONDS) as client,
            client.stream(method, url, params=query, content=content) as response,
        ):
            if not response.is_success:
                kind = FileNotFoundError if response.status_code == 404 else RuntimeError
                raise kind(f"{path}: {(await response.aread()).decode(errors='replace')}")
            yield response


class Service:
    """A container in the sandbox. Files pass through a directory of the sandbox."""

    def __init__(self, machine: Machine, container: str, shell: str) -> None:
        self.machine, self.container, self.shell = machine, container, shell

    async def run(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout: int | None = None,
        user: str | None = None,
    ) -> ExecResult:
        flags = [f"--{name}={value}" for name, value in [("workdir", cwd), ("user", user)] if value]
        flags += [f"--env={name}={value}" for name, value in (env or {}).items()]
        words = ["docker", "exec", *flags, self.container, self.shell, "-c", command]
        return await self.machine.run(f"exec {shlex.join(words)}", timeout=timeout)

    async def upload_file(self, source: Path, target: str) -> None:
        async with self._staged() as staged:
            await self.machine.upload_file(source, staged)
            await self._copy_in(staged, posixpath.dirname(target), target)

    async def upload_dir(self, source: Path, target: str) -> None:
        async with self._staged() as staged:
            await self.machine.upload_dir(source, staged)
            await self._copy_in(f"{staged}/.", target, target)

    async def download_file(self, source: str, target: Path) -> None:
        async with self._staged() as staged:
            await self._copy("--follow-link", f"{self.container}:{source}", staged)
            await self.machine.download_file(staged, target)

    async def download_dir(self, source: str, target: Path) -> None:
        async with self._staged() as staged:
            await self._copy(f"{self.container}:{source}/.", staged)
            await self.machine.download_dir(staged, target)

    async def _copy_in(self, staged: str, directory: str, target: str) -> None:
        # If this fails, the copy says why.
        await self.run(shlex.join(["mkdir", "-p", "--", directory or "."]), user="root")
        await self._copy(staged, f"{self.container}:{target}")

    async def _copy(self, *arguments: str) -> None:
        await self.machine.check("docker", "cp", *arguments, user="root")

    @contextlib.asynccontextmanager
    async def _staged(self) -> AsyncIterator[str]:
        path = f"/var/tmp/harbor-{uuid.uuid4().hex}"
        try:
            yield path
        finally:
            await self.machine.run(f"rm -rf {path}", user="root")
