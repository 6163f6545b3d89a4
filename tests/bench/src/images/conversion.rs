//! Converting an image, in a process of its own, beside `umoci unpack` and `mke2fs -d`.

use std::path::Path;
use std::time::Instant;

use aenv_image::{DiskSize, Image, MAX_DISK_BYTES, Registries};
use aenv_overlaybd::{Layer, Stack};
use anyhow::{Context, Result};

use super::shell;
use crate::sampling::in_turns;

const TO_LAYOUT: &str = "umoci init --layout layout; umoci new --image layout:app
    umoci raw add-layer --image layout:app files.tar; rm files.tar";

/// Converts the image in `directory/layout` as the server does, and prints the most memory that took.
pub fn convert(directory: &Path) -> Result<()> {
    let image = Image::open(
        &Registries { image_dir: Some(directory.into()), ..Default::default() },
        "oci:layout",
        None,
    )?;
    let mut layers = Vec::new();
    for layer in &image.layers {
        let out = tempfile::tempfile_in(directory)?;
        layer.convert(&Stack::new(layers.clone())?, &out, MAX_DISK_BYTES)?;
        layers.push(Layer::open_plain(out)?);
    }
    aenv_image::finish_disk(
        &Stack::new(layers)?,
        DiskSize::Exactly(16 << 30),
        &tempfile::tempfile_in(directory)?,
    )?;
    let status = std::fs::read_to_string("/proc/self/status")?;
    println!(
        "{}",
        status
            .lines()
            .find_map(|line| line.strip_prefix("VmHWM:")?.split_whitespace().next())
            .context("no VmHWM")?
    );
    Ok(())
}

fn ours() -> String {
    format!("/proc/{}/exe --convert .", std::process::id())
}

pub fn time(scratch: &Path, rounds: u32) -> Result<[Vec<f64>; 2]> {
    let directory = tempfile::tempdir_in(scratch)?;
    let files = "tar -cf files.tar -C / usr/include usr/sbin usr/share/perl; tar -tf files.tar | wc -l; du -m files.tar";
    let size = shell(directory.path(), &format!("{files}; {TO_LAYOUT}"))?;
    eprintln!("entries and MiB: {}", size.split_whitespace().take(2).collect::<Vec<_>>().join(", "));
    let theirs = "umoci raw unpack --image layout:app tree
        mke2fs -q -t ext4 -b 4096 -E lazy_itable_init=1,lazy_journal_init=1 -d tree disk 16G";
    in_turns(rounds, |side, _| {
        shell(directory.path(), "rm -rf tree disk")?;
        let started = Instant::now();
        shell(directory.path(), [&ours(), theirs][side])?;
        Ok(started.elapsed().as_secs_f64() * 1000.0)
    })
}

/// With one file of 1 GiB, and with one of 16 MiB.
pub fn memory(rounds: u32) -> Result<[Vec<f64>; 2]> {
    let directories = [tempfile::tempdir()?, tempfile::tempdir()?];
    for (directory, size) in directories.iter().zip(["1G", "16M"]) {
        shell(
            directory.path(),
            &format!("yes | head -c {size} >file; tar -cf files.tar --remove-files file; {TO_LAYOUT}"),
        )?;
    }
    in_turns(rounds, |side, _| Ok(shell(directories[side].path(), &ours())?.trim().parse::<f64>()? / 1024.0))
}
