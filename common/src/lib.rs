//! The one way to do each of the small things that most of a node's crates need. It knows nothing of aenv.

mod files;
mod threads;

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use rustix::rand::{GetRandomFlags, getrandom};
use sha2::{Digest, Sha256};

pub use self::files::{
    check_version, create_private_dir, file_or_text, parse_versioned, replace_file, sync_path, write_durably,
};
pub use self::threads::{in_parallel, lock, processors};

/// Bytes from the kernel's random generator.
pub fn random_bytes<const N: usize>() -> [u8; N] {
    const { assert!(N <= 256, "the kernel fills only this much at once") };
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| getrandom(&mut bytes, GetRandomFlags::empty()))
        .expect("every supported kernel has getrandom");
    bytes
}

/// `N` of them, as twice as many hexadecimal digits.
pub fn random_hex<const N: usize>() -> String {
    random_bytes::<N>().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The SHA-256 of `bytes`, in hexadecimal.
pub fn sha256(bytes: impl AsRef<[u8]>) -> String {
    format!("{:x}", Sha256::digest(bytes))
}

/// The time on the wall clock.
pub fn since_1970() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// An error's message, followed by those of its causes that it does not already repeat.
pub fn describe(error: &dyn std::error::Error) -> String {
    let mut message = error.to_string();
    for cause in std::iter::successors(error.source(), |error| error.source()) {
        let cause = cause.to_string();
        if !message.contains(&cause) {
            message = format!("{message}: {cause}");
        }
    }
    message
}
