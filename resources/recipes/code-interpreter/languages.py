"""The languages of cells: how each one's Jupyter kernel starts, and how its variables are set."""

import json
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Language:
    command: list[str]
    # Code that gives an environment variable a value, or with None removes it.
    assign: Callable[[str, str | None], str]
    environment: dict[str, str] = field(default_factory=dict)


def assign_in_python(name: str, value: str | None) -> str:
    environment = "__import__('os').environ"
    return f"{environment}.pop({name!r}, None)" if value is None else f"{environment}[{name!r}] = {value!r}"


def assign_in_bash(name: str, value: str | None) -> str:
    if value is None:
        return f"unset {shlex.quote(name)}"
    # The shell reads this as typed, so a tab or a control character would be taken for a key.
    escaped = "".join(f"\\x{byte:02x}" for byte in f"{name}={value}".encode())
    return f"export $'{escaped}'"


def assign_in_javascript(name: str, value: str | None) -> str:
    if value is None:
        return f"Deno.env.delete({json.dumps(name)});"
    return f"Deno.env.set({json.dumps(name)}, {json.dumps(value)});"


PYTHON = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
PYTHON += [f"--IPKernelApp.exec_files={Path(__file__).with_name('formats.py')}"]
PYTHON += ["--InteractiveShell.colors=nocolor", "--PlainTextFormatter.max_seq_length=0"]
# A history on the disk would be in every diff.
PYTHON += ["--HistoryManager.hist_file=:memory:"]
DENO = Language(
    ["deno", "jupyter", "--quiet", "--kernel", "--conn", "{connection_file}"],
    assign_in_javascript,
    {"NO_COLOR": "1", "DENO_NO_UPDATE_CHECK": "1"},
)
LANGUAGES = {
    "python": Language(PYTHON, assign_in_python),
    "bash": Language([sys.executable, "-m", "bash_kernel", "-f", "{connection_file}"], assign_in_bash),
    "javascript": DENO,
    "typescript": DENO,
}
ALIASES = {"js": "javascript", "ts": "typescript"}
