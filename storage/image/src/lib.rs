//! OCI images: reading them from registries and archives, and turning them into ext4 in OverlayBD layers.
//!
//! An image is untrusted. It is never unpacked or mounted on the host, what it makes us hold in memory
//! is bounded, and nothing of it is kept before its digest has been checked. Every call blocks.

mod error;
mod ext4;
mod oci;
mod tar;
mod unpack;

pub use self::error::{Error, Result};
pub use self::ext4::{Attributes, DiskSize, MAX_DISK_BYTES, UNSIZED_BYTES, empty_disk, finish_disk};
pub use self::oci::{
    Credentials, Hasher, Healthcheck, Image, Layer, Present, Registries, RemoteBlob, RunConfig, push,
};
pub use self::tar::{Archive, MAX_LISTED_BYTES, Member, clean_path, decompressed, is_archive};
pub use self::unpack::apply_layer;
