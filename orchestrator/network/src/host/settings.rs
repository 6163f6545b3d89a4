//! The host's settings that would break sandboxes' links, or bound their connections, as distributions leave them.

use std::path::Path;
use std::{fs, io};

use super::{LINK_PREFIX, run};

const TRACKED_CONNECTIONS: &str = "/proc/sys/net/netfilter/nf_conntrack_max";
/// An entry takes 320 bytes while it is used, and stays for two minutes after its connection.
const ENOUGH_CONNECTIONS: u32 = 1 << 20;
const NETWORKD_RULE: &str = "/run/systemd/network/05-aenv.network";

/// Comes after the node's rules, which load connection tracking, and before its first link.
pub fn adjust() {
    let is_low = |limit: String| limit.trim().parse().is_ok_and(|limit: u32| limit < ENOUGH_CONNECTIONS);
    // Only the host's own namespace may.
    if fs::read_to_string(TRACKED_CONNECTIONS).is_ok_and(is_low)
        && fs::write(TRACKED_CONNECTIONS, ENOUGH_CONNECTIONS.to_string()).is_ok()
    {
        tracing::info!("raised net.netfilter.nf_conntrack_max to {ENOUGH_CONNECTIONS}");
    }
    if let Err(error) = keep_networkd_away() {
        tracing::warn!("cannot tell systemd-networkd to leave sandboxes' links alone: {error}");
    }
}

/// A rule for every Ethernet link, as cloud images have, would take a link's address away and ask for one by DHCP.
fn keep_networkd_away() -> io::Result<()> {
    let rule = format!("[Match]\nName={LINK_PREFIX}*\nKind=veth\n\n[Link]\nUnmanaged=yes\n");
    if !Path::new("/run/systemd/netif/state").exists()
        || fs::read_to_string(NETWORKD_RULE).is_ok_and(|old| old == rule)
    {
        return Ok(());
    }
    fs::create_dir_all("/run/systemd/network")?;
    fs::write(NETWORKD_RULE, rule)?;
    // It reads its rules as a user of its own.
    fs::set_permissions(NETWORKD_RULE, std::os::unix::fs::PermissionsExt::from_mode(0o644))?;
    run("networkctl", &["reload"], "").map(drop)
}
