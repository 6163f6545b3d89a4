"""Runs in a guest: a web server on its loopback, port 8000, with each kind of proxied traffic."""

import base64
import hashlib
import json
import socketserver
import threading

released = threading.Event()
poured = 0


class Handler(socketserver.StreamRequestHandler):
    def handle(self):
        self.method, self.target, _ = self.rfile.readline().decode().split()
        lines = [line.decode().partition(":") for line in iter(self.rfile.readline, b"\r\n")]
        self.headers = {name.lower(): value.strip() for name, _, value in lines}
        getattr(self, "serve_" + self.target[1:], self.echo)()

    def begin(self, status="200 OK", *headers):
        self.wfile.write("\r\n".join([f"HTTP/1.1 {status}", *headers, "", ""]).encode())

    def body(self):
        if "transfer-encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("content-length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def echo(self):
        seen = {"method": self.method, "target": self.target, "headers": self.headers, "poured": poured}
        body = json.dumps(seen | {"sha256": hashlib.sha256(self.body()).hexdigest()}).encode()
        self.begin("200 OK", f"Content-Length: {len(body)}", "Connection: close")
        self.wfile.write(body)

    def serve_events(self):
        self.begin("200 OK", "Content-Type: text/event-stream", "Connection: close")
        self.wfile.write(b"data: first\n\n")
        released.wait()
        released.clear()
        self.wfile.write(b"data: second\n\n")

    def serve_release(self):
        released.set()
        self.echo()

    def serve_flood(self):
        global poured
        self.begin("200 OK", "Connection: close")
        try:
            while True:
                self.wfile.write(bytes(1 << 16))
                poured += 1 << 16
        except OSError:
            poured = -1

    def serve_garbage(self):
        self.wfile.write(b"this is not HTTP\r\n\r\n")

    def serve_socket(self):
        """Sends each short WebSocket frame back."""
        key = self.headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = base64.b64encode(hashlib.sha1(key.encode()).digest()).decode()
        self.begin(
            "101 Switching", "Connection: Upgrade", "Upgrade: websocket", f"Sec-WebSocket-Accept: {accept}"
        )
        while head := self.rfile.read(6):
            payload = bytes(byte ^ head[2 + at % 4] for at, byte in enumerate(self.rfile.read(head[1] & 127)))
            self.wfile.write(bytes([head[0], len(payload)]) + payload)
            if head[0] & 15 == 8:
                return


with socketserver.ThreadingTCPServer(("127.0.0.1", 8000), Handler) as server:
    print("ready", flush=True)
    server.serve_forever()
