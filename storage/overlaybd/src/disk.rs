//! A writable disk with blocking file I/O: [`DiskMap`] for those who have no I/O engine of their own.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use crate::error::check_range;
use crate::stack::{check_depth, indexes};
use crate::write::check_sectors;
use crate::{DiskMap, Error, Layer, LayerIndex, Place, Source};

/// Sealed layers under a writable upper. The upper's index is in memory until it is sealed.
pub struct WritableDisk {
    map: DiskMap,
    lowers: Vec<Layer>,
    upper: Arc<File>,
}

impl WritableDisk {
    /// A disk of `lowers`, lowest first, whose writes go to `upper`, an empty file open for reading too.
    pub fn new(virtual_size: u64, lowers: Vec<Layer>, upper: File) -> Result<Self, Error> {
        check_depth(lowers.len() + 1)?;
        Ok(Self { map: DiskMap::new(virtual_size, &indexes(&lowers)), lowers, upper: Arc::new(upper) })
    }

    /// The sealed layers, lowest first.
    pub fn lowers(&self) -> &[Layer] {
        &self.lowers
    }

    /// Writes whole sectors.
    pub fn write(&mut self, data: &[u8], offset: u64) -> Result<(), Error> {
        check_sectors(offset, data.len() as u64, self.map.virtual_size())?;
        for piece in self.map.reserve(offset, data.len() as u64) {
            if let Place::Upper { file_offset } = piece.place {
                let part = &data[(piece.offset - offset) as usize..][..piece.len as usize];
                self.upper.write_all_at(part, file_offset)?;
                self.map.commit(&piece);
            }
        }
        Ok(())
    }

    /// Makes whole sectors read as zeros.
    pub fn zero(&mut self, offset: u64, len: u64) -> Result<(), Error> {
        check_sectors(offset, len, self.map.virtual_size())?;
        self.map.zero(offset, len);
        Ok(())
    }

    /// Seals the upper in place as the top lower, and goes on writing to `next_upper`.
    pub fn seal(&mut self, next_upper: File) -> Result<Layer, Error> {
        check_depth(self.lowers.len() + 1)?;
        // The map moves on only once the layer has been read back, so that a failure loses nothing.
        let mut map = self.map.clone();
        map.seal_upper(&self.upper)?;
        let index = Arc::new(LayerIndex::read(&*self.upper)?);
        let file = std::mem::replace(&mut self.upper, Arc::new(next_upper));
        let sealed = Layer::from_parts(file, index);
        self.map = map;
        self.lowers.push(sealed.clone());
        Ok(sealed)
    }

    /// Swaps the lowers for others with the same contents, after compaction.
    pub fn replace_lowers(&mut self, lowers: Vec<Layer>) {
        self.map.replace_lowers(&indexes(&lowers));
        self.lowers = lowers;
    }
}

impl Source for WritableDisk {
    fn size(&self) -> Result<u64, Error> {
        Ok(self.map.virtual_size())
    }

    fn read_into(&self, buf: &mut [u8], offset: u64) -> Result<(), Error> {
        check_range(offset, buf.len() as u64, self.map.virtual_size())?;
        for piece in self.map.resolve(offset, buf.len() as u64) {
            let part = &mut buf[(piece.offset - offset) as usize..][..piece.len as usize];
            match piece.place {
                Place::Zero => part.fill(0),
                Place::Lower { layer, file_offset } => {
                    self.lowers[layer].lsmt().read_into(part, file_offset)?
                }
                Place::Upper { file_offset } => self.upper.read_into(part, file_offset)?,
            }
        }
        Ok(())
    }
}
