//! What udev or a container runtime adds to the kernel's own `/dev`.

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;

use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
use rustix::io::Errno;

const LINKS: [(&str, &str); 5] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("core", "/proc/kcore"),
];
const OPEN_TO_ALL: [&str; 2] = ["/dev/fuse", "/dev/net/tun"];

/// Makes the nodes that `modules.devname` lists. Opening one loads its module.
pub fn add_nodes(listing: &str) -> io::Result<()> {
    for (name, major, minor) in listing.lines().filter_map(character_device) {
        let path = Path::new("/dev").join(name);
        path.parent().map(fs::create_dir_all).transpose()?;
        match mknodat(CWD, &path, FileType::CharacterDevice, Mode::RUSR | Mode::WUSR, makedev(major, minor)) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// Reads a line such as `tun net/tun c10:200`.
fn character_device(line: &str) -> Option<(&str, u32, u32)> {
    let mut words = line.split_whitespace().skip(1);
    let (name, (major, minor)) = (words.next()?, words.next()?.strip_prefix('c')?.split_once(':')?);
    Some((name, major.parse().ok()?, minor.parse().ok()?))
}

/// Adds the usual links, and opens the harmless devices to every account.
pub fn finish() -> io::Result<()> {
    LINKS.iter().try_for_each(|(link, target)| symlink(target, format!("/dev/{link}")))?;
    for device in OPEN_TO_ALL {
        match fs::set_permissions(device, fs::Permissions::from_mode(0o666)) {
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => {}
        }
    }
    Ok(())
}
