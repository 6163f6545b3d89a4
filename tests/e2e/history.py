"""A random history of write, snapshot, fork, pause, resume and rewind, beside a model of each guest."""

import copy
import os
import random

from e2e import ask, fork

# Each round is shuffled, so that even a short history has every operation.
ROUND = ["write"] * 6 + ["snapshot", "fork", "pause", "resume", "restore", "rewind"]

MOST_RUNNING = 2


class History:
    def __init__(self, node, create, first):
        """`first` runs `programs/subject.py`, and has not been written to."""
        seed = int(os.environ.get("MODEL_SEED", random.getrandbits(32)))
        print(f"MODEL_SEED={seed} repeats this history")
        self.node, self.create, self.random = node, create, random.Random(seed)
        # Each list holds pairs of a sandbox or a snapshot's ID, and what the model says that it holds.
        self.running, self.paused, self.snapshots = [(first, {"memory": [0] * 8, "disk": [0] * 8})], [], []

    def settle(self, sandbox, rounds):
        """Lets its disk work for so many more rounds, in none of which it may have seen a fault."""
        assert ask(self.node, sandbox, "calm", rounds) == []

    def check(self, sandbox, model):
        # Enough rounds to read back every block that was written before a capture.
        self.settle(sandbox, 16)
        assert ask(self.node, sandbox, "read") == model

    def busy(self):
        """Picks a guest and makes its disk busy until its next check. The node has only one core."""
        chosen = self.pick()
        ask(self.node, chosen[0], "churn", 4)
        return chosen

    def admit(self, sandbox, model):
        self.check(sandbox, model)
        self.running.append((sandbox, copy.deepcopy(model)))
        if len(self.running) > MOST_RUNNING:
            victim = self.running.pop(self.random.randrange(MOST_RUNNING))
            self.check(*victim)
            victim[0].kill()

    def pick(self):
        if not self.running:
            self.resume()
        return self.random.choice(self.running)

    def pick_snapshot(self):
        if not self.snapshots:
            self.snapshot()
        return self.random.choice(self.snapshots)

    def write(self):
        sandbox, model = self.pick()
        place, slot = self.random.choice(["memory", "disk"]), self.random.randrange(8)
        # Zeros are stored differently from other data.
        model[place][slot] = self.random.choice([0, *self.random.sample(range(1, 256), 3)])
        ask(self.node, sandbox, "write", place, slot, model[place][slot])

    def snapshot(self):
        sandbox, model = self.busy()
        self.snapshots.append((sandbox.create_snapshot().snapshot_id, copy.deepcopy(model)))
        self.settle(sandbox, 2)

    def fork(self):
        sandbox, model = self.busy()
        (child,) = fork(sandbox, 1)
        self.settle(sandbox, 2)
        self.admit(child, model)

    def pause(self):
        chosen = self.busy()
        assert chosen[0].pause()
        self.running.remove(chosen)
        self.paused.append(chosen)

    def resume(self):
        if not self.paused:
            self.pause()
        sandbox, model = self.paused.pop(self.random.randrange(len(self.paused)))
        self.admit(sandbox.connect(timeout=3600), model)

    def restore(self):
        snapshot, model = self.pick_snapshot()
        self.admit(self.create(snapshot), model)

    def rewind(self):
        (snapshot, past), (sandbox, model) = self.pick_snapshot(), self.busy()
        self.node.post(f"/sandboxes/{sandbox.sandbox_id}/rewind", 200, snapshotID=snapshot)
        model.update(copy.deepcopy(past))
        self.check(sandbox, model)

    def play(self, rounds):
        for _ in range(rounds):
            for operation in self.random.sample(ROUND, len(ROUND)):
                print(operation, end=" ")
                getattr(self, operation)()
        while self.paused:
            self.resume()
        for sandbox, model in self.running:
            self.check(sandbox, model)
