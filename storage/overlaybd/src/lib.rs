//! OverlayBD layers, byte-compatible with containerd's: a disk or a guest's RAM as a stack of
//! immutable, sparse files under one writable upper.
//!
//! [`LayerIndex`] and [`DiskMap`] say where bytes live and move none, so that the VMM can bring its
//! own I/O. [`Layer`], [`Stack`] and [`WritableDisk`] add blocking file I/O on top of them.
//!
//! All offsets and lengths are in bytes. Every file is untrusted: a malformed one gives an
//! [`Error`], never a panic or an allocation of a size that it chose.

mod checksums;
mod disk;
mod disk_map;
mod error;
mod extent;
mod flush_log;
mod index;
mod layer;
mod lsmt;
mod page_crc;
mod piece;
mod source;
mod stack;
#[cfg(feature = "compression")]
mod tar;
mod write;
#[cfg(feature = "compression")]
pub mod zfile;

pub use checksums::{Checked, Checksums};
pub use disk::WritableDisk;
pub use disk_map::DiskMap;
pub use error::Error;
pub use extent::Extent;
pub use flush_log::{FlushLog, replay_flushes};
pub use index::LayerIndex;
pub use layer::{Layer, Wrapping};
pub use lsmt::{DATA_START, MAX_ENTRIES, MAX_LAYERS, PAGE, SECTOR, write_header, write_index};
pub use piece::{Piece, Place, flatten};
pub use source::{MARGIN, Source, Window};
pub use stack::Stack;
pub use write::{LayerWriter, import_raw};
