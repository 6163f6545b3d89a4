//! Tar archives: those that clients and registries send, and the one-member kind around an OverlayBD layer.

use std::io::{Read, Write};
use std::process::{Command, Stdio};

use aenv_fuzz_kit::{Choices, Harness, allocating_at_most, file_of};
use aenv_image::{Archive, Member, clean_path, decompressed};
use aenv_overlaybd::Layer;
use tar::{Builder, EntryType, Header};

use crate::lsmt::{check_index, read, write_layer};
use crate::tar_writer::BLOCK;
use crate::tar_writer::Tar;

/// Any archive that opens can be written out and read again as the same, and made into a layer.
pub const ARCHIVES: Harness = Harness { seeds: archives, run: archive };
/// Whatever a compressed stream claims, reading it takes bounded memory.
pub const COMPRESSED: Harness = Harness { seeds: compressed_archives, run: compressed };
/// The input is what comes before a valid layer.
pub const WRAPPERS: Harness = Harness { seeds: wrappers, run: wrapper };

/// The largest window that a decompressor may keep, and its buffers.
const DECOMPRESSOR_BYTES: usize = 144 << 20;

fn with_checksums(archive: &[u8]) -> Vec<u8> {
    let mut archive = archive.to_vec();
    for block in archive.chunks_exact_mut(BLOCK).filter(|block| block[257..].starts_with(b"ustar")) {
        let mut header = Header::from_byte_slice(block).clone();
        header.set_cksum();
        block.copy_from_slice(header.as_bytes());
    }
    archive
}

fn archives() -> Vec<Vec<u8>> {
    let (mut gnu, mut header) = (Builder::new(Vec::new()), Header::new_gnu());
    let long = "long/".repeat(21) + "name";
    header.set_size(5);
    gnu.append_data(&mut header, &long, &b"hello"[..]).unwrap();
    header.set_size(0);
    header.set_entry_type(EntryType::Link);
    gnu.append_link(&mut header, "hard", &long).unwrap();

    let (mut attributes, mut links) = (Tar::default(), Tar::default());
    let pax = [("size", &b"2"[..]), ("uid", b"70000"), ("mtime", b"1.5"), ("SCHILY.xattr.user.a", b"b\nc")];
    attributes.add(EntryType::Regular, b"./etc/../a", b"hi", &pax);
    links.add(EntryType::Symlink, b"a/link", b"", &[("linkpath", b"../b")]);
    links.add(EntryType::Directory, b"b/", b"", &[]);
    vec![gnu.get_ref().clone(), attributes.0, links.0]
}

/// A member's path, kind, target and contents.
type Listed<'a> = (&'a [u8], EntryType, &'a [u8], Vec<u8>);

/// None if the archive is cut short.
fn listing(archive: &Archive) -> Option<Vec<Listed<'_>>> {
    let mut listing = Vec::new();
    for member @ Member { path, kind, target, size, .. } in archive.members() {
        let mut contents = Vec::new();
        archive.read(member).read_to_end(&mut contents).ok()?;
        assert_eq!(contents.len() as u64, *size);
        listing.push((&path[..], *kind, &target[..], contents));
    }
    Some(listing)
}

fn archive(input: &[u8]) -> bool {
    let bytes = with_checksums(input);
    crate::ext4::check_layers(std::slice::from_ref(&bytes), false);
    let file = file_of(&bytes);
    let Ok(archive) = allocating_at_most((2 << 20) + 64 * bytes.len(), || Archive::open(file)) else {
        return false;
    };
    for Member { path, .. } in archive.members() {
        let is_plain = |name: &[u8]| !matches!(name, b"" | b"." | b"..");
        assert!(path.is_empty() || path.split(|byte| *byte == b'/').all(is_plain));
        assert_eq!(*path, clean_path(path));
        assert!(
            archive.find(path).is_none_or(|found| !found.kind.is_symlink() && !found.kind.is_hard_link())
        );
    }
    let (Some(members), mut copy) = (listing(&archive), Tar::default()) else { return false };
    for (path, kind, target, contents) in &members {
        copy.add(*kind, path, contents, &[("linkpath", target)]);
    }
    assert_eq!(listing(&Archive::open(file_of(&copy.0)).unwrap()).unwrap(), members);
    !members.is_empty()
}

fn compressed_archives() -> Vec<Vec<u8>> {
    let compress = |program: &str| {
        let mut child = Command::new(program).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(&archives()[1]).unwrap();
        child.wait_with_output().unwrap().stdout
    };
    ["gzip", "zstd", "xz"].map(compress).into()
}

fn compressed(input: &[u8]) -> bool {
    let mut stream = input.to_vec();
    // The first block's header in an xz stream, which states the window.
    if stream.starts_with(b"\xFD7zXZ\0")
        && let Some(words) = stream.get(12).map(|words| usize::from(*words) + 1)
        && let Some((header, stated)) =
            stream.get_mut(12..12 + 4 * words).and_then(<[u8]>::split_last_chunk_mut)
    {
        let shift = |crc: u32, _| (crc >> 1) ^ ((crc & 1) * 0xEDB8_8320);
        *stated =
            (!header.iter().fold(!0, |crc, byte| (0..8).fold(crc ^ u32::from(*byte), shift))).to_le_bytes();
    }
    let mut plain = Vec::new();
    let read = || decompressed(&stream[..]).map(|stream| stream.take(64 << 10).read_to_end(&mut plain));
    let _ = allocating_at_most(DECOMPRESSOR_BYTES, read);
    !plain.is_empty() && plain != stream
}

fn wrapped_layer() -> Vec<u8> {
    write_layer(&mut Choices(&[]), &mut [0; 4096])
}

fn wrappers() -> Vec<Vec<u8>> {
    let (layer, mut tar) = (wrapped_layer(), Tar::default());
    tar.add(EntryType::Regular, b"overlaybd.commit", &layer, &[("size", layer.len().to_string().as_bytes())]);
    vec![tar.0[..3 * BLOCK].into(), tar.0[2 * BLOCK..3 * BLOCK].into()]
}

fn wrapper(input: &[u8]) -> bool {
    let file = file_of(&[with_checksums(input), wrapped_layer(), vec![0; 2 * BLOCK]].concat());
    let Ok(layer) = allocating_at_most(512 << 10, || Layer::open(file)) else { return false };
    check_index(&layer);
    if layer.wrapping().zfile.is_none() {
        read(layer.lsmt(), 0, layer.lsmt().size().unwrap());
    }
    layer.wrapping().tar
}

#[test]
fn seeded_tar() {
    aenv_fuzz_kit::target(&[(ARCHIVES, 300), (COMPRESSED, 300), (WRAPPERS, 500)]);
}
