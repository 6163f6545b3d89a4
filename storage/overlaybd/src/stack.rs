//! Sealed layers read as one disk, and merged into one layer.

use std::fs::File;

use crate::error::check_range;
use crate::{Error, Layer, LayerIndex, LayerWriter, MAX_LAYERS, Piece, Place, Source, flatten};

/// A read-only disk. Its size is that of its top layer.
#[derive(Clone)]
pub struct Stack {
    layers: Vec<Layer>,
    pieces: Vec<Piece>,
    virtual_size: u64,
}

impl Stack {
    /// Stacks `layers`, lowest first.
    pub fn new(layers: Vec<Layer>) -> Result<Self, Error> {
        check_depth(layers.len())?;
        let virtual_size = layers.last().map_or(0, |top| top.index().virtual_size());
        let pieces = (flatten(&indexes(&layers)).iter())
            .filter(|piece| piece.offset < virtual_size)
            .map(|piece| piece.clipped(0, virtual_size))
            .collect();
        Ok(Self { layers, pieces, virtual_size })
    }

    /// The disk's size.
    pub fn virtual_size(&self) -> u64 {
        self.virtual_size
    }

    /// Writes one layer that can stand in for all of these, on top of whatever they lay on.
    ///
    /// It holds live data only. It may have more than [`MAX_ENTRIES`](crate::MAX_ENTRIES) entries.
    pub fn compact(&self, out: &File) -> Result<(), Error> {
        let mut writer = LayerWriter::new(out, self.virtual_size)?;
        for piece in &self.pieces {
            match piece.place {
                Place::Lower { layer, file_offset } => {
                    writer.copy(piece.offset, piece.len, self.layers[layer].lsmt(), file_offset)?;
                }
                Place::Zero | Place::Upper { .. } => writer.zero(piece.offset, piece.len)?,
            }
        }
        writer.seal()
    }
}

impl Source for Stack {
    fn size(&self) -> Result<u64, Error> {
        Ok(self.virtual_size)
    }

    fn read_into(&self, buf: &mut [u8], offset: u64) -> Result<(), Error> {
        check_range(offset, buf.len() as u64, self.virtual_size)?;
        let end = offset + buf.len() as u64;
        let first = self.pieces.partition_point(|piece| piece.end() <= offset);
        let mut filled = 0;
        for piece in self.pieces[first..].iter().take_while(|piece| piece.offset < end) {
            let piece = piece.clipped(offset, end);
            if let Place::Lower { layer, file_offset } = piece.place {
                let start = (piece.offset - offset) as usize;
                buf[filled..start].fill(0);
                filled = start + piece.len as usize;
                self.layers[layer].lsmt().read_into(&mut buf[start..filled], file_offset)?;
            }
        }
        buf[filled..].fill(0);
        Ok(())
    }
}

pub(crate) fn indexes(layers: &[Layer]) -> Vec<&LayerIndex> {
    layers.iter().map(Layer::index).collect()
}

pub(crate) fn check_depth(depth: usize) -> Result<(), Error> {
    if depth > MAX_LAYERS {
        return Err(Error::TooMany { what: "layers", count: depth as u64, limit: MAX_LAYERS as u64 });
    }
    Ok(())
}
