//! `/build/account`: the accounts that E2B's steps make by naming them.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, lchown};
use std::path::Path;

use super::super::{Walk, ensure_directory};
use super::account;
use crate::accounts::Accounts;
use crate::error::{AtPath, Code, Result};

const FIRST_USER_ID: u32 = 1000;

fn add_line(path: &str, line: &str, mode: u32) -> Result<()> {
    let add = || {
        let is_unended = fs::read(path).is_ok_and(|text| text.last().is_some_and(|last| *last != b'\n'));
        let mut options = File::options();
        let mut file = std::os::unix::fs::OpenOptionsExt::mode(&mut options, mode)
            .append(true)
            .create(true)
            .open(path)?;
        writeln!(file, "{}{line}", if is_unended { "\n" } else { "" })
    };
    add().at(Path::new(path))
}

/// Makes an account with a home and the right to use sudo, unless it exists.
pub fn ensure_account(name: &str) -> Result<()> {
    let accounts = Accounts::load();
    if accounts.find(name).is_some() {
        return Ok(());
    }
    if !name.starts_with(char::is_alphabetic)
        || !name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
    {
        return Err(Code::InvalidArgument.because(format_args!("cannot make an account named '{name}'")));
    }
    let is_free = |id: &u32| {
        [accounts.user_name(*id), accounts.group_name(*id)].iter().all(|name| *name == id.to_string())
    };
    let id = (FIRST_USER_ID..u32::MAX).find(is_free).unwrap_or_default();
    let shell = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
    for directory in ["/etc/sudoers.d", "/home"].map(Path::new) {
        fs::create_dir_all(directory).at(directory)?;
    }
    add_line("/etc/passwd", &format!("{name}:x:{id}:{id}::/home/{name}:{shell}"), 0o644)?;
    add_line("/etc/group", &format!("{name}:x:{id}:"), 0o644)?;
    add_line("/etc/shadow", &format!("{name}:*:::::::"), 0o600)?;
    add_line(&format!("/etc/sudoers.d/{name}"), &format!("{name} ALL=(ALL:ALL) NOPASSWD: ALL"), 0o440)?;

    let made = account(name)?;
    ensure_directory(&made.home, &made)?;
    for (path, _) in Walk::below(Path::new("/etc/skel"), 1).filter(|(_, kind)| kind.is_file()) {
        let own = made.home.join(path.file_name().unwrap_or_default());
        if !own.exists() {
            fs::copy(&path, &own).and_then(|_| lchown(&own, Some(id), Some(id))).at(&own)?;
        }
    }
    lchown(&made.home, Some(id), Some(id)).at(&made.home)
}

/// Code written for E2B installs packages as `user`.
pub fn open_up() -> Result<()> {
    for top in ["/code", "/usr/local"].map(Path::new) {
        fs::create_dir_all(top).at(top)?;
        let below = Walk::below(top, u32::MAX).filter_map(|(path, kind)| kind.is_dir().then_some(path));
        for directory in below.chain([top.into()]) {
            fs::set_permissions(&directory, Permissions::from_mode(0o777)).at(&directory)?;
        }
    }
    Ok(())
}
