"""What a node holds, to compare before and after."""

import time

from e2e import DATA, eventually


def held(node):
    return node.python("inventory.py", DATA)["held"]


def at_rest(node):
    """What the node holds once its background work has stopped changing that."""
    last = held(node)
    while True:
        time.sleep(1)
        previous, last = last, held(node)
        if previous == last and not any("/pending/" in file for file in last["files"]):
            return last


def assert_back_to(node, before):
    def differences():
        return {kind: (before[kind], now) for kind, now in held(node).items() if now != before[kind]}

    eventually(differences, lambda found: not found)
