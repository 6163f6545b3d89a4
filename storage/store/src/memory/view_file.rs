//! A merged view of a stack as a sparse file, for hosts without ublk.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use aenv_overlaybd::{Piece, Place};

use crate::error::{failed, in_layer};
use crate::layer::StoreDir;
use crate::{Layer, PendingLayer, Result};

const CHUNK: u64 = 1 << 20;

/// A read-only file with `pieces` at their offsets in memory. It has no name, so it goes with its users.
pub fn create(root: &Arc<StoreDir>, stack: &[Layer], pieces: &[Piece]) -> Result<File> {
    let layers = stack.iter().map(Layer::reader).collect::<Result<Vec<_>>>()?;
    let pending = PendingLayer::create(root)?;
    let out = pending.open_writer(false)?;
    let mut buffer = vec![0; CHUNK as usize];
    for piece in pieces {
        let Place::Lower { layer, file_offset } = piece.place else { continue };
        for done in (0..piece.len).step_by(CHUNK as usize) {
            let chunk = &mut buffer[..CHUNK.min(piece.len - done) as usize];
            layers[layer]
                .lsmt()
                .read_into(chunk, file_offset + done)
                .map_err(in_layer(stack[layer].path()))?;
            out.write_all_at(chunk, piece.offset + done).map_err(failed("write the view", pending.path()))?;
        }
    }
    pending.open_reader()
}
