//! What the server asks of a guest that runs a build's steps. That guest is always booted by the same
//! server, so these may change freely.

use serde::{Deserialize, Serialize};

/// The guest's disks after the root are mounted in this directory, which a step's command finds empty.
pub const DRIVES: &str = "/dev/.build";

/// In an archive for `/build/copy`, this starts the key of an extended attribute, whose value is in base64.
pub const XATTR_PREFIX: &str = "LIBARCHIVE.xattr.";

/// The body of `/build/prepare`: what one RUN needs, until `/build/settle`.
#[derive(Default, Serialize, Deserialize)]
pub struct Preparation {
    /// Is made if it is missing.
    pub workdir: Option<String>,
    /// Whether the command has a loopback and no other network.
    pub is_offline: bool,
    /// Each with its absolute path, the outer ones first.
    pub mounts: Vec<(String, Mounted)>,
}

/// What a RUN finds at a path.
#[derive(Serialize, Deserialize)]
pub enum Mounted {
    /// A file or a directory of one of the drives.
    Bind {
        /// The directory that stands for `/`, to `path` and to the links on its way.
        root: String,
        /// Which.
        path: String,
        /// Whether writes fail.
        is_read_only: bool,
    },
    /// An empty directory in memory.
    Tmpfs {
        /// Its size; with zero, the kernel's default.
        bytes: u64,
        /// Whether writes fail.
        is_read_only: bool,
    },
    /// A read-only file in memory.
    File {
        /// Its contents.
        base64: String,
        /// Its owner, group and mode.
        access: Access,
    },
}

/// Whose a file is, and who may use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    /// Its owner.
    pub uid: u32,
    /// Its group.
    pub gid: u32,
    /// Its permission bits.
    pub mode: u32,
}
