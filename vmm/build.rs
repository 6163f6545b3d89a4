//! Links `aenv-vmm` statically, since its jail has an empty root.
//!
//! The usual way, `-C target-feature=+crt-static`, needs flags that `cargo install` does not pass.
//! So each shared library that the standard library asks for is shadowed by a linker script that
//! names the static one.

use std::path::PathBuf;

fn main() -> std::io::Result<()> {
    let scripts = PathBuf::from(std::env::var_os("OUT_DIR").ok_or(std::io::ErrorKind::NotFound)?);
    for library in ["c", "dl", "gcc_s", "m", "pthread", "rt", "util"] {
        let also = if library == "m" { "-l:libm.a" } else { "" };
        let script = format!("GROUP({also} -l:libc.a -l:libgcc.a -l:libgcc_eh.a)\n");
        std::fs::write(scripts.join(format!("lib{library}.so")), script)?;
    }
    println!("cargo::rustc-link-arg-bins=-L{}", scripts.display());
    println!("cargo::rustc-link-arg-bins=-static-pie");
    println!("cargo::rerun-if-changed=build.rs");
    Ok(())
}
