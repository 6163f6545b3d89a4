"""In place of the internet, for harnesses: a model that follows a script, and a package index."""

import json
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from e2e import AENV

WHEELS = AENV.parents[1] / "guest-wheels"


class ScriptedModel(ThreadingHTTPServer):
    """It makes the calls of `script`, one a turn, and then repeats what the last one gave."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), partial(Handler, directory=WHEELS))
        self.script = []
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.index = f"http://10.0.2.2:{self.server_port}/simple"
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def reply_to(self, messages):
        turn = sum(message["role"] == "assistant" for message in messages)
        if turn >= len(self.script):
            result = messages[-1]["content"]
            return {"content": result if isinstance(result, str) else result[0]["text"]}
        tool, arguments = self.script[turn]
        function = {"name": tool, "arguments": json.dumps(arguments)}
        call = {"index": 0, "id": f"call-{turn}", "type": "function", "function": function}
        return {"content": None, "tool_calls": [call]}


class Handler(SimpleHTTPRequestHandler):
    def answer(self, kind, text):
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(len(text.encode())))
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        if not self.path.startswith("/simple/"):
            return super().do_GET()
        prefix = self.path.split("/")[2].replace("-", "_") + "-"
        names = [wheel.name for wheel in WHEELS.iterdir() if wheel.name.lower().startswith(prefix)]
        self.answer("text/html", "".join(f'<a href="/{name}">{name}</a>' for name in names))

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        message = {"role": "assistant"} | self.server.reply_to(request["messages"])
        choice = {"index": 0, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
        usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
        reply = {"id": "scripted", "created": 1, "model": request["model"], "usage": usage}
        if request.get("stream"):
            reply |= {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
            self.answer("text/event-stream", f"data: {json.dumps(reply)}\n\ndata: [DONE]\n\n")
        else:
            reply |= {"object": "chat.completion", "choices": [choice | {"message": message}]}
            self.answer("application/json", json.dumps(reply))
