"""Serves the protocol of E2B's code interpreter, with a Jupyter kernel for each context."""

import asyncio
import json
import os
from collections.abc import AsyncIterator

from aiohttp import ClientSession, web
from aiohttp.typedefs import Handler
from context import Context, KernelDied
from events import Json
from languages import ALIASES, LANGUAGES
from pydantic import BaseModel, ValidationError

PORT, DAEMON = 49999, "http://127.0.0.1:49983"
MAX_REQUEST_BYTES = 64 << 20

routes = web.RouteTableDef()
daemon = web.AppKey("daemon", ClientSession)
contexts: dict[str, Context] = {}
# The ID of the context that each language uses if a cell names none.
defaults: dict[str, str] = {}
cells: set[asyncio.Task[None]] = set()


class NewContext(BaseModel):
    language: str | None = None
    cwd: str | None = None


class Cell(BaseModel):
    code: str = ""
    context_id: str | None = None
    language: str | None = None
    env_vars: dict[str, str] | None = None


def language_of(asked: str | None) -> str:
    name = (asked or "python").strip().lower()
    if (name := ALIASES.get(name, name)) not in LANGUAGES:
        raise web.HTTPBadRequest(text=f"the language must be one of {', '.join(LANGUAGES)}, not {asked!r}")
    return name


def default_context(language: str) -> Context:
    if defaults.get(language) not in contexts:
        context = Context(language, os.getcwd())
        defaults[language], contexts[context.about["id"]] = context.about["id"], context
    return contexts[defaults[language]]


def named_context(name: str) -> Context:
    if name not in contexts:
        raise web.HTTPNotFound(text=f"context {name} does not exist")
    return contexts[name]


async def start(context: Context) -> None:
    try:
        async with context.turn:
            await context.start()
    except (KernelDied, OSError) as failure:
        await context.stop()
        raise web.HTTPBadRequest(text=f"no kernel starts in {context.about['cwd']}: {failure}") from failure


async def sandbox_variables(request: web.Request) -> dict[str, str]:
    """Each fork has its own. Asking also checks the client's token, which the SDK sends with cells alone."""
    token = {"X-Access-Token": request.headers.get("X-Access-Token", "")}
    async with request.app[daemon].get("/envs", headers=token) as answer:
        if answer.status != 200:
            raise web.HTTPUnauthorized(text="X-Access-Token is not the sandbox's")
        return dict(await answer.json())


@web.middleware
async def refuse_bad_bodies(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except ValidationError as problem:
        raise web.HTTPBadRequest(text=str(problem)) from problem


@routes.get("/health")
async def health(_: web.Request) -> web.Response:
    return web.json_response("OK")


@routes.post("/execute")
async def execute(request: web.Request) -> web.StreamResponse:
    variables = await sandbox_variables(request)
    cell = Cell.model_validate_json(await request.read())
    context = (
        named_context(cell.context_id) if cell.context_id else default_context(language_of(cell.language))
    )
    events, left = asyncio.Queue[Json | None](), asyncio.Event()
    # A cell outlives its request, since the kernel must be idle before the next one.
    task = asyncio.create_task(
        context.run(cell.code, variables, cell.env_vars or {}, events.put_nowait, left)
    )
    cells.add(task)
    task.add_done_callback(cells.discard)
    task.add_done_callback(lambda _: events.put_nowait(None))
    try:
        response = web.StreamResponse()
        await response.prepare(request)
        while event := await events.get():
            await response.write(json.dumps(event).encode() + b"\n")
        await task
        return response
    finally:
        left.set()


@routes.get("/contexts")
async def list_contexts(_: web.Request) -> web.Response:
    return web.json_response([context.about for context in contexts.values()])


@routes.post("/contexts")
async def create_context(request: web.Request) -> web.Response:
    asked = NewContext.model_validate_json(await request.read() or "{}")
    context = Context(language_of(asked.language), asked.cwd or os.getcwd())
    try:
        await start(context)
    except asyncio.CancelledError:
        await context.stop()
        raise
    contexts[context.about["id"]] = context
    return web.json_response(context.about)


@routes.post("/contexts/{id}/restart")
async def restart_context(request: web.Request) -> web.Response:
    context = named_context(request.match_info["id"])
    await asyncio.shield(context.stop())
    await asyncio.shield(start(context))
    return web.json_response(None)


@routes.delete("/contexts/{id}")
async def remove_context(request: web.Request) -> web.Response:
    context = contexts.pop(named_context(request.match_info["id"]).about["id"])
    await asyncio.shield(context.stop())
    return web.json_response(context.about)


async def lifetime(application: web.Application) -> AsyncIterator[None]:
    """The port opens once Python's kernel is ready, so the template holds that too."""
    await start(default_context("python"))
    default_context("javascript")
    async with ClientSession(DAEMON) as application[daemon]:
        yield
    for context in contexts.values():
        await context.stop()


if __name__ == "__main__":
    application = web.Application(middlewares=[refuse_bad_bodies], client_max_size=MAX_REQUEST_BYTES)
    application.add_routes(routes)
    application.cleanup_ctx.append(lifetime)
    web.run_app(application, host="127.0.0.1", port=PORT, handler_cancellation=True, print=None)
