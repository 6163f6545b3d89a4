//! What the server and the guest daemon say to each other over vsock.
//!
//! A daemon lives on inside every snapshot that was taken of it, so a server must keep speaking to
//! old ones: ports and fields are never removed or renamed, and a new field has a default.

pub mod boot;
pub mod build;
pub mod connect;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// The version of this protocol, which the daemon reports in [`Reply::Ready`]. From 2 on it knows
/// [`Request::ReleaseDrives`], from 3 on [`Mount::untrusted`], and from 4 on [`Request::Trust`].
pub const VERSION: u32 = 4;

/// The envd version that the SDKs are told; it unlocks every feature that they gate.
pub const ENVD_VERSION: &str = "0.6.13";

/// The guest's port for envd's HTTP/1.1 protocol, on vsock and on its loopback.
pub const ENVD_PORT: u32 = 49983;

/// The guest's vsock port for one [`Request`] and its [`Reply`], each a line of JSON.
pub const CONTROL_PORT: u32 = 1;

/// The guest's vsock port for reaching a TCP port inside it.
///
/// The host sends the port as two big-endian bytes. The daemon answers [`TUNNEL_OPEN`] and relays
/// from then on, or answers [`TUNNEL_REFUSED`] and closes.
pub const TUNNEL_PORT: u32 = 2;
/// The tunnel is connected.
pub const TUNNEL_OPEN: u8 = 0;
/// Nothing listens on the tunnel's port.
pub const TUNNEL_REFUSED: u8 = 1;

/// The host's vsock port that the daemon dials once after a cold boot, when all its ports listen.
/// The attempt is the signal: the VMM refuses the connection.
pub const BOOTED_PORT: u32 = 1;

/// The longest line that either side accepts on [`CONTROL_PORT`].
pub const MAX_LINE_BYTES: usize = 4 << 20;

/// What the server asks of the daemon.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(tag = "request", rename_all = "snake_case")]
pub enum Request {
    /// Sent after every boot and restore, before any client's request. Answered by [`Reply::Ready`].
    Init(Init),
    /// Write all cached file data to the disks, so that a capture of them can be read by itself.
    Sync,
    /// The same for the disks after the root alone.
    SyncDrives,
    /// Let go of these disks after the root, whose contents are about to be replaced. Files that are open on
    /// them fail from now on. Commands stand still until the next [`Init`], which mounts the disks again.
    ReleaseDrives {
        /// Their places in [`Init::mounts`].
        positions: Vec<usize>,
    },
    /// Have programs and containers trust a certificate authority, in place of an earlier one of the node's.
    Trust {
        /// Its certificate, as PEM. With none, the disk is left as if there had never been one.
        authority: Option<String>,
        /// The usual authorities, as PEM. An image that has none asks for them by [`Reply::NeedsRoots`].
        roots: Option<String>,
    },
}

/// Where one of the disks after the root appears. It holds an ext4 file system.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Mount {
    /// An absolute path, which is made if it is missing.
    pub path: String,
    /// Whether it is mounted read-only.
    pub read_only: bool,
    /// The disk's directory that appears there, in place of its root.
    pub sub_path: Option<String>,
    /// Set for a disk that another sandbox wrote.
    pub untrusted: Option<Untrusted>,
}

/// How to mount a disk that may be hostile. Its devices and set-ID bits never work, and its damage causes no panic.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Untrusted {
    /// Whether its symbolic links work. They can then lead to the files of the guest that mounts it.
    pub follows_links: bool,
}

/// The body of `POST /snapshot/diff`, which compares the first disk after the root with the second, older one.
#[derive(Debug, Serialize, Deserialize)]
pub struct DiffRequest {
    /// The bytes outside of which the disks are the same, if that is known.
    pub changed: Option<Vec<std::ops::Range<u64>>>,
}

/// Who the guest is from now on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Init {
    /// The value of `E2B_SANDBOX_ID`.
    pub sandbox_id: String,
    /// The value of `E2B_TEMPLATE_ID`.
    pub template_id: String,
    /// What `X-Access-Token` must be; with none, envd is open.
    pub access_token: Option<String>,
    /// The sandbox's variables; they replace those of the previous `Init`.
    pub env: BTreeMap<String, String>,
    /// The account for requests that name none; `user` if absent, or root where that does not exist.
    pub default_user: Option<String>,
    /// The directory for requests that name none; the account's home if absent.
    pub default_workdir: Option<String>,
    /// The host's clock, in nanoseconds since the Unix epoch.
    pub unix_time_ns: u64,
    /// Fresh bytes with which to reseed the kernel's random generator.
    pub entropy: [u8; 32],
    /// One for each disk after the root. Those that an earlier `Init` mounted stay as they are.
    pub mounts: Vec<Mount>,
}

/// The daemon's answer. It comes from the guest, so the server does not trust it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "reply", rename_all = "snake_case")]
pub enum Reply {
    /// The guest has taken on its identity and serves clients.
    Ready {
        /// The daemon's [`VERSION`].
        version: u32,
    },
    /// The request was carried out.
    Done,
    /// Nothing was done, since [`Request::Trust`] came without roots and the image has none.
    NeedsRoots,
    /// The request failed.
    Failed {
        /// Why.
        message: String,
    },
}

/// The addresses on a guest's `eth0`. All guests have the same ones, so a fork needs no reconfiguring.
pub mod network {
    use std::net::Ipv4Addr;

    /// The guest's own address.
    pub const GUEST: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 21);
    /// The host's end of the link: the guest's default route and its name server.
    pub const GATEWAY: Ipv4Addr = Ipv4Addr::new(169, 254, 0, 22);
    /// The length of the link's prefix.
    pub const PREFIX_LENGTH: u8 = 30;
    /// The hardware address of the host's end. A restored guest still has it in its ARP cache.
    pub const GATEWAY_MAC: [u8; 6] = [0x02, 0xae, 0, 0, 0, 0x01];
}

/// The `status` of a process that a signal ended, in envd's words. Signals have Linux's numbers.
pub mod signal_status {
    const NAMES: [(i32, &str); 11] = [
        (1, "hangup"),
        (2, "interrupt"),
        (3, "quit"),
        (4, "illegal instruction"),
        (6, "aborted"),
        (7, "bus error"),
        (8, "floating point exception"),
        (9, "killed"),
        (11, "segmentation fault"),
        (13, "broken pipe"),
        (15, "terminated"),
    ];

    /// The status for `signal`.
    pub fn describe(signal: i32) -> String {
        match NAMES.iter().find(|(number, _)| *number == signal) {
            Some((_, name)) => format!("signal: {name}"),
            None => format!("signal: signal {signal}"),
        }
    }

    /// The signal that `status` describes.
    pub fn parse(status: &str) -> Option<i32> {
        (1..=64).find(|signal| describe(*signal) == status)
    }
}
