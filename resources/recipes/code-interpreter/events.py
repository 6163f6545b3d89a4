"""Turns the messages of a Jupyter kernel into the events that E2B's SDK reads."""

import time
from typing import Any

Json = dict[str, Any]

# A result's fields, by their media types. formats.py makes the last three.
FIELDS = {
    "text/plain": "text",
    "text/html": "html",
    "text/markdown": "markdown",
    "text/latex": "latex",
    "image/svg+xml": "svg",
    "image/png": "png",
    "image/jpeg": "jpeg",
    "application/pdf": "pdf",
    "application/json": "json",
    "application/javascript": "javascript",
    "aenv/json": "json",
    "aenv/data": "data",
    "aenv/chart": "chart",
}


def error(name: str, value: str, traceback: str = "") -> Json:
    return {"type": "error", "name": name, "value": value, "traceback": traceback}


def result(forms: Json, is_main: bool) -> Json:
    event = {FIELDS[kind]: form for kind, form in forms.items() if kind in FIELDS}
    text = event.get("text", "")
    # As on E2B, a string comes without its quotes.
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        event["text"] = text[1:-1]
    extra = {kind: form for kind, form in forms.items() if kind not in FIELDS}
    return event | {"type": "result", "is_main_result": is_main, "extra": extra}


def event_of(message: Json) -> Json | None:
    content = message["content"]
    match message["msg_type"]:
        case "stream":
            return {"type": content["name"], "text": content["text"], "timestamp": time.time_ns()}
        case "execute_input":
            return {"type": "number_of_executions", "execution_count": content["execution_count"]}
        case "execute_result" | "display_data" | "update_display_data" as kind:
            return result(content["data"], kind == "execute_result")
        case "error":
            return error(content["ename"], content["evalue"], "\n".join(content["traceback"]))
    return None
