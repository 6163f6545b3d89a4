//! Compiles the guest. It is no Cargo target, since it needs flags of its own: no runtime, a fixed
//! address, and panics that abort.

use std::env::var_os;
use std::error::Error;
use std::path::PathBuf;
use std::process::Command;

fn main() -> Result<(), Box<dyn Error>> {
    let output = PathBuf::from(var_os("OUT_DIR").ok_or("no OUT_DIR")?).join("guest.elf");
    // Under `cargo clippy` the wrapper lints the guest too.
    let mut programs =
        ["RUSTC_WORKSPACE_WRAPPER", "RUSTC"].into_iter().filter_map(var_os).filter(|p| !p.is_empty());
    let mut rustc = Command::new(programs.next().ok_or("no RUSTC")?);
    rustc.args(programs).args(["guest/main.rs", "--edition=2024", "-Dwarnings", "-o"]).arg(output);
    rustc.args(["-Copt-level=2", "-Cpanic=abort", "-Crelocation-model=static", "-Cstrip=symbols"]);
    rustc.arg("-Clink-args=-nostdlib -static -Wl,--build-id=none -Tguest/link.ld");
    if !rustc.status()?.success() {
        return Err("the bare-metal guest does not compile".into());
    }
    println!("cargo::rerun-if-changed=guest");
    println!("cargo::rerun-if-env-changed=RUSTC_WORKSPACE_WRAPPER");
    Ok(())
}
