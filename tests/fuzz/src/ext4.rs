//! Layers made into ext4: one is refused as invalid, or gives a disk that two other programs find sound.

use std::error::Error;
use std::os::unix::fs::FileExt;
use std::process::Command;

use aenv_fuzz_kit::{Choices, Harness, Random, allocating_at_most, file_of};
use aenv_image::{Archive, DiskSize, apply_layer, finish_disk};
use aenv_overlaybd::{Layer, Source, Stack};
use ext4_view::{Ext4, Ext4Error, Ext4Read};
use tar::EntryType;

use crate::lsmt::{check_index, read};
use crate::tar_writer::Tar;

/// Layers of entries whose few names keep meeting one another.
pub const IMAGES: Harness = Harness::scripted(images);

const DISK_BYTES: u64 = 16 << 20;

fn path(choices: &mut Choices) -> Vec<u8> {
    let name = |choices: &mut Choices| match choices.below(32) {
        0..22 => choices.pick(&["a", "b", "c"]).into(),
        22..30 => choices.pick(&["..", ".", "", ".wh.a", ".wh.b", ".wh..wh..opq", "lost+found"]).into(),
        30 => vec![b'n'; choices.pick(&[59, 60, 255, 256])],
        _ => choices.bytes(8).to_vec(),
    };
    (0..=choices.below(3)).map(|_| name(choices)).collect::<Vec<_>>().join(&b'/')
}

fn attribute(choices: &mut Choices) -> (&'static str, Vec<u8>) {
    match choices.below(4) {
        0 => (choices.pick(&["uid", "gid"]), (choices.number() as u32).to_string().into()),
        1 => ("mtime", format!("{}.{}", choices.number() as i64, choices.number()).into()),
        2 => {
            let mut acl = vec![2, 0, 0, 0];
            for _ in 0..choices.below(6) {
                acl.extend([choices.pick(&[1, 2, 4, 8, 16, 32, 3]), 0, 7, 0, 9, 0, 0, 0]);
            }
            (
                choices
                    .pick(&["SCHILY.xattr.system.posix_acl_access", "SCHILY.xattr.system.posix_acl_default"]),
                acl,
            )
        }
        _ => {
            let names = ["SCHILY.xattr.user.a", "SCHILY.xattr.user.é", "SCHILY.xattr.security.capability"];
            (choices.pick(&names), choices.bytes(8).repeat(choices.pick(&[1, 3, 250, 505])))
        }
    }
}

fn layer(choices: &mut Choices) -> Vec<u8> {
    use EntryType::*;
    let mut tar = Tar::default();
    for _ in 0..=choices.below(8) {
        let kind = choices
            .pick(&[Regular, Regular, Directory, Directory, Symlink, Symlink, Link, Char, Block, Fifo]);
        let (name, mut pax) =
            (path(choices), Vec::from_iter((0..choices.below(3)).map(|_| attribute(choices))));
        if matches!(kind, Symlink | Link) {
            pax.push(("linkpath", path(choices)));
        }
        let len = if kind == Regular { choices.pick(&[1, 0, 4096, 4097, 9000]) } else { 0 };
        let contents = if choices.one_in(4) { vec![0; len] } else { Random(tar.0.len() as u64).bytes(len) };
        tar.add(kind, &name, &contents, &Vec::from_iter(pax.iter().map(|(key, value)| (*key, &value[..]))));
        // Enough names that their directory needs an index.
        for number in 0..if kind == Directory && choices.one_in(16) { choices.below(40) } else { 0 } {
            tar.add(Fifo, &[&name, format!("/{number:0250}").as_bytes()].concat(), b"", &[]);
        }
    }
    tar.0
}

fn images(script: &[u8]) -> bool {
    let choices = &mut Choices(script);
    let archives: Vec<_> = (0..=choices.below(4)).map(|_| layer(choices)).collect();
    // e2fsck takes many times as long as all the rest.
    check_layers(&archives, crc32c::crc32c(script).is_multiple_of(4))
}

/// Makes a disk of those archives that are not refused, and says whether there were any.
pub(crate) fn check_layers(archives: &[Vec<u8>], runs_e2fsck: bool) -> bool {
    let (mut layers, mut taken) = (Vec::new(), Vec::new());
    for archive in archives {
        let (below, out) = (Stack::new(layers.clone()).unwrap(), file_of(&[]));
        // Each two bytes of a path can make a directory.
        let bound = (4 << 20) + 1024 * archive.len();
        match allocating_at_most(bound, || apply_layer(&below, &archive[..], &out, DISK_BYTES / 2)) {
            Ok(()) => taken.push(Archive::open(file_of(archive)).unwrap()),
            Err(aenv_image::Error::Invalid(_)) => continue,
            Err(error) => panic!("the node is blamed for a layer: {error}"),
        }
        layers.push(Layer::open_plain(out).unwrap());
    }
    let Some(last) = taken.last() else { return false };
    let out = file_of(&[]);
    finish_disk(&Stack::new(layers.clone()).unwrap(), DiskSize::Exactly(DISK_BYTES), &out).unwrap();
    layers.push(Layer::open_plain(out).unwrap());
    layers.iter().for_each(check_index);
    if runs_e2fsck {
        e2fsck(&layers);
    }
    // The low word of a time is signed, and the other reader refuses a negative one.
    let mut times = taken.iter().flat_map(Archive::members).map(|member| member.attributes.mtime.0);
    if !times.any(|seconds| seconds < 0 || (seconds as i32) < 0) {
        check_last_file(Stack::new(layers).unwrap(), last);
    }
    true
}

fn e2fsck(layers: &[Layer]) {
    let (stack, disk) = (Stack::new(layers.to_vec()).unwrap(), file_of(&[]));
    for extent in
        layers.iter().flat_map(|layer| layer.index().extents()).filter(|extent| extent.data.is_some())
    {
        disk.write_all_at(&read(&stack, extent.offset, extent.len), extent.offset).unwrap();
    }
    disk.set_len(DISK_BYTES).unwrap();
    let output = Command::new("e2fsck").args(["-fn", "/proc/self/fd/0"]).stdin(disk).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    let remarks = report.lines().filter(|line| !line.starts_with("Pass ")).count();
    assert!(output.status.success() && remarks == 1, "{report}");
}

struct Disk(Stack);

impl Ext4Read for Disk {
    fn read(&mut self, offset: u64, into: &mut [u8]) -> Result<(), Box<dyn Error + Send + Sync>> {
        Ok(self.0.read_into(into, offset)?)
    }
}

/// Nothing can have replaced the last entry, though it may itself have replaced a link on its path.
fn check_last_file(disk: Stack, archive: &Archive) {
    let files = Ext4::load(Box::new(Disk(disk))).unwrap();
    let Some(member) = archive.members().last().filter(|member| member.kind.is_file()) else { return };
    let names: Vec<_> = member.path.split(|byte| *byte == b'/').collect();
    if member.path.is_empty() || names[names.len() - 1].starts_with(b".wh.") {
        return;
    }
    let path = |depth| [b"/", &names[..depth].join(&b'/')[..]].concat();
    let is_directory = |depth| files.symlink_metadata(&path(depth)[..]).is_ok_and(|found| found.is_dir());
    let (mut expected, path) = (Vec::new(), path(names.len()));
    std::io::copy(&mut archive.read(member), &mut expected).unwrap();
    match files.read(&path[..]) {
        Ok(contents) => {
            let (found, wanted) = (files.metadata(&path[..]).unwrap(), &member.attributes);
            assert!(contents == expected, "{}", member.name());
            assert_eq!(
                (found.mode().into(), found.uid(), found.gid()),
                (wanted.mode, wanted.uid, wanted.gid)
            );
        }
        // This reader does not know the hash of our directories' indexes.
        Err(Ext4Error::Incompatible(_)) => {}
        Err(error) => assert!(!(1..names.len()).all(is_directory), "{}: {error}", member.name()),
    }
}

#[test]
fn seeded_ext4() {
    aenv_fuzz_kit::target(&[(IMAGES, 200)]);
}
