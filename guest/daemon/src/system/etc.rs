//! The files in `/etc` that an image leaves to whoever runs it.
//!
//! Each is written only if it is not right yet, and a failure is only logged: a guest with a full disk must
//! still boot.

use std::fs;
use std::os::unix::fs::symlink;

use aenv_guest_protocol::network::GATEWAY;
use rustix::rand::GetRandomFlags;

pub const HOSTNAME: &str = "sandbox";

/// What resolving names takes.
pub fn supply_resolver(has_network: bool) {
    replace("/etc/hosts", &completed_hosts(&fs::read_to_string("/etc/hosts").unwrap_or_default()));
    if has_network {
        replace("/etc/resolv.conf", &format!("nameserver {GATEWAY}\n"));
    }
}

/// What tells this machine from others, and so does not belong in a build's layers.
pub fn supply_identity() {
    replace("/etc/hostname", &format!("{HOSTNAME}\n"));
    let has_id = fs::read_to_string("/etc/machine-id")
        .is_ok_and(|id| id.trim().len() == 32 && u128::from_str_radix(id.trim(), 16).is_ok());
    let mut random = [0; 16];
    if !has_id && rustix::rand::getrandom(&mut random, GetRandomFlags::empty()).is_ok() {
        replace("/etc/machine-id", &format!("{:032x}\n", u128::from_ne_bytes(random)));
    }
    // This fails if the image has one.
    let _ = symlink("/proc/mounts", "/etc/mtab");
}

/// The image's entries stay, and those that it lacks are added.
fn completed_hosts(present: &str) -> String {
    let has = |name: &str| {
        let entries = present.lines().filter_map(|line| line.split('#').next());
        entries.flat_map(|entry| entry.split_whitespace().skip(1)).any(|known| known == name)
    };
    let mut hosts = present.to_owned();
    for (name, lines) in [
        ("localhost", "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n".to_owned()),
        (HOSTNAME, format!("127.0.0.1\t{HOSTNAME}\n")),
    ] {
        if !has(name) {
            let separator = if hosts.is_empty() || hosts.ends_with('\n') { "" } else { "\n" };
            hosts.extend([separator, &lines]);
        }
    }
    hosts
}

/// Images bring their builder's file, or a link to one that no service here writes.
fn replace(path: &str, contents: &str) {
    if fs::read(path).is_ok_and(|present| present == contents.as_bytes()) {
        return;
    }
    // The old file stays if there is no room for the new one.
    let draft = format!("{path}.aenv");
    let write = || fs::create_dir_all("/etc").and(fs::write(&draft, contents));
    if let Err(error) = write().and_then(|()| fs::rename(&draft, path)) {
        let _ = fs::remove_file(draft);
        eprintln!("aenv-guest: cannot write {path}: {error}");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn hosts_keeps_its_entries_and_gains_the_missing_ones_once() {
        let completed = completed_hosts("127.0.0.1 localhost # sandbox\r\n10.0.0.1 db");
        assert_eq!(completed, "127.0.0.1 localhost # sandbox\r\n10.0.0.1 db\n127.0.0.1\tsandbox\n");
        assert_eq!(completed_hosts(&completed), completed);
        assert!(completed_hosts("").starts_with("127.0.0.1\tlocalhost\n::1\tlocalhost"));
    }
}
