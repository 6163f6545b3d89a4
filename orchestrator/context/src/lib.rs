//! The files that a build copies: Docker's patterns for choosing them, and the archive that they travel in.
//!
//! The CLI packs a context, a guest packs a stage's files, and the server chooses from either, so all three
//! must read a pattern alike.

mod packer;
mod pattern;

pub use self::packer::{Packer, append_link};
pub use self::pattern::{BadPattern, Ignored, Pattern, has_wildcards, split_at_wildcard};

/// Why a step fails that needs a context in a build without one. The CLI then builds again with it: a
/// Dockerfile's text does not show whether its base image's triggers copy files.
pub const NO_CONTEXT: &str = "it takes files from the build's context, and none was sent";
