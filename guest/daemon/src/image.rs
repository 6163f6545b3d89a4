//! Fits an image's disk to a sandbox, at each boot. A failure here must not stop the boot.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::Path;

pub const ROOT_DISK: &str = "/dev/vda";

/// Holds the `PATH` that a login shell was given, for [`PATH_SCRIPT`].
pub const GIVEN_PATH: &str = "AENV_PATH";
pub const PATH_SCRIPT: &str = "/etc/profile.d/00-aenv-path.sh";

const EXT4_IOC_RESIZE_FS: libc::Ioctl = 0x4008_6610;
/// A file system may end this far before its disk does, where too little is left for a group.
const SLACK_BYTES: u64 = 16 << 20;

pub fn adapt() {
    for (what, outcome) in [("grow the root", fill_disk()), ("keep PATH for login shells", keep_path())] {
        if let Err(error) = outcome {
            eprintln!("aenv-guest: cannot {what}: {error}");
        }
    }
}

/// The server makes a disk larger by a layer that only states the new size.
#[allow(unsafe_code)]
fn fill_disk() -> io::Result<()> {
    let (mut disk, mut superblock) = (File::open(ROOT_DISK)?, [0; 28]);
    disk.read_exact_at(&mut superblock, 1024)?;
    let fields = superblock.as_chunks().0;
    let (blocks, shift) =
        (u64::from(u32::from_le_bytes(fields[1])), 10 + u32::from_le_bytes(fields[6]).min(6));
    let bytes = io::Seek::seek(&mut disk, io::SeekFrom::End(0))?;
    if bytes <= (blocks << shift) + SLACK_BYTES {
        return Ok(());
    }
    let (root, wanted) = (File::open("/")?, bytes >> shift);
    // SAFETY: the request reads one `u64`.
    match unsafe { libc::ioctl(root.as_raw_fd(), EXT4_IOC_RESIZE_FS, &raw const wanted) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// The SDKs run every command in a login shell, and Debian's and Alpine's profiles discard the image's PATH.
fn keep_path() -> io::Result<()> {
    let profile = fs::read("/etc/profile").unwrap_or_default();
    if Path::new(PATH_SCRIPT).exists() || !String::from_utf8_lossy(&profile).contains("PATH=") {
        return Ok(());
    }
    fs::create_dir_all("/etc/profile.d")?;
    fs::write(PATH_SCRIPT, format!("PATH=${{{GIVEN_PATH}:-$PATH}}\nunset {GIVEN_PATH}\n"))
}

pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
