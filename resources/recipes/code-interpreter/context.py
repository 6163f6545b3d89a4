"""A context: one Jupyter kernel, which runs one cell at a time. It starts when it is first needed."""

import asyncio
import os
import uuid
from collections.abc import Callable
from typing import Any

import zmq
import zmq.asyncio
from events import Json, error, event_of
from jupyter_client.kernelspec import KernelSpec
from jupyter_client.manager import AsyncKernelManager
from languages import LANGUAGES, Language

SOCKETS = zmq.asyncio.Context()
# With a bound, the output of a busy cell would be dropped.
SOCKETS.setsockopt(zmq.RCVHWM, 0)
CHECK_SECONDS = 1


class KernelDied(Exception):
    pass


class Kernel(AsyncKernelManager):
    """Takes its command from a language, and needs no installed description."""

    def __init__(self, language: Language) -> None:
        self.spec = KernelSpec(argv=language.command, env=language.environment)
        super().__init__(context=SOCKETS)

    @property
    def kernel_spec(self) -> KernelSpec:
        return self.spec


class Context:
    def __init__(self, language: str, cwd: str) -> None:
        self.about = {"id": str(uuid.uuid4()), "language": language, "cwd": cwd}
        self.language = LANGUAGES[language]
        self.turn = asyncio.Lock()
        self.kernel: Kernel | None = None
        self.client: Any = None
        # What the kernel has been given beyond the variables that it started with.
        self.variables: dict[str, str] = {}

    async def start(self) -> None:
        """Needs the turn."""
        if self.kernel and await self.kernel.is_alive():
            return
        await self.close()
        self.kernel, self.variables = Kernel(self.language), {}
        await self.kernel.start_kernel(cwd=self.about["cwd"])
        self.client = self.kernel.client(context=SOCKETS)
        # A heartbeat would wake the sandbox every second.
        self.client.start_channels(hb=False)
        try:
            await self.client.wait_for_ready()
        except RuntimeError as failure:
            raise KernelDied(f"the kernel did not start: {failure}") from failure

    async def close(self) -> None:
        """Needs the turn."""
        kernel, client, self.kernel, self.client = self.kernel, self.client, None, None
        if client:
            client.stop_channels()
        if kernel:
            await kernel.shutdown_kernel(now=True)

    async def stop(self) -> None:
        """Ends the kernel, even in the middle of a cell."""
        if self.kernel and self.kernel.provisioner and await self.kernel.is_alive():
            await self.kernel.provisioner.kill()
        async with self.turn:
            await self.close()

    async def execute(
        self, code: str, report: Callable[[Json], None], left: asyncio.Event, silent: bool = False
    ) -> None:
        """Returns once the kernel is idle again. It is interrupted as soon as `left` is set."""
        assert self.kernel
        options = {
            "silent": silent,
            "store_history": not silent,
            "allow_stdin": False,
            "stop_on_error": False,
        }
        cell = asyncio.create_task(self.client.execute_interactive(code, output_hook=report, **options))
        is_interrupted = False
        while not (await asyncio.wait([cell], timeout=CHECK_SECONDS))[0]:
            if not await self.kernel.is_alive():
                cell.cancel()
                raise KernelDied("the kernel has ended, and its variables are lost")
            if left.is_set() and not is_interrupted:
                is_interrupted = True
                await self.kernel.interrupt_kernel()
        await cell

    async def set_variables(self, wanted: dict[str, str]) -> None:
        """Only changes are sent, so what a cell has set itself stays."""
        changed = [name for name in self.variables | wanted if self.variables.get(name) != wanted.get(name)]
        lines = [self.language.assign(name, wanted.get(name, os.environ.get(name))) for name in changed]
        if lines:
            await self.execute("\n".join(lines), lambda _: None, asyncio.Event(), silent=True)
        self.variables = wanted

    async def run(
        self,
        code: str,
        sandbox_variables: dict[str, str],
        cell_variables: dict[str, str],
        emit: Callable[[Json], None],
        left: asyncio.Event,
    ) -> None:
        def report(message: Json) -> None:
            if not left.is_set() and (event := event_of(message)):
                emit(event)

        async with self.turn:
            if left.is_set():
                return
            try:
                await self.start()
                await self.set_variables(sandbox_variables | cell_variables)
                await self.execute(code, report, left)
                await self.set_variables(sandbox_variables)
            except (KernelDied, OSError) as failure:
                emit(error("KernelDied", str(failure)))
