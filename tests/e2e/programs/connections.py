"""Holds connections open, each waiting for data that never comes, and notes in /tmp/ended which end."""

import contextlib
import socket
import sys
import threading

inside = socket.create_server(("", 7001))
targets = {
    "outbound": (sys.argv[1], 80),
    "outbound-mapped": (f"::ffff:{sys.argv[1]}", 80),
    "loopback": ("127.0.0.1", 7001),
    "own-address": ("169.254.0.21", 7001),
}


def wait(name, connection):
    with contextlib.suppress(OSError):
        connection.recv(1)
    with open("/tmp/ended", "a") as ended:
        ended.write(f"{name}\n")


open("/tmp/ended", "w").close()
for name, target in targets.items():
    threading.Thread(target=wait, args=(name, socket.create_connection(target))).start()
print("ready", flush=True)
