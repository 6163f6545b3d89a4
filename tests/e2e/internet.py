"""The servers that the gateway's tests let guests reach: names, HTTP, HTTPS, a greeter and a SOCKS5 proxy.

They all run in this process, in the network namespace that the test run has made.
"""

import asyncio
import contextlib
import email.utils
import hashlib
import json
import os
import socket
import ssl
import subprocess
import threading
from dataclasses import dataclass
from urllib.parse import parse_qsl

import hypercorn.asyncio

GREETER_PORT, TLS_GREETER_PORT, PROXY_PORT, TLS_PROXY_PORT, DNS_PORT = 2222, 2223, 1080, 1443, 5353
# Where an emulated node finds this machine's loopback.
HOST_FROM_NODE = "10.0.2.2"
ACCOUNT = ("walker", "proxy-password-7d1e")
# A name that begins so resolves to this address. The servers have no certificate for `forged.test`.
ELSEWHERE = {"private": "10.9.9.9", "loopback": "127.0.0.1"}
NAMES = [
    "api.test",
    "other.test",
    "packages.test",
    "proxy.test",
    "*.api.test",
    "*.wild.test",
    "model.internal",
]


@dataclass
class Seen:
    scheme: str
    version: str
    method: str
    path: str
    headers: dict


def make_certificates(directory, address):
    """An authority, and the certificate and key that it has signed."""

    def request(name, *more):
        common = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2".split()
        files = ["-subj", f"/CN=Test {name}", "-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run([*common, *files, *more], cwd=directory, check=True, capture_output=True)

    request("authority", "-addext", "keyUsage=keyCertSign")
    names = ",".join([f"IP:{address}", *(f"DNS:{name}" for name in NAMES)])
    extensions = ["-addext", f"subjectAltName={names}", "-addext", "basicConstraints=CA:FALSE"]
    request("server", "-CA", "authority.pem", "-CAkey", "authority.key", *extensions)


class Internet:
    """Listens on `listen`, which guests know as `address`. It serves the files under `files`."""

    def __init__(self, directory, listen, address):
        self.directory, self.listen, self.address = directory, listen, address
        self.files = directory / "files"
        self.files.mkdir(exist_ok=True)
        self.requests, self.lookups, self.tunnels = [], [], []
        self.gates, self.loop = {}, asyncio.new_event_loop()
        self.stopping, started = asyncio.Event(), threading.Event()
        self.thread = threading.Thread(target=lambda: self.loop.run_until_complete(self._serve(started)))
        self.thread.start()
        assert started.wait(60)

    def stop(self):
        self.loop.call_soon_threadsafe(self.stopping.set)
        self.thread.join()

    def forget(self):
        for seen in [self.requests, self.lookups, self.tunnels]:
            seen.clear()

    def count(self, path):
        return sum(seen.path == path for seen in self.requests)

    def release(self, gate):
        """Lets the answers go on that wait at `gate`."""
        self.loop.call_soon_threadsafe(lambda: self._gate(gate).set())

    def _gate(self, name):
        return self.gates.setdefault(name, asyncio.Event())

    async def _serve(self, started):
        def listener(port):
            return f"fd://{socket.create_server((self.listen, port), backlog=2048).detach()}"

        config, tls = hypercorn.Config(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        config.certfile, config.keyfile = (str(self.directory / f"server.{kind}") for kind in ["pem", "key"])
        config.bind, config.insecure_bind = [listener(443), listener(8443)], [listener(80), listener(8000)]
        config.errorlog, config.graceful_timeout, config.keep_alive_timeout = None, 0, 600
        tls.load_cert_chain(config.certfile, config.keyfile)
        names = socket.socket(type=socket.SOCK_DGRAM)
        names.bind((self.listen, DNS_PORT))
        self.loop.add_reader(names, self._answer_lookup, names)
        servers = [
            await asyncio.start_server(self._answer_over_tcp, self.listen, DNS_PORT),
            await asyncio.start_server(self._greet, self.listen, GREETER_PORT),
            await asyncio.start_server(self._greet, self.listen, TLS_GREETER_PORT, ssl=tls),
            await asyncio.start_server(self._tunnel, self.listen, PROXY_PORT),
            await asyncio.start_server(self._tunnel, self.listen, TLS_PROXY_PORT, ssl=tls),
        ]
        started.set()
        await hypercorn.asyncio.serve(
            self._application, config, shutdown_trigger=self.stopping.wait, mode="asgi"
        )
        self.loop.remove_reader(names)
        for server in [names, *servers]:
            server.close()

    def _answer_lookup(self, server):
        query, client = server.recvfrom(512)
        server.sendto(self._look_up(query), client)

    async def _answer_over_tcp(self, reader, writer):
        with contextlib.closing(writer):
            answer = self._look_up(await reader.readexactly(int.from_bytes(await reader.readexactly(2))))
            writer.write(len(answer).to_bytes(2) + answer)

    def _look_up(self, query):
        question, labels, at = query[12 : query.index(0, 12) + 5], [], 0
        while size := question[at]:
            labels.append(question[at + 1 : at + 1 + size].decode())
            at += 1 + size
        self.lookups.append(".".join(labels))
        address = socket.inet_aton(ELSEWHERE.get(labels[0], self.address))
        records = [b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + address] if question[-4:-2] == b"\0\1" else []
        header = query[:2] + b"\x81\x80\0\1\0" + bytes([len(records), 0, 0, 0, 0])
        return b"".join([header, question, *records])

    async def _greet(self, reader, writer):
        with contextlib.closing(writer):
            writer.write(b"hello\n")
            writer.write((await reader.readline()).upper())

    async def _tunnel(self, reader, writer):
        async def sized():
            return await reader.readexactly((await reader.readexactly(1))[0])

        async def copy(source, target):
            with contextlib.closing(target):
                while piece := await source.read(1 << 16):
                    target.write(piece)

        with contextlib.suppress(OSError, EOFError), contextlib.closing(writer):
            await reader.readexactly(1)
            if 2 not in await sized():
                return writer.write(b"\5\xff")
            writer.write(b"\5\2")
            await reader.readexactly(1)
            if ((await sized()).decode(), (await sized()).decode()) != ACCOUNT:
                return writer.write(b"\1\1")
            writer.write(b"\1\0")
            is_name = (await reader.readexactly(4))[3] == 3
            host = (await sized()).decode() if is_name else socket.inet_ntoa(await reader.readexactly(4))
            port = int.from_bytes(await reader.readexactly(2))
            self.tunnels.append((host, port))
            far_reader, far_writer = await asyncio.open_connection(self.listen, port)
            writer.write(b"\5\0\0\1" + bytes(6))
            await asyncio.gather(copy(reader, far_writer), copy(far_reader, writer))

    async def _application(self, scope, receive, send):
        if scope["type"] == "lifespan":
            return
        headers = {name.decode(): value.decode() for name, value in scope["headers"]}
        seen = Seen(scope["scheme"], scope["http_version"], scope.get("method"), scope["path"], headers)
        self.requests.append(seen)
        if scope["type"] == "websocket":
            await receive()
            await send({"type": "websocket.accept"})
            while (message := await receive())["type"] == "websocket.receive":
                await send({"type": "websocket.send", "text": message["text"].upper()})
            return
        body = b""
        while (message := await receive()).get("more_body"):
            body += message["body"]
        query = dict(parse_qsl(scope["query_string"].decode()))
        answer = self._answer(seen, query, body + message.get("body", b""))
        status, own = await anext(answer)
        # The query may add any header, as in `?h.cache-control=private`.
        own |= {name[2:]: value for name, value in query.items() if name.startswith("h.")}
        own = [(name.encode(), str(value).encode()) for name, value in own.items()]
        await send(
            {"type": "http.response.start", "status": int(query.get("status", status)), "headers": own}
        )
        hung_up = asyncio.ensure_future(receive())
        async for piece in answer:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
            await asyncio.sleep(0)
            if hung_up.done():
                return
        await send({"type": "http.response.body"})

    async def _answer(self, seen, query, body):
        """Gives a status and headers, and then the pieces of the body."""
        if gate := query.get("wait"):
            await self._gate(gate).wait()
        match seen.path.split("/")[1:]:
            case ["echo", *_]:
                yield 200, {"x-seen-key": seen.headers.get("authorization", "")}
                digest = hashlib.sha256(body).hexdigest()
                yield json.dumps({"version": seen.version, "body": digest, **seen.headers}).encode()
            case ["count", *_]:
                yield 200, {}
                yield str(self.count(seen.path)).encode()
            case ["events", gate]:
                yield 200, {"content-type": "text/event-stream"}
                yield b"data: first\n\n"
                await self._gate(gate).wait()
                yield b"data: last\n\n"
            case ["endless", *_]:
                yield 200, {}
                while True:
                    yield bytes(1 << 16)
            case ["git", *rest]:
                action = ["--advertise-refs"] * (rest[-1] == "refs")
                command = ["git", "upload-pack", "--stateless-rpc", *action, self.files / rest[0]]
                version = {"GIT_PROTOCOL": seen.headers.get("git-protocol", "")}
                kind = "advertisement" if action else "result"
                yield (
                    200,
                    {"content-type": f"application/x-git-upload-pack-{kind}", "cache-control": "no-cache"},
                )
                yield subprocess.run(
                    command, input=body, env=os.environ | version, capture_output=True
                ).stdout
            case _:
                async for piece in self._file(seen, query):
                    yield piece

    async def _file(self, seen, query):
        path = self.files / seen.path.lstrip("/")
        path = path / "index.html" if path.is_dir() else path
        if not path.is_file():
            yield 404, {"content-length": 0}
            return
        content = path.read_bytes()
        headers = {
            "etag": f'"{hashlib.sha256(content).hexdigest()[:16]}"',
            "last-modified": email.utils.formatdate(path.stat().st_mtime, usegmt=True),
            "cache-control": "max-age=3600",
            "content-type": "text/html" if path.suffix == ".html" else "application/octet-stream",
        }
        if seen.headers.get("if-none-match") == headers["etag"]:
            seen.method = "revalidated"
            yield 304, headers
            return
        yield 200, headers | {"content-length": len(content)}
        if gate := query.get("stall"):
            yield content[:1000]
            await self._gate(gate).wait()
            content = content[1000:]
        yield content
