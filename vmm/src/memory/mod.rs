//! Guest RAM: a private mapping of a stack of layers, and the tracking and copying of what changes.

mod changes;
mod copy;
mod huge_pages;
mod page_set;
mod ram;
mod writer;

pub use changes::{Changes, DirtyLog};
pub use copy::{LayerCopy, Paging};
pub use ram::{GuestMemory, Ram};
pub use writer::{Writer, new_userfaultfd};
