"""Runs on the node's host as the operator's extension. It prints each hook that it receives."""

import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        hook = self.path.removeprefix("/ext/sandbox-hook/")
        print(json.dumps([hook, body]), flush=True)
        params = body.get("patch") or body.get("customExtensionParams") or {}
        answer = {"extraBootArgs": "from.hook=1", "customExtensionParams": {"patched": params}}
        self.send_response(403 if "refuse" in params else 200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


# Over SSH, the end of its input is all that it hears of being killed.
threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
with ThreadingHTTPServer(("127.0.0.1", 9090), Handler) as server:
    print("null", flush=True)
    server.serve_forever()
