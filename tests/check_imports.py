"""Fails if the modules of one crate import one another in a circle.

A module counts as one with all the modules under it, and its children are then checked among themselves.
A name that a parent exports from a child counts as that child's. Tests and fuzzing harnesses are left out.

Usage: check_imports.py [DIRECTORY]
"""

import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

Module = tuple[str, ...]


def paths_in(tree: str) -> Iterator[Module]:
    """Each path of a `use` tree such as `a::{b, c::{d, e}}`."""
    while group := re.search(r"((?:\w+::)+)\{([^{}]*)\}", tree):
        items = (group[1] + item.strip() for item in group[2].split(",") if item.strip())
        tree = tree.replace(group[0], ",".join(items))
    return (tuple(path.split(" as ")[0].strip().split("::")) for path in tree.split(","))


def read_modules(source: Path) -> dict[Module, str]:
    modules = {}
    for file in source.rglob("*.rs"):
        module = tuple(part for part in file.relative_to(source).with_suffix("").parts if part != "mod")
        if not {"bin", "fake_machine", "fuzz", "tests"} & set(module):
            code = re.sub(r"^\s*//.*", "", file.read_text().split("#[cfg(test)]\nmod tests {")[0], flags=re.M)
            modules[() if module in {("lib",), ("main",)} else module] = code
    return modules


def absolute(path: Module, within: Module) -> Module:
    if path[0] == "crate":
        return path[1:]
    while path[:1] == ("super",):
        path, within = path[1:], within[:-1]
    return within + path[path[:1] == ("self",) :]


def imports(modules: dict[Module, str]) -> Iterator[tuple[Module, Module]]:
    """Each module, with the whole path of each thing in its crate that it names."""
    exported = {}
    for module, code in modules.items():
        for tree in re.findall(r"^(?:pub(?:\(\w+\))? )?use ([^;]*);", code, flags=re.M):
            for path in (absolute(path, module) for path in paths_in(tree)):
                if path[: len(module) + 1] in modules and path[: len(module)] == module:
                    exported[(*module, path[-1])] = path
    for module, code in modules.items():
        trees = re.findall(r"\buse ((?:crate|super)::[^;]*);", code) + re.findall(
            r"\b(?:crate|super)(?:::\w+)+", code
        )
        for path in (absolute(path, module) for tree in trees for path in paths_in(tree)):
            starts = (path[:length] for length in range(len(path), 0, -1))
            yield module, next((exported[start] for start in starts if start in exported), path)


def circles(source: Path) -> Iterator[str]:
    modules = read_modules(source)
    siblings: dict[Module, dict[str, set[str]]] = {}
    for user, used in imports(modules):
        depth = next(
            (at for at, (one, other) in enumerate(zip(user, used, strict=False)) if one != other), None
        )
        if depth is not None and used[: depth + 1] in modules:
            siblings.setdefault(user[:depth], {}).setdefault(user[depth], set()).add(used[depth])
    for parent, graph in siblings.items():
        try:
            TopologicalSorter({name: sorted(graph[name]) for name in sorted(graph)}).prepare()
        except CycleError as error:
            yield f"{source.joinpath(*parent)}: {' -> '.join(reversed(error.args[1]))}"


def problems(directory: Path) -> list[str]:
    manifests = [path for depth in range(1, 4) for path in directory.glob("*/" * depth + "Cargo.toml")]
    crates = sorted(path.parent for path in manifests if "target" not in path.relative_to(directory).parts)
    return [circle for crate in crates for circle in circles(crate / "src")]


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(sys.argv[1] if sys.argv[1:] else "."))) or None)
