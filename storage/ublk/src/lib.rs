//! Layers and stacks as read-only block devices.
//!
//! One process, `aenv-storage`, serves all of a node's devices; a [`Storage`] starts it, asks it for
//! [`Device`]s, and starts it again if it dies. The kernel holds reads back in the meantime, and the new
//! process takes the devices over from their records, so guests only stall.
//!
//! A device is made for one content and deleted afterwards, so it never shows another's cached pages.

mod client;
mod driver;
pub mod process;
mod protocol;
mod supervisor;

pub use client::{AT_ONCE, Device, Error, Storage};
pub use driver::{load_driver, probe};
pub use protocol::{Content, Spec};
