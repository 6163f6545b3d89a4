//! Layers made by containerd's own tools, read from the folder that `AENV_UPSTREAM_LAYERS` names:
//! `hello-world.layer` of containerd/accelerated-container-image, and `ext4_64.tar.gz` of
//! containerd/overlaybd.

use std::fs::File;
use std::io::Write;
use std::path::PathBuf;
use std::process::Command;

use aenv_overlaybd::{Layer, Source, Stack};
use sha2::{Digest, Sha256};

use crate::file_of;

fn sha256(source: &dyn Source, len: u64) -> String {
    let (mut hash, mut buffer) = (Sha256::new(), vec![0; 1 << 20]);
    for at in (0..len).step_by(buffer.len()) {
        let chunk = &mut buffer[..(len - at).min(1 << 20) as usize];
        source.read_into(chunk, at).unwrap();
        hash.update(chunk);
    }
    hash.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

fn check(file: File, tar: bool, entries: u64, lsmt: &str, first_64_mib: &str) {
    let layer = Layer::open(file).unwrap();
    assert_eq!(layer.wrapping().tar, tar);
    assert_eq!(layer.index().entries(), entries);
    assert_eq!(layer.index().virtual_size(), 64 << 30);
    assert_eq!(sha256(layer.lsmt(), layer.lsmt().size().unwrap()), lsmt);
    assert_eq!(sha256(&Stack::new(vec![layer]).unwrap(), 64 << 20), first_64_mib);
}

#[test]
fn reads_upstreams_layers() {
    let Some(dir) = std::env::var_os("AENV_UPSTREAM_LAYERS").filter(|dir| !dir.is_empty()).map(PathBuf::from)
    else {
        // Not `eprintln!`, which the harness would swallow.
        let notice = b"\nSKIPPED reads_upstreams_layers: AENV_UPSTREAM_LAYERS is not set\n";
        return std::io::stderr().write_all(notice).unwrap();
    };
    check(
        File::open(dir.join("hello-world.layer")).unwrap(),
        true,
        768,
        "39195424aa10572fe002262190877b4306a66be9c62c8f1594141b01dc79c2ea",
        "3d8fbd5eecce5775369f56d6474998f824b893045b46ff3f47dc3839d9d56fa9",
    );
    let unpacked = Command::new("tar").arg("-xzOf").arg(dir.join("ext4_64.tar.gz")).output().unwrap();
    assert!(unpacked.status.success());
    check(
        file_of(&unpacked.stdout),
        false,
        8448,
        "799dbd74cbcfbd7f37611057130b20fda0e1e671280df97cc3a05d73620d5ac7",
        "a7405d1545c7bdb63e3d5233a1ce3e34a2564eb8269bfb125202168fb1bdc596",
    );
}
