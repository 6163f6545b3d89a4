"""Fails if one of our crates names a crate in vain, or if a product crate needs one of the tests.

Usage: check_dependencies.py [WORKSPACE]
"""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Package = dict[str, Any]


def code_of(package: Package, kinds: set[str]) -> str:
    """The Rust beside and under the roots of a package's targets of these kinds, without comments."""
    files: set[Path] = set()
    for root in [Path(target["src_path"]) for target in package["targets"] if kinds & set(target["kind"])]:
        files |= {root} if root.name == "build.rs" else set(root.parent.rglob("*.rs"))
    return re.sub(r"^\s*//.*", "", "".join(file.read_text() for file in files), flags=re.MULTILINE)


def unused_dependencies(package: Package) -> Iterator[str]:
    users = {
        None: {"lib", "bin"},
        "dev": {"lib", "bin", "test", "bench", "example"},
        "build": {"custom-build"},
    }
    code = {kind: code_of(package, targets) for kind, targets in users.items()}
    for dependency in package["dependencies"]:
        crate = (dependency["rename"] or dependency["name"]).replace("-", "_")
        # A crate names itself to turn on a feature for its tests.
        is_itself = dependency["name"] == package["name"]
        mention = rf'(?<![\w:]){crate}::|\buse {crate}\b|with = "{crate}"'
        if not is_itself and not re.search(mention, code[dependency["kind"]]):
            kind = dependency["kind"] or "normal"
            yield f"{package['name']} does not use its {kind} dependency {dependency['name']}"


def unused_workspace_entries(workspace: Path, members: list[Package]) -> Iterator[str]:
    table = (
        (workspace / "Cargo.toml").read_text().partition("[workspace.dependencies]")[2].partition("\n[")[0]
    )
    used = {dependency["name"] for member in members for dependency in member["dependencies"]}
    for name in re.findall(r"^[\w-]+", table, flags=re.MULTILINE):
        if name not in used:
            yield f"no crate uses the workspace's dependency {name}"


def dependencies_on_tests(workspace: Path, members: list[Package]) -> Iterator[str]:
    tests = workspace.resolve() / "tests"
    for member in members:
        for dependency in member["dependencies"]:
            is_of_tests = dependency["kind"] != "dev" and Path(dependency.get("path", "/")).is_relative_to(
                tests
            )
            if is_of_tests and not Path(member["manifest_path"]).is_relative_to(tests):
                yield f"{member['name']} depends on {dependency['name']}, which is for tests"


def problems(workspace: Path) -> list[str]:
    command = ["cargo", "metadata", "--format-version=1", "--locked", "--no-deps"]
    metadata = json.loads(subprocess.run(command, cwd=workspace, check=True, stdout=subprocess.PIPE).stdout)
    members = metadata["packages"]
    return [
        *dependencies_on_tests(workspace, members),
        *(problem for member in members for problem in unused_dependencies(member)),
        *unused_workspace_entries(workspace, members),
    ]


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(sys.argv[1] if sys.argv[1:] else "."))) or None)
