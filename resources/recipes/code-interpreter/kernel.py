"""One context: runs cells in one namespace, as a notebook does.

A cell comes as a line of JSON on standard input. Its results go to the descriptor that the argument names,
and an empty object ends them.
"""

import ast
import asyncio
import base64
import inspect
import io
import json
import linecache
import os
import signal
import subprocess
import sys
import traceback
import types
from typing import Any

FORMATS = ["html", "markdown", "svg", "png", "jpeg", "pdf", "latex", "json", "javascript"]

events = open(int(sys.argv[1]), "w")
os.set_inheritable(events.fileno(), False)
loop = asyncio.new_event_loop()


def emit(**event: Any) -> None:
    print(json.dumps(event, default=repr), file=events, flush=True)


def display(value: object, is_main_result: bool = False) -> None:
    forms: dict[str, Any] = {"text": repr(value)}
    for name in FORMATS:
        render = None if isinstance(value, type) else getattr(value, f"_repr_{name}_", None)
        if callable(render) and (form := render()) is not None:
            forms[name] = base64.b64encode(form).decode() if isinstance(form, bytes) else form
    emit(type="result", is_main_result=is_main_result, **forms)


def display_figures() -> None:
    pyplot = sys.modules.get("matplotlib.pyplot")
    while pyplot and pyplot.get_fignums():
        figure, png = pyplot.figure(pyplot.get_fignums()[0]), io.BytesIO()
        pyplot.close(figure)
        figure.savefig(png, format="png", bbox_inches="tight")
        emit(type="result", text=repr(figure), png=base64.b64encode(png.getvalue()).decode())


def evaluate(tree: ast.Module | ast.Expression, name: str, namespace: dict[str, Any]) -> object:
    mode = "exec" if isinstance(tree, ast.Module) else "eval"
    code = compile(tree, name, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    value = eval(code, namespace)
    return loop.run_until_complete(value) if code.co_flags & inspect.CO_COROUTINE else value


def parse(source: str, name: str) -> ast.Module:
    """A line that begins with `!`, where Python has no use for one, is for the shell."""
    try:
        return ast.parse(source, name)
    except SyntaxError as error:
        lines, number = source.split("\n"), (error.lineno or 1) - 1
        indent, _, command = lines[min(number, len(lines) - 1)].partition("!")
        if indent.strip() or not command:
            raise
        lines[number] = f"{indent}_ = __import__('os').system({command!r})"
        return parse("\n".join(lines), name)


def run_python(source: str, name: str, namespace: dict[str, Any]) -> None:
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)
    tree = parse(source, name)
    last = tree.body[-1] if tree.body else None
    if not isinstance(last, ast.Expr):
        evaluate(tree, name, namespace)
    else:
        evaluate(ast.Module(tree.body[:-1], []), name, namespace)
        if (value := evaluate(ast.Expression(last.value), name, namespace)) is not None:
            display(value, is_main_result=True)
    display_figures()


def main() -> None:
    cells = open(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    sys.path[0] = ""
    # So that what cells define can be pickled.
    module = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(module)["display"] = display
    emit()
    for count, line in enumerate(cells, 1):
        cell = json.loads(line)
        os.environ.update(cell["sandbox_env"])
        before = {name: os.environ.get(name) for name in cell["env"]}
        emit(type="number_of_executions", execution_count=count)
        try:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            os.environ.update(cell["env"])
            if cell["language"] == "bash":
                subprocess.run(["bash", "-c", cell["code"]], check=True)
            else:
                run_python(cell["code"], f"<cell {count}>", vars(module))
        except BaseException as error:
            trace = traceback.TracebackException.from_exception(error)
            trace.stack[:] = [frame for frame in trace.stack if frame.filename != __file__]
            emit(type="error", name=type(error).__name__, value=str(error), traceback="".join(trace.format()))
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})
        emit()


main()
