"""Each trial of a Harbor task is a sandbox of the task's template. With Compose, its services run already."""

import asyncio
import contextlib
import math
import os
import shlex
from pathlib import Path
from typing import Any

import httpx
from e2b import ALL_TRAFFIC, AsyncSandbox, RateLimitException, SandboxException
from harbor.environments.base import BaseEnvironment, ExecResult, ServiceOperationsUnsupportedError
from harbor.environments.capabilities import EnvironmentCapabilities, EnvironmentResourceCapabilities
from harbor.environments.definition import (
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.docker.compose_env import legacy_log_mount_env_vars
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from harbor.utils.env import resolve_env_vars

from ..backoff import BackOff
from ..calls import Call
from . import templates
from .containers import Machine, Service

# A sandbox outlives a Harbor that was killed by this long at most.
LEASE_SECONDS = 900
# Docker's own daemons, beside what the task asks for.
ENGINE_MB = 1024
MAIN = "main"


class AenvOptions(EnvironmentOptions):
    compose_image: str | None = None
    """The system that Docker runs on, as `--image` of `aenv build --compose`."""


class AenvEnvironment(BaseEnvironment):
    options_model = AenvOptions
    options: AenvOptions

    _machine: Machine | None = None
    _renewal: asyncio.Task[None] | None = None
    _services: dict[str, Service]

    @staticmethod
    def type() -> str:
        return "aenv"

    @classmethod
    def preflight(cls, kwargs: dict[str, Any] | None = None) -> None:
        super().preflight(kwargs)
        # The SDK's default is E2B's cloud.
        if "E2B_API_URL" not in os.environ:
            raise SystemExit('Point the SDK at a node first: eval "$(aenv env)"')

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(cpu_limit=True, memory_limit=True)

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            dynamic_network_policy=True,
            docker_compose=True,
        )

    @property
    def _compose_files(self) -> list[Path]:
        own = self.environment_dir / templates.COMPOSE_FILE
        return [*[own] * own.exists(), *self.extra_docker_compose_paths]

    @property
    def _uses_compose(self) -> bool:
        return bool(self._compose_files)

    def _validate_definition(self) -> None:
        require_agent_environment_definition(
            self.environment_dir,
            docker_image=self.task_env_config.docker_image,
            extra_docker_compose_paths=self.extra_docker_compose_paths,
        )

    def _definition(self, force_build: bool) -> templates.Definition:
        image, memory, variables = self.task_env_config.docker_image, self._effective_memory_mb, {}
        if not should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=image, force_build=force_build
        ):
            image = None
        if self._uses_compose:
            own = {"CONTEXT_DIR": ".", "MAIN_IMAGE_NAME": "harbor-main", "PREBUILT_IMAGE_NAME": image}
            own |= {
                "CPUS": self._effective_cpus and str(self._effective_cpus),
                "MEMORY": memory and f"{memory}M",
            }
            variables = resolve_env_vars(self.task_env_config.env) | self._persistent_env
            variables |= legacy_log_mount_env_vars(self._mounts, host_value="target")
            variables |= {name: value for name, value in own.items() if value}
            memory = memory and memory + ENGINE_MB
        sizes = {"cpu": self._effective_cpus and math.ceil(self._effective_cpus), "memory": memory}
        flags = sizes | {"image": self._uses_compose and self.options.compose_image}
        return templates.Definition(
            task=self.environment_name,
            directory=self.environment_dir,
            content_hash=self.environment_id,
            image=image,
            flags=[f"--{name}={value}" for name, value in flags.items() if value],
            compose_files=self._compose_files,
            variables=variables,
        )

    async def start(self, force_build: bool) -> None:
        template = await templates.ensure(self._definition(force_build), force_build)
        sandbox = await self._create(template)
        self._machine, self._services = Machine(sandbox), {}
        self._renewal = asyncio.create_task(keep_alive(sandbox))
        if not self._uses_compose:
            await self._start_entrypoint(sandbox, template)
        await self.ensure_dirs(self._mount_targets(writable_only=True))
        await self._upload_environment_dir_after_start()

    async def _create(self, template: str) -> AsyncSandbox:
        """Harbor's own time limit ends the wait for room."""
        back_off, rules = BackOff("a sandbox", math.inf), network_rules(self.network_policy)
        while True:
            try:
                return await AsyncSandbox.create(
                    template,
                    timeout=LEASE_SECONDS,
                    metadata={"harbor.task": self.environment_name, "harbor.session": self.session_id},
                    envs=None if self._uses_compose else self._startup_env(),
                    network=rules,
                )
            except RateLimitException as full:
                await asyncio.sleep(back_off.pause_after([full]))

    async def _start_entrypoint(self, sandbox: AsyncSandbox, template: str) -> None:
        """Under Docker, Harbor replaces an image's CMD and keeps its ENTRYPOINT."""
        describe = Call("GET", ("v2", "templates", template), lambda found: found["imageConfig"] or {})
        if entrypoint := (await describe.send_async(sandbox.connection_config)).get("Entrypoint"):
            command = f"exec {shlex.join([*entrypoint, *templates.KEEP_ALIVE])}"
            await (await sandbox.commands.run(command, background=True, timeout=0)).disconnect()

    async def stop(self, delete: bool) -> None:
        machine, self._machine = self._machine, None
        if self._renewal:
            self._renewal.cancel()
        if machine and delete:
            await machine.sandbox.kill()
        elif machine:
            await machine.sandbox.pause()
            self.logger.info(f"The sandbox {machine.sandbox.sandbox_id} is kept, paused.")

    @property
    def _started(self) -> Machine:
        if self._machine is None:
            raise RuntimeError("The environment is not running.")
        return self._machine

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await self._started.sandbox.update_network(network_rules(network_policy))

    async def _place(self, service: str | None = None) -> Machine | Service:
        machine, service = self._started, service or MAIN
        if not self._uses_compose:
            if service != MAIN:
                raise ServiceOperationsUnsupportedError(f"The task has no Compose file, and so no {service}.")
            return machine
        if service not in self._services:
            found = (
                await machine.check("docker", "compose", "ps", "--all", "--quiet", "--", service)
            ).split()
            if not found:
                raise RuntimeError(f"The service {service} has no container.")
            self._services[service] = Service(machine, found[0], "bash" if service == MAIN else "sh")
        return self._services[service]

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        cwd, env, user = cwd or self.task_env_config.workdir, self._merge_env(env), self._resolve_user(user)
        return await (await self._place()).run(command, cwd, env, timeout_sec, account(user))

    async def service_exec(
        self,
        command: str,
        *,
        service: str | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        if self.is_main_service(service):
            return await self.exec(command, cwd, env, timeout_sec, user)
        return await (await self._place(service)).run(command, cwd, env, timeout_sec, account(user))

    async def stop_service(self, service: str) -> None:
        if not self._uses_compose:
            raise ServiceOperationsUnsupportedError("The task has no Compose file.")
        await self._started.check("docker", "compose", "stop", "--", service)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await (await self._place()).upload_file(Path(source_path), target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await (await self._place()).upload_dir(Path(source_dir), target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self.service_download_file(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self.service_download_dir(source_dir, target_dir)

    async def service_download_file(
        self, source_path: str, target_path: Path | str, *, service: str | None = None
    ) -> None:
        await (await self._place(service)).download_file(source_path, Path(target_path))

    async def service_download_dir(
        self, source_dir: str, target_dir: Path | str, *, service: str | None = None
    ) -> None:
        await (await self._place(service)).download_dir(source_dir, Path(target_dir))


def account(user: str | int | None) -> str | None:
    return None if user is None else str(user)


def network_rules(policy: NetworkPolicy) -> Any:
    """As both a create and an update take them."""
    if policy.network_mode == NetworkMode.PUBLIC:
        return {}
    allowed = list(policy.allowed_hosts) if policy.network_mode == NetworkMode.ALLOWLIST else []
    return {"allow_out": allowed, "deny_out": [ALL_TRAFFIC]}


async def keep_alive(sandbox: AsyncSandbox) -> None:
    while True:
        await asyncio.sleep(LEASE_SECONDS / 6)
        # The next try is in time. If the sandbox is gone, the trial's next command says so.
        with contextlib.suppress(SandboxException, httpx.HTTPError):
            await sandbox.set_timeout(LEASE_SECONDS)
