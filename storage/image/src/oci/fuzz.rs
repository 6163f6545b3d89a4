//! The fuzzing harness for images' names.
#![allow(clippy::unwrap_used)]

use aenv_fuzz_kit::{Harness, texts};

use super::reference::{DOCKER_HUB, Reference};

/// In a URL, each part of a name stays the part that it is.
pub const REFERENCES: Harness = Harness { seeds, run };

fn seeds() -> Vec<Vec<u8>> {
    texts(&[
        "Ubuntu",
        "docker://localhost:5000/a/b:c",
        "[::1]:5000/app",
        &format!("a.test/b:1@sha256:{:064}", 0),
    ])
}

fn run(input: &[u8]) -> bool {
    let Ok(Reference { host, name, tag, digest }) =
        Reference::parse(&String::from_utf8_lossy(input), DOCKER_HUB)
    else {
        return false;
    };
    let path = format!("/v2/{name}/manifests/{}", digest.map_or(tag, |digest| digest.to_string()));
    assert!(path.split('/').skip(1).all(|part| !matches!(part, "" | "." | "..")), "{path}");
    if let Ok(url) = format!("https://{host}{path}").parse::<ureq::http::Uri>() {
        assert_eq!((url.authority().unwrap().as_str(), url.path(), url.query()), (&*host, &*path, None));
    }
    true
}

#[test]
fn seeded_manifests() {
    aenv_fuzz_kit::target(&[(REFERENCES, 3000)]);
}
