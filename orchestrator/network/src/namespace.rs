//! One sandbox's network namespace, made before anyone knows whose it will be.

use std::fs::File;
use std::io;
use std::net::{Ipv4Addr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};

use aenv_guest_protocol::network::{GATEWAY, GATEWAY_MAC, GUEST, PREFIX_LENGTH};
use rustix::fs::{Mode, OFlags, openat};
use rustix::mount::{FsMountFlags, FsOpenFlags, MountAttrFlags, fsconfig_create, fsmount, fsopen};
use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space};

use crate::host::{Links, nft};
use crate::netlink::conntrack::Events;
use crate::netlink::nftables::{Nftables, Ruleset};
use crate::netlink::route::{Routing, mac_of};
use crate::{Error, create_tap, failed};

const TAP: &str = "tap0";
const UPLINK: &str = "uplink";
const GATE_PORT: u16 = 1;
const GATE_BACKLOG: i32 = 1024;

/// For the network log.
const COUNT_BYTES: (&str, &str) = ("netfilter/nf_conntrack_acct", "1");
const SETTINGS: [(&str, &str); 5] = [
    ("ipv4/ip_forward", "1"),
    COUNT_BYTES,
    // A connection from before a restore must be found invalid and reset, not picked up half-way,
    ("netfilter/nf_conntrack_tcp_loose", "0"),
    // but a late segment of a live one must not.
    ("netfilter/nf_conntrack_tcp_be_liberal", "1"),
    // A closed socket that keeps writing to a dead guest would keep the namespace too.
    ("ipv4/tcp_orphan_retries", "2"),
];

/// A namespace that lets nothing out yet. Each field holds it.
pub struct Namespace {
    pub handle: File,
    pub nftables: Nftables,
    pub events: Events,
    pub dns_udp: UdpSocket,
    /// Gets all TCP that the server answers: lookups, and what goes through the gateway.
    pub gate: TcpListener,
    /// Its address on the link to the host.
    pub address: Ipv4Addr,
}

/// The rules that every namespace gets.
pub fn compile_rules() -> Result<Ruleset, Error> {
    let rules = include_str!("sandbox.nft");
    let script = format!(
        "define guest = {GUEST}\ndefine gateway = {GATEWAY}\ndefine gate_port = {GATE_PORT}\n{rules}"
    );
    in_new_namespace(|| {
        nft(&["-f", "-"], &script).map_err(failed("compile the sandboxes' firewall"))?;
        Nftables::open()
            .and_then(|mut nftables| nftables.read_ruleset())
            .map_err(failed("read the firewall back"))
    })
}

impl Namespace {
    /// Also gives its tap.
    pub fn create(rules: &Ruleset, links: &Links) -> Result<(Self, OwnedFd), Error> {
        let (mut namespace, tap, mut routing) =
            in_new_namespace(|| Self::furnish(rules).map_err(failed("set up a network namespace")))?;
        let mut connect = || -> io::Result<()> {
            let link = links.add(UPLINK, namespace.handle.as_fd())?;
            namespace.address = link.peer;
            routing.configure(UPLINK, link.peer, 31, None, (link.host, Some(mac_of(link.host))))?;
            routing.add_default_route(link.host)
        };
        connect().map_err(failed("link a network namespace to the host"))?;
        Ok((namespace, tap))
    }

    /// Enters a namespace that an earlier server made. Its rules and its policy are as they were.
    pub fn adopt(handle: OwnedFd, address: Ipv4Addr) -> Result<Self, Error> {
        let enter = || move_into_link_name_space(handle.as_fd(), Some(LinkNameSpaceType::Network));
        on_own_thread(|| {
            enter().map_err(failed("enter a sandbox's network namespace"))?;
            // An earlier release did not count.
            let counting = mount_proc().and_then(|proc| set(&proc, COUNT_BYTES));
            let namespace = counting.and_then(|()| Nftables::open()).and_then(Self::of_this_thread);
            Ok(Self { address, ..namespace.map_err(failed("serve a sandbox's network"))? })
        })
    }

    /// Does all that must be done from inside.
    fn furnish(rules: &Ruleset) -> io::Result<(Self, OwnedFd, Routing)> {
        let mut nftables = Nftables::open()?;
        nftables.load(rules)?;
        let proc = mount_proc()?;
        SETTINGS.into_iter().try_for_each(|setting| set(&proc, setting))?;
        // The rules drop IPv6 anyway, and the kernel may lack it. This spares the guest its chatter.
        let _ = set(&proc, ("ipv6/conf/default/disable_ipv6", "1"));
        let tap = create_tap(TAP)?;
        let mut routing = Routing::open()?;
        routing.configure(TAP, GATEWAY, PREFIX_LENGTH, Some(GATEWAY_MAC), (GUEST, None))?;
        Ok((Self::of_this_thread(nftables)?, tap, routing))
    }

    fn of_this_thread(nftables: Nftables) -> io::Result<Self> {
        let namespace = Self {
            handle: File::open("/proc/thread-self/ns/net")?,
            nftables,
            events: Events::subscribe()?,
            dns_udp: UdpSocket::bind((GATEWAY, 53))?,
            gate: TcpListener::bind((GATEWAY, GATE_PORT))?,
            address: Ipv4Addr::UNSPECIFIED,
        };
        namespace.dns_udp.set_nonblocking(true)?;
        namespace.gate.set_nonblocking(true)?;
        // The standard library's backlog is too short for a burst of connections.
        rustix::net::listen(&namespace.gate, GATE_BACKLOG)?;
        Ok(namespace)
    }
}

fn set(proc: &OwnedFd, (name, value): (&str, &str)) -> io::Result<()> {
    let file = openat(proc, format!("sys/net/{name}"), OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    Ok(rustix::io::write(file, value.as_bytes()).map(drop)?)
}

/// A `/proc` that goes with its descriptor. In the host's, each namespace leaves cached entries of the same names, and
/// every later look-up would compare them all.
fn mount_proc() -> io::Result<OwnedFd> {
    let context = fsopen("proc", FsOpenFlags::FSOPEN_CLOEXEC)?;
    fsconfig_create(&context)?;
    Ok(fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty())?)
}

#[allow(unsafe_code)]
fn in_new_namespace<T: Send>(work: impl FnOnce() -> Result<T, Error> + Send) -> Result<T, Error> {
    on_own_thread(|| {
        // SAFETY: the descriptor table stays shared.
        unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET) }
            .map_err(failed("make a network namespace, which needs root"))?;
        work()
    })
}

/// So that no other work can find itself in the wrong namespace.
fn on_own_thread<T: Send>(work: impl FnOnce() -> Result<T, Error> + Send) -> Result<T, Error> {
    aenv_common::on_own_thread(work).map_err(failed("start a thread"))?
}
