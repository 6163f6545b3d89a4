//! The daemon's program when it is run as `runc`: it has a new container trust the node's authority, and then becomes
//! the real `runc`.
//!
//! The container gets variables, and a directory under its `/dev`. Its own files are not touched, so an image that
//! is built or committed holds nothing of the node's.

use std::ffi::OsString;
use std::fs;
use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::{Value, json};

use super::{ANCHORS, BUNDLE_VARIABLES, NODE_VARIABLE, OWN_PROGRAM, read_bundle};
use crate::image::DEFAULT_PATH;

/// In the container's bundle, and in its `/dev`.
const DIRECTORY: &str = ".aenv-trust";
/// Here the system's bundle lacks the authority, so the programs that read only that need variables too.
const MORE_VARIABLES: [&str; 3] = ["CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "CARGO_HTTP_CAINFO"];

/// Returns only if there is no real `runc` to become.
pub fn run_runc() -> io::Error {
    let arguments = Vec::from_iter(std::env::args_os().skip(1));
    // The container then runs as it would have without us. Standard error may be the container's own.
    let _ = prepare(Path::new("/"), &arguments);
    let path = format!("{}:{DEFAULT_PATH}", std::env::var("PATH").unwrap_or_default());
    let is_real =
        |path: &PathBuf| path.is_file() && !fs::read_link(path).is_ok_and(|to| to == Path::new(OWN_PROGRAM));
    let real = std::env::split_paths(&path).map(|directory| directory.join("runc")).find(is_real);
    real.map_or(io::Error::other("runc is not installed"), |real| Command::new(real).args(arguments).exec())
}

fn prepare(guest: &Path, arguments: &[OsString]) -> io::Result<()> {
    let value_of = |flag: &str| arguments.iter().skip_while(|word| *word != flag).nth(1).map(PathBuf::from);
    let has = |command: &str| arguments.iter().any(|word| word == command);
    if let Some(bundle) = value_of("--bundle").filter(|_| has("create") || has("run")) {
        return edit(&bundle.join("config.json"), |config| {
            let files = bundle.join(DIRECTORY);
            write_files(guest, &bundle.join(config["root"]["path"].as_str().unwrap_or("rootfs")), &files)?;
            let destination = format!("/dev/{DIRECTORY}");
            let mount = json!({ "destination": destination, "type": "bind", "source": files, "options": ["bind", "ro"] });
            config
                .get_mut("mounts")
                .and_then(Value::as_array_mut)
                .ok_or(io::ErrorKind::InvalidData)?
                .push(mount);
            add_variables(config.get_mut("process"))
        });
    }
    // A container from before the authority came has no such directory.
    let is_prepared = value_of("--pid-file").is_some_and(|file| file.with_file_name(DIRECTORY).exists());
    match value_of("--process").filter(|_| has("exec") && is_prepared) {
        Some(process) => edit(&process, |process| add_variables(Some(process))),
        None => Ok(()),
    }
}

fn edit(path: &Path, change: impl FnOnce(&mut Value) -> io::Result<()>) -> io::Result<()> {
    let mut document = serde_json::from_slice(&fs::read(path)?)?;
    change(&mut document)?;
    fs::write(path, document.to_string())
}

/// Its bundle is its image's, or else the guest's, with the authority.
fn write_files(guest: &Path, image: &Path, files: &Path) -> io::Result<()> {
    let authority = fs::read(guest.join(ANCHORS[0]))?;
    let (_, bundle) = read_bundle(image).or_else(|| read_bundle(guest)).unwrap_or_default();
    fs::create_dir_all(files)?;
    fs::write(files.join("bundle.crt"), [&bundle, &b"\n"[..], &authority].concat())?;
    fs::write(files.join("authority.crt"), authority)?;
    fs::write(files.join("apt.conf"), format!("Acquire::https::CaInfo \"/dev/{DIRECTORY}/bundle.crt\";\n"))
}

fn add_variables(process: Option<&mut Value>) -> io::Result<()> {
    let variables = process.and_then(|process| process.get_mut("env")?.as_array_mut());
    let variables = variables.ok_or(io::ErrorKind::InvalidData)?;
    let bundles = BUNDLE_VARIABLES.into_iter().chain(MORE_VARIABLES).map(|name| (name, "bundle.crt"));
    for (name, file) in bundles.chain([(NODE_VARIABLE, "authority.crt"), ("APT_CONFIG", "apt.conf")]) {
        if !variables.iter().filter_map(Value::as_str).any(|own| own.split('=').next() == Some(name)) {
            variables.push(format!("{name}=/dev/{DIRECTORY}/{file}").into());
        }
    }
    Ok(())
}
