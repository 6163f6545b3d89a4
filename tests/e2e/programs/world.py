"""Runs in the emulated node, and is every server that sandboxes try to reach.

HTTP and HTTPS answer with the address that was reached; UDP is recorded. Names resolve to the first argument,
but those that begin `node.`, which resolve to the second. It ends when its input does.
"""

import contextlib
import socket
import ssl
import sys
import threading

public, node, certificate = sys.argv[1:]
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain(certificate)
datagrams = []


def start(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def answer_http(client, secure):
    with (
        contextlib.suppress(OSError),
        tls.wrap_socket(client, server_side=True) if secure else client as stream,
    ):
        while request := stream.recv(65536):
            body = stream.getsockname()[0].removeprefix("::ffff:").encode()
            if request.startswith(b"GET /big"):
                body = bytes(range(256)) * (1 << 15)
            elif request.startswith(b"GET /datagrams"):
                body = b" ".join(datagrams)
            stream.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(body), body))


def serve_http(listener, secure):
    while True:
        start(answer_http, listener.accept()[0], secure)


def serve_dns(server):
    while True:
        query, client = server.recvfrom(512)
        question = query[12 : query.index(0, 12) + 5]
        address = socket.inet_aton(node if question.startswith(b"\4node") else public)
        records = [b"\xc0\x0c\0\1\0\1\0\0\0\0\0\4" + address] if question[-4:-2] == b"\0\1" else []
        header = query[:2] + b"\x81\x80\0\1\0" + bytes([len(records), 0, 0, 0, 0])
        server.sendto(b"".join([header, question, *records]), client)


def record_datagrams(server):
    while True:
        datagrams.append(server.recv(512))


def udp(family, address):
    server = socket.socket(family, socket.SOCK_DGRAM)
    server.bind(address)
    return server


for port in [80, 443]:
    start(
        serve_http, socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True), port == 443
    )
start(serve_dns, udp(socket.AF_INET, (public, 53)))
start(record_datagrams, udp(socket.AF_INET6, ("::", 9)))
print("ready", flush=True)
sys.stdin.read()
