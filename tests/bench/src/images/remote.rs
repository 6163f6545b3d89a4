//! Starting OverlayBD images straight from Docker's registry, on a real node.

use std::fs::{self, File};
use std::net::TcpStream;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use aenv_baremetal::built_binary;
use aenv_image::{DiskSize, MAX_DISK_BYTES, Registries};
use aenv_overlaybd::{Layer, Stack};
use anyhow::{Context, Result, ensure};

use super::{ImageRow, shell};
use crate::network;

/// In a network namespace of its own, any port is free.
const REGISTRY: &str = "127.0.0.1:5000";
const CACHE_MIB: u64 = 16;
const IMAGES: u64 = 5;

struct Process(Child);

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

/// Pushes the directory `tree` as `name`, and removes it.
fn push(directory: &Path, name: &str) -> Result<()> {
    shell(directory, "tar -cf tree.tar -C tree .; rm -r tree")?;
    let (files, top) = (tempfile::tempfile()?, tempfile::tempfile()?);
    let archive = std::io::BufReader::new(File::open(directory.join("tree.tar"))?);
    aenv_image::apply_layer(&Stack::new(Vec::new())?, archive, &files, MAX_DISK_BYTES)?;
    let files = Layer::open_plain(files)?;
    aenv_image::finish_disk(&Stack::new(vec![files.clone()])?, DiskSize::Spare(1 << 30), &top)?;
    let settings =
        Registries { default: Some(REGISTRY.into()), insecure: vec![REGISTRY.into()], ..Default::default() };
    aenv_image::push(
        &settings,
        name,
        None,
        (&[files, Layer::open_plain(top)?], &Default::default()),
        directory,
    )?;
    Ok(())
}

/// Of an image of 1 GiB, what Python's first command fetches.
fn fetched_share(directory: &Path, aenv: &str) -> Result<f64> {
    let fill = r#"mkdir -p tree/data
        cp -L --parents /usr/bin/python3 $(ldd /usr/bin/python3 | grep -o '/[^ ]*') tree
        mkdir -p tree/usr/lib; cp -a /usr/lib/python3.* tree/usr/lib
        head -c 1G /dev/urandom | split -b 256K -a 3 - tree/data/"#;
    shell(directory, fill)?;
    push(directory, "large")?;
    let answer = shell(
        directory,
        &format!("{aenv} run --cold large -- /usr/bin/python3 -c 'import json; print(json.dumps([1]))'"),
    )?;
    ensure!(answer == "[1]\n", "Python printed {answer:?}");
    let sum = |pipeline: &str| {
        shell(directory, &format!("{pipeline} | awk '{{ sum += $1 }} END {{ printf \"%.0f\", sum }}'"))
    };
    let fetched: f64 = sum(r#"awk '/"GET [^ ]*\/blobs\// { print $10 }' requests.log"#)?.parse()?;
    let whole: f64 = sum("find blobs -name data -printf '%s\n'")?.parse()?;
    ensure!(fetched > 0.0, "the registry logged no request");
    Ok(100.0 * fetched / whole)
}

/// Of its bound, the most that the cache holds while every byte of ten times as much is checked.
fn cache_share(directory: &Path, aenv: &str, cache: &str) -> Result<f64> {
    let watch = format!("while sleep 1; do find {cache} -type f -printf \"%s \" 2>/dev/null; echo; done");
    let watch = format!("exec {aenv} debug shell -- sh -c '{watch}' >sizes");
    let watcher =
        Process(Command::new("sh").args(["-c", &watch]).current_dir(directory).stdin(Stdio::null()).spawn()?);
    for number in 0..IMAGES {
        let mib = 10 * CACHE_MIB / IMAGES;
        let fill = format!(
            "mkdir tree; cd tree; cp /bin/busybox .; head -c {mib}M /dev/urandom >data; md5sum data >sums"
        );
        shell(directory, &fill)?;
        push(directory, &format!("task:{number}"))?;
        shell(directory, &format!("{aenv} run --cold task:{number} -- /busybox md5sum -c /sums"))?;
    }
    drop(watcher);
    let total = |line: &str| line.split(' ').filter_map(|size| size.parse::<u64>().ok()).sum::<u64>();
    let most = fs::read_to_string(directory.join("sizes"))?.lines().map(total).max().filter(|most| *most > 0);
    Ok(100.0 * most.context("the cache stayed empty")? as f64 / (CACHE_MIB << 20) as f64)
}

fn sample(kind: ImageRow, is_emulated: bool, directory: &Path, aenv: &str) -> Result<f64> {
    network::isolate().context("cannot make a network namespace")?;
    let config = format!(
        "version: 0.1\nstorage: {{filesystem: {{rootdirectory: blobs}}}}\nhttp: {{addr: '{REGISTRY}'}}\n"
    );
    fs::write(directory.join("config.yml"), config)?;
    let mut command = Command::new("docker-registry");
    command.args(["serve", "config.yml"]).current_dir(directory).stderr(Stdio::null());
    let mut registry = Process(
        command
            .stdout(File::create(directory.join("requests.log"))?)
            .spawn()
            .context("cannot run docker-registry")?,
    );
    while TcpStream::connect(REGISTRY).is_err() {
        ensure!(registry.0.try_wait()?.is_none(), "docker-registry ended");
        std::thread::sleep(Duration::from_millis(50));
    }

    let (host, cache) =
        if is_emulated { ("10.0.2.2:5000", "/var/lib/aenv/cache") } else { (REGISTRY, "node/cache") };
    let settings = ["DEFAULT_REGISTRY", "ALLOWED_REGISTRIES", "INSECURE_REGISTRIES"]
        .map(|name| format!("AENV_{name}={host}"));
    let is_small = matches!(kind, ImageRow::CacheShare);
    let cache_mib = if is_small { CACHE_MIB } else { 2048 };
    shell(directory, &format!("{} AENV_CACHE_SIZE={cache_mib} {aenv} up --port 0", settings.join(" ")))?;
    let share = if is_small { cache_share(directory, aenv, cache) } else { fetched_share(directory, aenv) };
    shell(directory, &format!("{aenv} down")).and(share)
}

pub fn share(kind: ImageRow, is_emulated: bool) -> Result<f64> {
    let directory = tempfile::tempdir()?;
    let aenv =
        format!("'{}' --data-dir node", built_binary("aenv")?.to_string_lossy().replace('\'', r"'\''"));
    // Making the node's own images needs the network that a sample goes without.
    shell(directory.path(), &format!("{aenv} debug images --node"))?;
    std::thread::spawn(move || sample(kind, is_emulated, directory.path(), &aenv))
        .join()
        .ok()
        .context("a sample panicked")?
}
