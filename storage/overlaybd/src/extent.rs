//! A run of bytes that a layer has.

/// A range of the disk that a layer defines.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// Where it begins on the disk.
    pub offset: u64,
    /// Its length.
    pub len: u64,
    /// Where its bytes are in the layer's file; `None` for zeros, which hide lower layers too.
    pub data: Option<u64>,
}

impl Extent {
    /// Where it ends on the disk.
    pub fn end(&self) -> u64 {
        self.offset + self.len
    }

    /// Appends it to a sorted list, as part of the last one where it continues that.
    pub(crate) fn append_to(self, extents: &mut Vec<Extent>) {
        match extents.last_mut() {
            Some(last) if last.end() == self.offset && last.data.map(|at| at + last.len) == self.data => {
                last.len += self.len;
            }
            _ => extents.push(self),
        }
    }
}
