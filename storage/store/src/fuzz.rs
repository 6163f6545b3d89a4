//! The fuzzing harness for a snapshot's manifest.
#![allow(clippy::unwrap_used)]

use aenv_fuzz_kit::{Harness, allocating_at_most};

use crate::manifest::Manifest;

/// Under a repaired length and checksum, what decodes is stable when it is written again.
pub const MANIFESTS: Harness = Harness { seeds, run };

const HEADER_BYTES: usize = 16;

fn seeds() -> Vec<Vec<u8>> {
    let layer = serde_json::json!({ "id": "0f".repeat(16), "virtual_size": 1 << 30, "data_bytes": 4096, "index_crc32c": 7 });
    let manifest = serde_json::json!({
        "vcpus": 2, "memory_bytes": 1 << 30, "memory": [layer], "disks": [[layer]],
        "working_set": { "read": [[1, 300]], "written": [[2, 3]] },
    });
    let mut bytes = serde_json::from_value::<Manifest>(manifest).unwrap().encode().unwrap();
    bytes.splice(bytes.len() - 4.., *b"\0the machine's state");
    vec![bytes]
}

/// The JSON ends at the first NUL.
fn run(input: &[u8]) -> bool {
    let mut bytes = input.to_vec();
    if let Some((header, rest)) = bytes.split_first_chunk_mut::<HEADER_BYTES>()
        && let Some(len) = rest.iter().position(|byte| *byte == 0)
    {
        header[12..].copy_from_slice(&(len as u32).to_le_bytes());
    }
    bytes.extend(crc32c::crc32c(&bytes).to_le_bytes());
    let Ok(manifest) = allocating_at_most(4096 + 64 * bytes.len(), || Manifest::decode(&bytes)) else {
        return false;
    };
    // An ID becomes a file's name.
    assert!(manifest.layers().all(|layer| crate::LayerId::parse(&layer.id.to_string()) == Some(layer.id)));
    let encoded = manifest.encode().unwrap();
    assert!(Manifest::decode(&encoded).unwrap().encode().unwrap() == encoded);
    bytes[input.len() / 2] ^= 1;
    assert!(Manifest::decode(&bytes).is_err());
    true
}

#[test]
fn seeded_manifests() {
    aenv_fuzz_kit::target(&[(MANIFESTS, 3000)]);
}
