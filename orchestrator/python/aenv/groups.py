"""A group of sandboxes that all begin in one state, and end together.

A group starts whole or not at all. One that held part of the room while it waited for the rest could wait for
ever on another that does the same. Its members carry a label, by which those are found whose create was never
answered.
"""

import asyncio
import contextlib
import time
import uuid
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar, cast

import e2b
from e2b import InvalidArgumentException, SandboxQuery

from .backoff import BackOff
from .calls import Saved, id_of
from .options import CreateOptions, api_params

LABEL = "aenv.group"
PARALLEL_REQUESTS = 32

T = TypeVar("T")
Sync = TypeVar("Sync", bound=e2b.Sandbox)
Async = TypeVar("Async", bound=e2b.AsyncSandbox)


class Group(list[T]):
    """The members, and the snapshot or template that they began from."""

    def __init__(self, members: list[T], start: str) -> None:
        super().__init__(members)
        self.start = start


class Plan:
    """What the synchronous and the asynchronous way have in common."""

    def __init__(
        self, source: e2b.Sandbox | e2b.AsyncSandbox | Saved, size: int, wait: float, options: CreateOptions
    ) -> None:
        if size < 1:
            raise InvalidArgumentException(f"A group needs at least one member, not {size}.")
        self.size, self.name = size, f"group-{uuid.uuid4().hex}"
        self.query = SandboxQuery(metadata={LABEL: self.name})
        self.options = options.copy()
        if isinstance(source, e2b.Sandbox | e2b.AsyncSandbox):
            # The members belong on the node that has their source.
            node = source.connection_config.get_api_params(**api_params(options))
            self.options.update(cast(CreateOptions, node))
        self.options["metadata"] = (options.get("metadata") or {}) | {LABEL: self.name}
        self.params = api_params(self.options)
        self.back_off = BackOff(f"{size} sandboxes", wait)


@contextlib.contextmanager
def run(kind: type[Sync], source: e2b.Sandbox | Saved, plan: Plan) -> Iterator[Group[Sync]]:
    started: set[str] = set()

    def create(start: str) -> Sync:
        member = kind.create(start, **plan.options)
        started.add(member.sandbox_id)
        return member

    def kill(sandbox_id: str) -> None:
        kind.kill(sandbox_id, **plan.params)

    def kill_all() -> None:
        try:
            pages = kind.list(plan.query, **plan.params)
            while pages.has_next:
                started.update(info.sandbox_id for info in pages.next_items())
        finally:
            with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
                kills = [pool.submit(kill, sandbox_id) for sandbox_id in started]
            for future in kills:
                future.result()
            started.clear()

    with contextlib.ExitStack() as cleanup:
        if isinstance(source, e2b.Sandbox):
            cleanup.callback(kind.delete_snapshot, plan.name, **plan.params)
            source = source.create_snapshot(plan.name, **plan.params)
        cleanup.callback(kill_all)
        while True:
            with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
                creates = [pool.submit(create, id_of(source)) for _ in range(plan.size)]
                try:
                    errors = [error for future in creates if (error := future.exception())]
                finally:
                    pool.shutdown(cancel_futures=True)
            if not errors:
                break
            pause = plan.back_off.pause_after(errors)
            kill_all()
            time.sleep(pause)
        yield Group([future.result() for future in creates], id_of(source))


@contextlib.asynccontextmanager
async def run_async(
    kind: type[Async], source: e2b.AsyncSandbox | Saved, plan: Plan
) -> AsyncIterator[Group[Async]]:
    started: set[str] = set()
    turns = asyncio.Semaphore(PARALLEL_REQUESTS)

    async def create(start: str) -> Async:
        async with turns:
            member = await kind.create(start, **plan.options)
        started.add(member.sandbox_id)
        return member

    async def kill(sandbox_id: str) -> None:
        async with turns:
            await kind.kill(sandbox_id, **plan.params)

    async def kill_all() -> None:
        try:
            pages = kind.list(plan.query, **plan.params)
            while pages.has_next:
                started.update(info.sandbox_id for info in await pages.next_items())
        finally:
            for error in await asyncio.gather(*map(kill, started), return_exceptions=True):
                if error:
                    raise error
            started.clear()

    cleanup = contextlib.AsyncExitStack()
    try:
        if isinstance(source, e2b.AsyncSandbox):
            cleanup.push_async_callback(kind.delete_snapshot, plan.name, **plan.params)
            source = await source.create_snapshot(plan.name, **plan.params)
        cleanup.push_async_callback(kill_all)
        while True:
            creates = (create(id_of(source)) for _ in range(plan.size))
            results = await asyncio.gather(*creates, return_exceptions=True)
            if not (errors := [result for result in results if isinstance(result, BaseException)]):
                break
            pause = plan.back_off.pause_after(errors)
            await kill_all()
            await asyncio.sleep(pause)
        yield Group([result for result in results if not isinstance(result, BaseException)], id_of(source))
    finally:
        # Another cancellation must not leave the members running.
        await asyncio.shield(cleanup.aclose())
