"""The checks of dependencies and of imports can fail."""

import subprocess
import sys
from pathlib import Path


def write(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def problems(check, directory):
    command = [sys.executable, Path(__file__).with_name(check), directory]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    return sorted(result.stderr.replace(f"{directory}/", "").splitlines())


def test_each_kind_of_needless_dependency_is_named(tmp_path):
    for name in ["used", "mentioned", "tests/kit", "tests/silent", "tests/mock"]:
        manifest = f'[package]\nname = "{Path(name).name}"\n'
        write(tmp_path, {f"{name}/Cargo.toml": manifest, f"{name}/src/lib.rs": ""})
    manifest = """[package]\nname = "app"
        [workspace.dependencies]\nforgotten = "1"
        [dependencies]\nused.path = "used"\nmentioned.path = "mentioned"\nkit.path = "tests/kit"
        [dev-dependencies]\nsilent.path = "tests/silent"\nmock.path = "tests/mock"
    """.replace("        ", "")
    code = "use used::Thing; use kit::Thing;\n// mentioned::thing\n"
    write(tmp_path, {"Cargo.toml": manifest, "src/lib.rs": code, "tests/all.rs": "use mock as other;"})
    subprocess.run(["cargo", "generate-lockfile", "--offline"], cwd=tmp_path, check=True)
    assert problems("check_dependencies.py", tmp_path) == [
        "app depends on kit, which is for tests",
        "app does not use its dev dependency silent",
        "app does not use its normal dependency mentioned",
        "no crate uses the workspace's dependency forgotten",
    ]


def test_a_circle_of_imports_is_named_even_through_an_export(tmp_path):
    files = {
        "Cargo.toml": "",
        "src/lib.rs": "pub use self::a::A;",
        "src/a.rs": "use crate::{b::{B, C}, c};",
        "src/b.rs": "",
        "src/b/x.rs": "use crate::A; use super::y::Y;",
        "src/b/y.rs": "use super::B;\n// crate::b::x::X",
        "src/c.rs": "#[cfg(test)]\nmod tests { use crate::a::A; }",
    }
    write(tmp_path / "app", files)
    assert problems("check_imports.py", tmp_path) == ["app/src: a -> b -> a"]
