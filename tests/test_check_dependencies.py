"""The check of licences and unused dependencies can fail."""

import subprocess
import sys
from pathlib import Path

CHECK = Path(__file__).with_name("check_dependencies.py")
LICENCES = {
    "either": "GPL-3.0-only OR MIT",
    "slashed": "Unlicense/MIT",
    "grouped": "(GPL-2.0-only OR Apache-2.0 WITH LLVM-exception) AND ISC",
    "both": "(MIT OR Apache-2.0) AND GPL-3.0-only",
    "borrowed": "NCSA",
    "silent": None,
}


def write_crate(directory, licence, tables="", code=""):
    (directory / "src").mkdir(parents=True)
    (directory / "src/lib.rs").write_text(code)
    stated = f'license = "{licence}"\n' if licence else ""
    (directory / "Cargo.toml").write_text(f'[package]\nname = "{directory.name}"\n{stated}{tables}')


def test_each_kind_of_problem_is_named(tmp_path):
    for name, licence in LICENCES.items():
        write_crate(tmp_path / name, licence)
    app = tmp_path / "app"
    tables = """
        [workspace.dependencies]\nforgotten = "1"
        [dependencies]\neither.path = "../either"\nslashed.path = "../slashed"\ngrouped.path = "../grouped"
        [dev-dependencies]\nboth.path = "../both"\nborrowed.path = "../borrowed"\nsilent.path = "../silent"
    """.replace("        ", "")
    write_crate(app, "MIT", tables, code="use either::Thing;\n// slashed::thing\n")
    (app / "tests").mkdir()
    (app / "tests/all.rs").write_text("use grouped::Thing; use both::Thing; use borrowed as other;")
    subprocess.run(["cargo", "generate-lockfile", "--offline"], cwd=app, check=True)

    result = subprocess.run([sys.executable, CHECK, app], capture_output=True, text=True)
    assert result.returncode == 1
    assert sorted(result.stderr.splitlines()) == [
        "app does not use its dev dependency silent",
        "app does not use its normal dependency grouped",
        "app does not use its normal dependency slashed",
        "borrowed 0.0.0 is under NCSA, which is not allowed",
        "both 0.0.0 is under (MIT OR Apache-2.0) AND GPL-3.0-only, which is not allowed",
        "no crate uses the workspace's dependency forgotten",
        "silent 0.0.0 is under no stated licence, which is not allowed",
    ]
