//! A node on this machine: starting it, stopping it, and looking inside.
//!
//! [`up`] makes the images that are missing and leaves a [`supervise`]ing process behind, which runs
//! `aenv-server` either natively or inside a machine that QEMU emulates. The server is the same
//! program with the same settings in both.

mod cache;
mod cpio;
mod data_dir;
pub mod doctor;
mod emulated;
mod error;
mod host;
mod images;
mod job;
mod kvm;
mod lifecycle;
mod programs;
mod supervisor;

pub use data_dir::{DataDir, Mode, RunningNode};
pub use emulated::agent::serve as serve_agent;
pub use error::{Error, Result};
pub use host::{run_command, run_local_program};
pub use images::{GuestImages, prepare_node_images};
pub use lifecycle::{UpOptions, down, restart, up};
pub use supervisor::supervise;
