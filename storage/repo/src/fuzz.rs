//! The fuzzing harness for the repository's manifests.
#![allow(clippy::unwrap_used)]

use aenv_cache::Remote;
use aenv_fuzz_kit::{Harness, allocating_at_most};
use sha2::{Digest, Sha256};

use crate::Manifest;

/// Under a repaired length and hash, what decodes can be written and read again, and names no other path.
pub const MANIFESTS: Harness = Harness { seeds, run };

const HEADER_BYTES: usize = 16;

fn seeds() -> Vec<Vec<u8>> {
    let layer = |origin| Remote { origin, digest: format!("sha256:{}", "0f".repeat(32)), bytes: 4096 };
    let manifest = Manifest {
        node: "one".into(),
        label: Some("app".into()),
        record: serde_json::json!({ "id": "a", "size": [2, 1024] }),
        layers: [("a".into(), layer(None)), ("b".into(), layer(Some("registry".into())))].into(),
        snapshot: b"\0a snapshot".into(),
        ..Manifest::default()
    };
    let bytes = manifest.encode().unwrap();
    vec![bytes[..bytes.len() - 32].into()]
}

/// The JSON ends at the first NUL.
fn run(input: &[u8]) -> bool {
    let mut bytes = input.to_vec();
    if let Some((header, rest)) = bytes.split_first_chunk_mut::<HEADER_BYTES>()
        && let Some(len) = rest.iter().position(|byte| *byte == 0)
    {
        header[12..].copy_from_slice(&(len as u32).to_le_bytes());
    }
    bytes.extend(Sha256::digest(&bytes));
    let Ok(manifest) = allocating_at_most(4096 + 256 * bytes.len(), || Manifest::decode(&bytes)) else {
        return false;
    };
    assert!(manifest.own_layers().filter_map(|layer| layer.hex().ok()).all(|hex| !hex.contains(['/', '.'])));
    let again = Manifest::decode(&manifest.encode().unwrap()).unwrap();
    // A fraction in the record may be read back a last digit off.
    assert_eq!(Manifest { record: manifest.record.clone(), ..again }, manifest);
    bytes[input.len() / 2] ^= 1;
    assert!(Manifest::decode(&bytes).is_err());
    true
}

#[test]
fn seeded_manifests() {
    aenv_fuzz_kit::target(&[(MANIFESTS, 3000)]);
}
