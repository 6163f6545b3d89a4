"""Fails if a crate that is built has a licence that is not allowed, or if one of ours names a crate in vain.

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

# Each may be part of an MIT program, in source or binary, and asks at most that its notice be kept.
ALLOWED = {
    "Apache-2.0",
    "BSD-2-Clause",
    "BSD-3-Clause",
    "ISC",
    "MIT",
    "Unicode-3.0",
    "Zlib",
}
# Licences that have been read for one crate, with why they will do there.
EXCEPTIONS = {
    ("libbz2-rs-sys", "bzip2-1.0.6"): "like Zlib's: the origin may not be misstated",
    ("libfuzzer-sys", "NCSA"): "like BSD's, and it is linked only into the fuzz targets",
    ("webpki-roots", "CDLA-Permissive-2.0"): "for data, here root certificates, and free to use",
}
# All that a release is built for.
PLATFORMS = ["x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu", "aarch64-apple-darwin"]


def is_satisfied(expression: str, allowed: set[str]) -> bool:
    """Whether an SPDX expression can be met with `allowed` alone. Old crates write a slash for OR."""
    # An exception only ever adds permissions.
    expression = re.sub(r" WITH [\w.-]+", "", expression.replace("/", " OR "))
    if innermost := re.search(r"\(([^()]*)\)", expression):
        verdict = "ALLOWED" if is_satisfied(innermost[1], allowed) else "REFUSED"
        return is_satisfied(expression.replace(innermost[0], verdict), allowed | {"ALLOWED"})
    choices = [choice.split(" AND ") for choice in expression.split(" OR ")]
    return any(all(licence.strip() in allowed for licence in choice) for choice in choices)


def refused_licences(packages: list[Package]) -> Iterator[str]:
    for package in packages:
        name, licence = package["name"], package["license"] or "no stated licence"
        excepted = {licence for crate, licence in EXCEPTIONS if crate == name}
        if not is_satisfied(licence, ALLOWED | excepted):
            yield f"{name} {package['version']} is under {licence}, which is not allowed"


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


def problems(workspace: Path) -> list[str]:
    command = ["cargo", "metadata", "--format-version=1", "--locked", "--all-features"]
    command += [f"--filter-platform={platform}" for platform in PLATFORMS]
    metadata = json.loads(subprocess.run(command, cwd=workspace, check=True, stdout=subprocess.PIPE).stdout)
    members = [package for package in metadata["packages"] if package["id"] in metadata["workspace_members"]]
    return [
        *refused_licences(metadata["packages"]),
        *(problem for member in members for problem in unused_dependencies(member)),
        *unused_workspace_entries(workspace, members),
    ]


if __name__ == "__main__":
    sys.exit("\n".join(problems(Path(sys.argv[1] if sys.argv[1:] else "."))) or None)
