"""Random histories, on guests whose disks are busy."""

import pytest
from e2e import ask, serve
from history import History


def play(node, create, vcpus, rounds):
    first = create(cpu_count=vcpus)
    serve(first, "subject.py")
    assert ask(node, first, "identity")["cpus"] == vcpus
    History(node, create, first).play(rounds)


@pytest.mark.parametrize("vcpus", [1, pytest.param(2, marks=pytest.mark.profile("files"))])
def test_a_short_history_agrees_with_the_model(node, create, vcpus):
    play(node, create, vcpus, rounds=1)


@pytest.mark.full
@pytest.mark.timeout(3600)
@pytest.mark.parametrize("vcpus", [1, 2])
def test_a_long_history_agrees_with_the_model(node, backing, create, vcpus):
    play(node, create, vcpus, rounds=6)
