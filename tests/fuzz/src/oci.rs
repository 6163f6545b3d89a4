//! An image's index, manifest and configuration, as an OCI layout or from `docker save`.

use std::io::{self, Write};

use aenv_fuzz_kit::{Harness, allocating_at_most, file_of, texts};
use aenv_image::{Archive, Hasher, Image};
use tar::EntryType;

use crate::tar_writer::Tar;

/// Each line is a file: the last is the listing, and the others are blobs. `@1` is the digest of the first.
pub const DOCUMENTS: Harness = Harness { seeds, run };

fn seeds() -> Vec<Vec<u8>> {
    let config = r#"{"os":"linux","architecture":"amd64","config":{"Env":["A=b"],"User":"1"},"rootfs":{"diff_ids":["sha256:@1"]}}"#;
    let blob = |number: u8, more: &str| format!(r#"{{"digest":"sha256:@{number}","size":5{more}}}"#);
    let image =
        |more| format!("layer\n{config}\n{{\"config\":{},\"layers\":[{}]}}\n", blob(2, ""), blob(1, more));
    let index = |number, more| format!(r#"{{"manifests":[{}]}}"#, blob(number, more));
    let overlaybd =
        r#","mediaType":"zfile","annotations":{"containerd.io/snapshot/overlaybd/blob-digest":"sha256:@1"}"#;
    let platform = r#","platform":{"os":"linux","architecture":"amd64","variant":"v2"}"#;
    let named = r#","annotations":{"org.opencontainers.image.ref.name":"app"}"#;
    let saved = r#"[{"Config":"blobs/sha256/@2","RepoTags":["app:latest"],"Layers":["blobs/sha256/@1"]}]"#;
    texts(&[
        &(image("") + &index(3, named)),
        &(image(overlaybd) + &index(3, platform) + "\n" + &index(4, "")),
        &format!("layer\n{config}\n{saved}"),
    ])
}

fn run(input: &[u8]) -> bool {
    let (text, mut tar, mut digests) = (String::from_utf8_lossy(input), Tar::default(), Vec::<String>::new());
    let mut lines = text.lines().take(9).peekable();
    while let Some(line) = lines.next() {
        let fill =
            |line: String, (number, digest): (u8, &String)| line.replace(&format!("@{number}"), digest);
        let (contents, mut hasher) = ((1..).zip(&digests).fold(line.to_owned(), fill), Hasher::default());
        hasher.write_all(contents.as_bytes()).unwrap();
        let path = match lines.peek() {
            Some(_) => format!("blobs/sha256/{}", hasher.hex()),
            None => if line.starts_with('[') { "manifest.json" } else { "index.json" }.into(),
        };
        tar.add(EntryType::Regular, path.as_bytes(), contents.as_bytes(), &[]);
        digests.push(hasher.hex());
    }
    let open = |tag| Image::in_archive(Archive::open(file_of(&tar.0)).unwrap(), tag);
    let opened =
        [None, Some("app")].map(|tag| allocating_at_most((64 << 10) + 100 * tar.0.len(), || open(tag)));
    for image in opened.iter().flatten() {
        assert!(image.layers.len() <= 127);
        for layer in &image.layers {
            // It goes into paths and URLs.
            let (id, mut hasher) = (layer.id(), Hasher::default());
            assert!(id.starts_with("sha") && id[7..].bytes().all(|byte| byte.is_ascii_hexdigit()), "{id}");
            let is_read = layer.open(1 << 20).is_ok_and(|mut blob| io::copy(&mut blob, &mut hasher).is_ok());
            assert!(!(is_read && image.is_overlaybd) || id.ends_with(&hasher.hex()));
        }
    }
    opened.iter().any(Result::is_ok)
}

#[test]
fn seeded_manifests() {
    aenv_fuzz_kit::target(&[(DOCUMENTS, 1000)]);
}
