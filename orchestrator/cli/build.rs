//! Sets `cfg(node)` for targets that can be nodes. There it links `aenv-vmm` statically, since its jail has
//! an empty root.
//!
//! The usual way, `-C target-feature=+crt-static`, needs flags that `cargo install` does not pass.
//! So each shared library that the standard library asks for is shadowed by a linker script that
//! names the static one.

use std::path::PathBuf;

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs\ncargo::rustc-check-cfg=cfg(node)");
    let target = |key| std::env::var(format!("CARGO_CFG_TARGET_{key}")).unwrap_or_default();
    if target("OS") != "linux" || target("ARCH") != "x86_64" {
        return Ok(());
    }
    println!("cargo::rustc-cfg=node");
    let scripts = PathBuf::from(std::env::var_os("OUT_DIR").ok_or(std::io::ErrorKind::NotFound)?);
    for library in ["c", "dl", "gcc_s", "m", "pthread", "rt", "util"] {
        let also = if library == "m" { "-l:libm.a" } else { "" };
        let script = format!("GROUP({also} -l:libc.a -l:libgcc.a -l:libgcc_eh.a)\n");
        std::fs::write(scripts.join(format!("lib{library}.so")), script)?;
    }
    println!("cargo::rustc-link-arg-bin=aenv-vmm=-L{}", scripts.display());
    println!("cargo::rustc-link-arg-bin=aenv-vmm=-static-pie");
    Ok(())
}
