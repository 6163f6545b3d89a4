//! A small world in network namespaces of the test's own, with no route out of the machine.
//!
//! ```text
//! guest ── tap ══ tap ── the sandbox's namespace ── node ── world (servers and a name server)
//! ```
//!
//! A guest is a namespace whose tap is pumped to and from the sandbox's, as a VMM would.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::process::Command;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use aenv_catalog::EgressRecords;
use aenv_egress::protocol::Setup;
use aenv_network::{Config, GatewayConfig, Network, Policy, Uplink, create_tap, parse_range};
use aenv_store::{MemoryBacking, Store, StoreConfig};
use rustix::thread::{UnshareFlags, move_into_link_name_space, unshare_unsafe};
use simple_dns::rdata::RData;
use simple_dns::{CLASS, Packet, ResourceRecord};
use tokio::io::unix::AsyncFd;
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

pub const NODE: &str = "203.0.113.1";
pub const PUBLIC: &str = "203.0.113.10";
pub const OTHER: &str = "198.51.100.10";
pub const PRIVATE: [&str; 5] = ["10.1.2.3", "100.64.0.7", "169.254.7.7", "172.16.0.7", "192.168.0.7"];
pub const TIMEOUT: Duration = Duration::from_secs(20);

pub struct Space(File);

impl Space {
    fn new() -> Self {
        let make = || {
            // SAFETY: the descriptor table stays shared.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
            Self(File::open("/proc/thread-self/ns/net").unwrap())
        };
        thread::spawn(make).join().unwrap()
    }

    pub fn run<T: Send>(&self, work: impl FnOnce() -> T + Send) -> T {
        let enter = || move_into_link_name_space(self.0.as_fd(), None).map(|()| work()).unwrap();
        thread::scope(|scope| scope.spawn(enter).join().unwrap())
    }

    pub fn sh(&self, script: &str) -> String {
        let output = self.run(|| Command::new("sh").args(["-ec", script]).output().unwrap());
        assert!(output.status.success(), "{script}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn dial(&self, address: &str) -> std::io::Result<TcpStream> {
        let address = (address.parse::<Ipv4Addr>().unwrap(), 80).into();
        let stream = self.run(|| TcpStream::connect_timeout(&address, TIMEOUT))?;
        stream.set_read_timeout(Some(TIMEOUT)).map(|()| stream)
    }

    /// What the server at `address` answers, or `None` if the attempt is refused. It must not hang.
    pub fn get(&self, address: &str, host: &str) -> Option<String> {
        refused(self.dial(address).and_then(|mut stream| request(&mut stream, host)))
    }

    pub fn reaches(&self, address: &str) -> bool {
        self.get(address, address).is_some()
    }
}

pub fn request(stream: &mut TcpStream, host: &str) -> std::io::Result<String> {
    stream.write_all(format!("GET / HTTP/1.1\r\nHost: {host}\r\n\r\n").as_bytes())?;
    let mut answer = String::new();
    BufReader::new(stream).read_line(&mut answer)?;
    Ok(answer.trim().to_owned())
}

pub fn refused<T>(outcome: std::io::Result<T>) -> Option<T> {
    use std::io::ErrorKind::{TimedOut, WouldBlock};
    outcome.inspect_err(|error| assert!(!matches!(error.kind(), TimedOut | WouldBlock), "it hung")).ok()
}

pub fn eventually(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + 3 * TIMEOUT;
    while !condition() {
        assert!(Instant::now() < deadline, "timed out");
        thread::sleep(Duration::from_millis(50));
    }
}

pub fn policy(allow: &[&str], deny: &[&str]) -> Policy {
    let list = |entries: &[&str]| entries.iter().map(|entry| entry.to_string()).collect::<Vec<_>>();
    Policy::new(true, &list(allow), &list(deny), &[]).unwrap()
}

/// Answers every request with the addresses of both ends.
fn serve_http(space: &Space) {
    let listener = space.run(|| TcpListener::bind("0.0.0.0:80").unwrap());
    let answer = |mut stream: TcpStream| -> std::io::Result<()> {
        while stream.read(&mut [0; 4096])? > 0 {
            let line = format!("{} from {}\n", stream.local_addr()?.ip(), stream.peer_addr()?.ip());
            stream.write_all(line.as_bytes())?;
        }
        Ok(())
    };
    thread::spawn(move || {
        listener.incoming().flatten().for_each(|stream| drop(thread::spawn(move || answer(stream))))
    });
}

/// Knows `node.*` and `private.*`; every other name is the public server's. Records what it is asked.
fn serve_dns(socket: UdpSocket, asked: Arc<Mutex<Vec<String>>>) {
    let mut buffer = [0; 512];
    while let Ok((len, client)) = socket.recv_from(&mut buffer) {
        let mut reply = Packet::parse(&buffer[..len]).unwrap().into_reply();
        let name = reply.questions[0].qname.clone();
        asked.lock().unwrap().push(name.to_string());
        let address = match name.to_string().split('.').next() {
            Some("node") => NODE,
            Some("private") => PRIVATE[0],
            _ => PUBLIC,
        };
        let record = RData::A(address.parse::<Ipv4Addr>().unwrap().into());
        reply.answers.push(ResourceRecord::new(name, CLASS::IN, 60, record));
        socket.send_to(&reply.build_bytes_vec().unwrap(), client).unwrap();
    }
}

pub struct Rig {
    pub network: Network,
    pub node: Space,
    pub world: Space,
    pub lookups: Arc<Mutex<Vec<String>>>,
    runtime: Runtime,
    _dir: tempfile::TempDir,
}

pub struct Guest {
    pub space: Space,
    pub uplink: Uplink,
    tap: OwnedFd,
    _pumps: JoinSet<()>,
}

impl Rig {
    pub fn new(opened: &[&str], closed: &[&str]) -> Self {
        let (node, world) = (Space::new(), Space::new());
        let world_path = format!("/proc/{}/fd/{}", std::process::id(), world.0.as_raw_fd());
        node.sh(&format!(
            "ip -batch - <<END\nlink set lo up\nlink add out type veth peer name in netns {world_path}\n\
             address add {NODE}/24 dev out\nlink set out up\nroute add default via {PUBLIC}\nEND"
        ));
        let addresses: String =
            PRIVATE.iter().chain([&OTHER]).map(|ip| format!("address add {ip} dev in\n")).collect();
        world.sh(&format!(
            "ip -batch - <<END\naddress add {PUBLIC}/24 dev in\n{addresses}link set in up\nroute add default via {NODE}\nEND"
        ));
        serve_http(&world);
        serve_http(&node);
        let lookups = Arc::default();
        let (socket, asked) = (node.run(|| UdpSocket::bind("127.0.0.1:53").unwrap()), Arc::clone(&lookups));
        thread::spawn(move || serve_dns(socket, asked));

        let ranges = |texts: &[&str]| texts.iter().map(|text| parse_range(text).unwrap()).collect();
        let dir = tempfile::tempdir().unwrap();
        let setup = Setup {
            dir: dir.path().join("packages"),
            cache_bytes: 0,
            keep_free_bytes: 0,
            extra_roots: String::new(),
            timeout: TIMEOUT,
        };
        let store = StoreConfig {
            dir: dir.path().join("store"),
            memory_backing: MemoryBacking::Files,
            storage_binary: "".into(),
        };
        let records = EgressRecords::new(dir.path(), Store::open_unswept(store, None).unwrap(), &[], false);
        let config = Config {
            gateway: GatewayConfig {
                program: "aenv-server".into(),
                setup,
                package_hosts: Vec::new(),
                endpoint: None,
            },
            node: 7,
            opened: ranges(opened),
            closed: ranges(closed),
            link_range: parse_range("10.213.0.0/16").unwrap(),
            dns_servers: vec!["127.0.0.1:53".parse().unwrap()],
        };
        // The test's own thread is the node from here on, and so is every thread that it starts.
        move_into_link_name_space(node.0.as_fd(), None).unwrap();
        Self {
            network: Network::start(config, records).unwrap(),
            _dir: dir,
            node,
            world,
            lookups,
            runtime: Runtime::new().unwrap(),
        }
    }

    pub fn guest(&self, policy: &Policy) -> Guest {
        let space = Space::new();
        let tap = space.run(|| create_tap("eth0").unwrap());
        space.sh("ip -batch - <<END\naddress add 169.254.0.21/30 dev eth0\nlink set eth0 up\nroute add default via 169.254.0.22\nEND");
        self.plug(space, tap, policy)
    }

    /// Moves a guest to a new network, as a resume or a fork does.
    pub fn restore(&self, guest: Guest) -> Guest {
        let Guest { space, tap, uplink, _pumps: mut pumps } = guest;
        self.runtime.block_on(pumps.shutdown());
        drop(uplink);
        self.plug(space, tap, &Policy::default())
    }

    fn plug(&self, space: Space, tap: OwnedFd, policy: &Policy) -> Guest {
        let (uplink, other) = self.runtime.block_on(self.network.connect(policy, Arc::default())).unwrap();
        let mut pumps = JoinSet::new();
        for (from, to) in [(&tap, &other), (&other, &tap)] {
            pumps.spawn_on(pump(from.try_clone().unwrap(), to.try_clone().unwrap()), self.runtime.handle());
        }
        Guest { space, uplink, tap, _pumps: pumps }
    }
}

async fn pump(from: OwnedFd, to: OwnedFd) {
    // SAFETY: the descriptor is owned, and is not replaced.
    let from = unsafe { AsyncFd::register(from) }.unwrap();
    let mut frame = vec![0; 1 << 16];
    let readable = tokio::io::Interest::READABLE;
    while let Ok(len) = from.async_io(readable, |from| Ok(rustix::io::read(from, &mut frame[..])?)).await {
        let _ = rustix::io::write(&to, &frame[..len]);
    }
}
