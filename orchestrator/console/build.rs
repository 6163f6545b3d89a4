//! Installs the console's JavaScript libraries with npm, which checks them against `package-lock.json`.

use std::error::Error;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    let out = PathBuf::from(env::var("OUT_DIR")?);
    for name in [".npmrc", "package.json", "package-lock.json"] {
        println!("cargo::rerun-if-changed={name}");
        fs::copy(name, out.join(name))?;
    }
    let status = Command::new("npm").args(["ci", "--loglevel", "error"]).current_dir(&out).status();
    match status.map_err(|error| format!("the console needs npm, which cannot be run: {error}"))? {
        status if status.success() => Ok(()),
        status => Err(format!("npm could not install the console's libraries: {status}").into()),
    }
}
