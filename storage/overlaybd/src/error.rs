//! What can be wrong with a layer. Callers add the file's name.

/// A layer could not be read or written.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The file system failed.
    #[error(transparent)]
    Io(#[from] std::io::Error),
    /// The file does not begin like a layer.
    #[error("not an OverlayBD layer: it has no {0} header")]
    NotALayer(&'static str),
    /// The file ends before its trailer.
    #[error("truncated or unsealed layer: {0}")]
    Truncated(String),
    /// A header, trailer or table contradicts itself or the file.
    #[error("corrupt layer: {0}")]
    Corrupt(String),
    /// An entry of the index is impossible.
    #[error("corrupt index: entry {entry} {problem}")]
    CorruptIndex {
        /// The entry's position.
        entry: u64,
        /// What is wrong with it.
        problem: &'static str,
    },
    /// A compressed block fails its checksum or does not decompress.
    #[error("corrupt ZFile block {block}: {problem}")]
    CorruptBlock {
        /// The block's number.
        block: u64,
        /// What is wrong with it.
        problem: String,
    },
    /// A page of a bare layer is not what it was when the layer was sealed.
    #[error("damaged layer: the page at offset {0} fails its checksum")]
    Damaged(u64),
    /// A count exceeds the format's limit.
    #[error("{count} {what} are more than the {limit} allowed")]
    TooMany {
        /// What was counted.
        what: &'static str,
        /// How many there are.
        count: u64,
        /// How many there may be.
        limit: u64,
    },
    /// The file is valid, in a version or variant that is not implemented.
    #[error("unsupported layer: {0}")]
    Unsupported(String),
    /// A request reaches past the end.
    #[error("{len} bytes at offset {offset} reach past the end, at {size}")]
    OutOfRange {
        /// Where the request begins.
        offset: u64,
        /// Its length.
        len: u64,
        /// The size of what was asked.
        size: u64,
    },
    /// A write or a size is not made of whole sectors.
    #[error("{0} is not a multiple of the 512-byte sector")]
    Unaligned(u64),
}

pub(crate) fn check_range(offset: u64, len: u64, size: u64) -> Result<(), Error> {
    match offset.checked_add(len) {
        Some(end) if end <= size => Ok(()),
        _ => Err(Error::OutOfRange { offset, len, size }),
    }
}
