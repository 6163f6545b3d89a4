//! The one way to do each of the small things that most crates need. It knows nothing of aenv.

pub mod allocator;
pub mod failpoint;
mod files;
mod keyed_mutex;
mod tasks;
mod threads;
pub mod units;

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use backon::{BackoffBuilder, ExponentialBuilder};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sha2::{Digest, Sha256};

pub use self::files::{
    DirSync, check_version, create_private_dir, file_or_text, parse_versioned, replace_file, sync_path,
    write_durably,
};
pub use self::keyed_mutex::KeyedMutex;
pub use self::tasks::{blocking, briefly, to_the_end};
pub use self::threads::{in_parallel, lock, on_own_thread, processors};

/// Bytes from the kernel's random generator.
pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).expect("every supported kernel has getrandom");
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

/// The pauses between attempts, without end. They double from `first` up to `longest`.
pub fn backoff(first: Duration, longest: Duration) -> impl Iterator<Item = Duration> {
    ExponentialBuilder::new().with_min_delay(first).with_max_delay(longest).without_max_times().build()
}

/// The time on the wall clock.
pub fn since_1970() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// The first two numbers of a kernel's release, such as `6.12.9-cloud-amd64`.
pub fn kernel_version(release: &str) -> (u32, u32) {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

/// Lets this process, and those that it starts, open as many files as its hard limit allows.
pub fn raise_open_files_limit() -> std::io::Result<()> {
    let maximum = getrlimit(Resource::Nofile).maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum })?)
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
