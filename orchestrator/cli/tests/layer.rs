//! `aenv layer`, as a user runs it.
#![cfg(node)]
#![allow(clippy::unwrap_used)]

use std::fs::{self, File};
use std::process::Command;

use aenv_overlaybd::LayerWriter;
use aenv_overlaybd::zfile::{self, Algorithm, Options};
use tempfile::TempDir;

/// `lower` holds 8 KiB of ones. `upper`, which is compressed, zeroes one sector and fills the next with twos.
fn layers() -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    let (lower, plain) = (File::create(dir.path().join("lower")).unwrap(), tempfile::tempfile().unwrap());
    let mut writer = LayerWriter::new(&lower, 16384).unwrap();
    writer.write(0, &[1; 8192]).unwrap();
    writer.seal().unwrap();
    let mut writer = LayerWriter::new(&plain, 16384).unwrap();
    writer.zero(512, 512).unwrap();
    writer.write(1024, &[2; 512]).unwrap();
    writer.seal().unwrap();
    let options = Options { algorithm: Algorithm::Zstd, block_size: 4096, checksums: true };
    zfile::compress(&plain, &File::create(dir.path().join("upper")).unwrap(), options).unwrap();
    dir
}

fn layer(dir: &TempDir, arguments: &str) -> Result<Vec<u8>, String> {
    let mut command = Command::new(env!("CARGO_BIN_EXE_aenv"));
    let output = command.current_dir(dir).arg("layer").args(arguments.split(' ')).output().unwrap();
    if output.status.success() { Ok(output.stdout) } else { Err(String::from_utf8(output.stderr).unwrap()) }
}

#[test]
fn cat_stacks_layers_lowest_first() {
    let dir = layers();
    let disk = [&[1; 512][..], &[0; 512], &[2; 512], &[1; 6656], &[0; 8192]].concat();
    assert_eq!(layer(&dir, "cat lower upper").unwrap(), disk);
    assert_eq!(layer(&dir, "cat lower upper --offset 1023 --length 3").unwrap(), [0, 2, 2]);
    assert_eq!(layer(&dir, "cat upper lower --offset 1023 --length 3").unwrap(), [1, 1, 1]);
    assert_eq!(layer(&dir, "cat lower --offset 16383 --length 99").unwrap(), [0]);
    assert!(layer(&dir, "cat lower --offset 16385").unwrap_err().contains("past the disk's end"));
}

#[test]
fn inspect_describes_a_layer() {
    let dir = layers();
    let facts: serde_json::Value =
        serde_json::from_slice(&layer(&dir, "inspect upper --json").unwrap()).unwrap();
    assert_eq!([&facts["format"], &facts["compression"]], ["ZFile > LSMT", "zstd"]);
    assert_eq!([&facts["virtual_size"], &facts["data_bytes"], &facts["zeroed_bytes"]], [16384, 512, 512]);
    let text = String::from_utf8(layer(&dir, "inspect lower").unwrap()).unwrap();
    assert!(text.contains("data bytes     8192\n") && !text.contains("compression"), "{text}");
}

#[test]
fn errors_name_the_file_and_the_cause() {
    let dir = layers();
    fs::write(dir.path().join("cut"), &fs::read(dir.path().join("lower")).unwrap()[..10_000]).unwrap();
    let mut flipped = fs::read(dir.path().join("upper")).unwrap();
    flipped[520] ^= 1;
    fs::write(dir.path().join("flipped"), flipped).unwrap();
    for (file, cause) in [
        ("cut", "truncated"),
        ("flipped", "corrupt ZFile block 0"),
        ("absent", "No such file"),
        (".", "directory"),
    ] {
        for command in ["inspect", "cat lower"] {
            let error = layer(&dir, &format!("{command} {file}")).unwrap_err();
            assert!(error.contains(&format!("{file}: ")) && error.contains(cause), "{error}");
        }
    }
}
