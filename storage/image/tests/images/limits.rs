//! Images that are too large or too slow are refused, in little memory and time.

use std::io::{self, Read, Write};
use std::time::Duration;

use aenv_image::{Archive, Hasher, decompressed};
use aenv_test_support::cap::capped;
use flate2::write::GzEncoder;
use serde_json::json;

use super::*;

const MIB: usize = 1 << 20;

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::best());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

fn zstd(bytes: &[u8]) -> Vec<u8> {
    zstd::encode_all(bytes, 1).unwrap()
}

fn archive_of(tar: &Tar) -> Archive {
    let mut file = tempfile::tempfile().unwrap();
    file.write_all(&tar.0).unwrap();
    Archive::open(file).unwrap()
}

/// As `docker save` writes it.
fn image_of(layer: &[u8], config: &str) -> aenv_image::Result<Image> {
    let manifest = json!([{ "Config": "config", "Layers": ["layer"] }]).to_string();
    let files = Tar::default().file("manifest.json", manifest).file("config", config).file("layer", layer);
    Image::in_archive(archive_of(&files), None)
}

/// Why a layer cannot be converted for a disk of 64 MiB.
fn refusal(layer: &[u8], max_time: Duration) -> String {
    let config = json!({ "rootfs": { "diff_ids": [format!("sha256:{}", Hasher::default().hex())] } });
    let layer = image_of(layer, &config.to_string()).unwrap().layers.remove(0).within(max_time);
    add_layer(&mut Vec::new(), |below, out| layer.convert(below, out, 64 << 20)).unwrap_err().to_string()
}

#[test]
fn a_decompression_bomb_is_stopped_at_the_size_of_the_disk() {
    capped(96, || {
        let file = Tar::default().entry(EntryType::Regular, b"huge", b"", &[("size", b"8589934592")]);
        let comment =
            Tar::default().entry(EntryType::Directory, b"a", b"", &[("comment", &[b'x'; MIB - 100])]);
        for compress in [gzip, zstd] {
            // Each holds 8 GiB.
            let (zeros, comments) = (compress(&[0; MIB]).repeat(8192), compress(&comment.0).repeat(8192));
            for (bomb, expected) in [
                ([compress(&file.0), zeros.clone()].concat(), "/huge: the image needs more than 64 MiB"),
                (zeros, "it is too large: over 128 MiB"),
                (comments, "it is too large: over 128 MiB"),
            ] {
                let error = refusal(&bomb, Duration::MAX);
                assert!(error.ends_with(expected), "{error}");
            }
        }
    });
}

#[test]
fn a_layer_is_no_longer_read_once_its_owner_is_gone() {
    let config = json!({ "rootfs": { "diff_ids": [format!("sha256:{}", Hasher::default().hex())] } });
    let (mut image, owner) = (image_of(&[0; 1024], &config.to_string()).unwrap(), std::sync::Arc::new(()));
    let mut stream = image.layers.remove(0).owned_by(&owner).open(1024).unwrap();
    let mut read = || std::io::Read::read_exact(&mut stream, &mut [0; 512]);
    read().unwrap();
    drop(owner);
    assert_eq!(read().unwrap_err().to_string(), "it is no longer wanted");
}

#[test]
fn a_stream_that_asks_for_a_huge_window_is_refused() {
    capped(32, || {
        let checked = |fields: &[u8]| {
            let mut crc = flate2::Crc::new();
            crc.update(fields);
            [fields, &crc.sum().to_le_bytes()].concat()
        };
        // Each holds the byte `x`, in a window whose size the argument encodes.
        let xz = |window| {
            let block = checked(&[2, 0, 0x21, 1, window, 0, 0, 0]);
            [&b"\xFD7zXZ\0"[..], &checked(&[0, 0]), &block, &[1, 0, 0, b'x', 0]].concat()
        };
        let zstd = |window| vec![0x28, 0xB5, 0x2F, 0xFD, 0, window, 9, 0, 0, b'x'];
        for (modest, greedy) in [(xz(0), xz(38)), (zstd(0), zstd(21 << 3))] {
            let read = |stream: &[u8]| decompressed(stream).unwrap().read_exact(&mut [0]);
            read(&modest).unwrap();
            let error = read(&greedy).unwrap_err().to_string();
            assert!(error.contains("memory too big") || error.contains("too much memory"), "{error}");
        }
    });
}

#[test]
fn a_huge_document_or_a_slow_layer_is_refused() {
    capped(96, || {
        let error = image_of(b"", &" ".repeat(9 * MIB)).err().unwrap().to_string();
        assert_eq!(error, "the configuration: it is too large: over 8 MiB");
        assert!(refusal(&gzip(b"").repeat(1000), Duration::ZERO).ends_with("it took over 0 s"));
    });
}

#[test]
fn whiteouts_do_not_each_cost_a_whole_directory() {
    capped(256, || {
        let files = (0..60_000).fold(Tar::default(), |tar, number| tar.file(format!("wide/{number}"), ""));
        let whiteouts = Tar::default().file("wide/.wh..wh..opq", "").file(".wh.wide", "").0.repeat(20_000);
        let layer = io::Cursor::new(files.0).chain(&whiteouts[..]);
        add_layer(&mut Vec::new(), |below, out| aenv_image::apply_layer(below, layer, out, 2 * GIB)).unwrap();
    });
}

#[test]
fn members_are_found_by_their_paths() {
    let paths = ["a/z", "a.b", "a0", "a", "a/b/c", ".", "a/z", "b"];
    let archive =
        archive_of(&(0..).zip(paths).fold(Tar::default(), |tar, (len, path)| tar.file(path, noise(len))));
    let under = |directory: &[u8]| Vec::from_iter(archive.under(directory).map(|(_, path)| path)).join(&b' ');
    assert_eq!([under(b"a"), under(b"b"), under(b"")], [&b"z b/c z"[..], b"", b"a/z a.b a0 a a/b/c a/z b"]);
    assert_eq!([&b"a/z"[..], b"a/b", b"c"].map(|path| Some(archive.get(path)?.size)), [Some(6), None, None]);
}
