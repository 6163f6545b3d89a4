//! The emulated node: a machine with KVM and ublk, for hosts that cannot virtualize.
//!
//! QEMU's TCG emulates AMD's SVM, so the server inside runs unchanged. The machine's root is thrown
//! away at each stop; its data lives on a disk of its own. All traffic into it shares one virtio serial
//! port ([`link`]), since QEMU's own port forwarding drops bursts of connections.

pub(crate) mod agent;
pub(crate) mod boot;
mod link;
mod serial;
pub(crate) mod shell;

use std::ffi::OsString;
use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::Duration;

use rustix::io::FdFlags;
use serde::{Deserialize, Serialize};
use tokio::net::{TcpListener, UnixListener, UnixStream};
use tokio::process::{Child, Command};
use tokio::task::JoinSet;

use self::link::{Service, Tunnel};
use crate::error::{Context, Error, Result};
use crate::images::{GuestImages, NodeImages};
use crate::{DataDir, programs};

pub(crate) const SERVER: &str = "/opt/aenv/bin/aenv-server";
pub(crate) const DATA_DIR: &str = "/var/lib/aenv";
/// With these two features Linux copies and clears pages by `rep movsb`, which QEMU runs a byte at a time.
const CPU: &str = "max,-erms,-fsrm";
/// QEMU walks the page tables in software, so a fifth level slows every guest.
const CMDLINE: &str =
    "console=ttyS0 quiet mitigations=off init_on_alloc=0 no5lvl panic=-1 no_timer_check tsc=reliable";
/// The file is sparse.
const DATA_DISK_SIZE: &str = "128G";
const BOOT_TIMEOUT: Duration = Duration::from_secs(300);
const POWER_OFF_TIMEOUT: Duration = Duration::from_secs(120);
/// The node's clock stands still while this machine sleeps.
const CLOCK_INTERVAL: Duration = Duration::from_secs(20);
const ACCEPT_BACKLOG: i32 = 4096;
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Settings {
    pub images: NodeImages,
    /// Sandboxes' kernel is the user's, not the one on the images disk.
    pub own_kernel: bool,
    pub memory_mib: u32,
    pub offline: bool,
}

impl Settings {
    pub fn guest_images_inside(&self) -> GuestImages {
        GuestImages {
            kernel: if self.own_kernel { boot::OWN_KERNEL } else { "/opt/aenv/images/vmlinux" }.into(),
            initramfs: boot::GUEST_INITRAMFS.into(),
            modules: (!self.own_kernel).then(|| "/opt/aenv/images/modules.layer".into()),
            base_disk: "/opt/aenv/images/base.layer".into(),
        }
    }
}

/// A running QEMU. The machine powers off by itself once our end of the serial port closes.
pub(crate) struct Emulator {
    qemu: Child,
    directory: DataDir,
    port: Option<UnixStream>,
    /// The link and all that feeds it.
    tasks: JoinSet<()>,
}

impl Emulator {
    /// A node that is exposed also gets what its peers send to `front` by UDP.
    pub fn start(
        directory: &DataDir,
        settings: &Settings,
        guest: &GuestImages,
        front: (Ipv4Addr, u16),
    ) -> Result<Self> {
        let network = match front {
            _ if settings.offline => "user,id=net,restrict=on".into(),
            (Ipv4Addr::UNSPECIFIED, port) => format!("user,id=net,hostfwd=udp::{port}-:{port}"),
            _ => "user,id=net".into(),
        };
        create_data_disk(directory)?;
        let initramfs = boot::initramfs(settings, guest)?;
        let (port, qemu_end) = std::os::unix::net::UnixStream::pair().context("create a socket pair")?;
        let qemu_end = OwnedFd::from(qemu_end);
        for inherited in [&initramfs, &qemu_end] {
            rustix::io::fcntl_setfd(inherited, FdFlags::empty()).context("share a descriptor with QEMU")?;
        }
        let mut qemu = Command::new("qemu-system-x86_64");
        // With two emulated CPUs, about one restored guest in 40 crashes.
        qemu.args(["-accel", "tcg,tb-size=1024", "-cpu", CPU, "-smp", "1", "-machine", "q35,sata=off"])
            .args(["-m", &format!("{}M", settings.memory_mib)])
            .args(["-nodefaults", "-display", "none", "-no-reboot", "-serial", "stdio"])
            .arg("-kernel")
            .arg(&settings.images.kernel)
            .args(["-initrd", &format!("/proc/self/fd/{}", initramfs.as_raw_fd())])
            .args(["-append", CMDLINE])
            .args(drive(&settings.images.root_disk, "snapshot=on"))
            .args(drive(&settings.images.images_disk, "readonly=on"))
            .args(drive(&directory.data_disk(), "discard=unmap"))
            .args(["-netdev", &network])
            .args(["-device", "virtio-net-pci,netdev=net,romfile=", "-device", "virtio-rng-pci"])
            .args(["-device", "virtio-serial-pci,max_ports=2", "-device", "virtserialport,chardev=link"])
            .args(["-chardev", &format!("socket,id=link,fd={}", qemu_end.as_raw_fd())])
            // Where QEMU keeps what is written to the root.
            .env("TMPDIR", directory.path())
            .stdin(File::open("/dev/null").context("open /dev/null")?)
            .stdout(std::io::stderr());
        let port = port.set_nonblocking(true).and_then(|()| UnixStream::from_std(port));
        Ok(Self {
            port: Some(port.context("watch the serial port")?),
            qemu: qemu.spawn().context("start QEMU")?,
            directory: directory.clone(),
            tasks: JoinSet::new(),
        })
    }

    /// Waits for the machine to boot, then serves its shell and forwards `listeners` to the same ports in it.
    pub async fn connect(&mut self, listeners: [std::net::TcpListener; 2]) -> Result<()> {
        let Some(port) = self.port.take() else { return Ok(()) };
        let (link, driver) = Tunnel::over(port).await.context("reach the emulated node")?;
        self.tasks.spawn(driver);
        let first_answer = async {
            let answer = tokio::time::timeout(BOOT_TIMEOUT, link.set_clock()).await;
            answer.context("boot the emulated node")?.context("boot the emulated node")
        };
        self.while_alive(first_answer).await?;

        let shells = self.directory.with_socket_path(|path| {
            // The last run's socket may still be there.
            let _ = fs::remove_file(path);
            let listener = UnixListener::bind(path)?;
            fs::set_permissions(path, fs::Permissions::from_mode(0o600)).map(|()| listener)
        })?;
        self.tasks.spawn(forward_shells(shells, link.clone()));
        for listener in listeners {
            rustix::net::listen(&listener, ACCEPT_BACKLOG).context("deepen the backlog")?;
            let port = listener.local_addr().context("read a listener's address")?.port();
            let listener = listener.set_nonblocking(true).and_then(|()| TcpListener::from_std(listener));
            self.tasks.spawn(forward_port(listener.context("listen for clients")?, port, link.clone()));
        }
        self.tasks.spawn(async move {
            while link.set_clock().await.is_ok() {
                tokio::time::sleep(CLOCK_INTERVAL).await;
            }
        });
        Ok(())
    }

    /// Does `work`, unless the machine dies first.
    pub async fn while_alive(&mut self, work: impl Future<Output = Result<()>>) -> Result<()> {
        tokio::select! {
            outcome = work => outcome,
            status = self.qemu.wait() => Err(Error::Ended("QEMU", status.context("wait for QEMU")?.to_string())),
        }
    }

    pub async fn power_off(mut self) -> Result<()> {
        self.port = None;
        self.tasks.shutdown().await;
        let waited = tokio::time::timeout(POWER_OFF_TIMEOUT, self.qemu.wait()).await;
        if waited.is_err() {
            self.qemu.kill().await.context("kill QEMU")?;
        }
        waited.context("power the emulated node off")?.map(drop).context("wait for QEMU")
    }
}

fn drive(file: &Path, options: &str) -> [OsString; 2] {
    let mut value = format!("if=virtio,format=raw,{options},file=").into_bytes();
    for &byte in file.as_os_str().as_encoded_bytes() {
        // QEMU reads a doubled comma as part of the value.
        value.extend(std::iter::repeat_n(byte, if byte == b',' { 2 } else { 1 }));
    }
    ["-drive".into(), OsString::from_vec(value)]
}

fn create_data_disk(directory: &DataDir) -> Result<()> {
    let disk = directory.data_disk();
    if disk.exists() {
        return Ok(());
    }
    let partial = tempfile::NamedTempFile::new_in(directory.path()).context("create the node's disk")?;
    let options = "lazy_itable_init=1,lazy_journal_init=1,root_owner=0:0";
    programs::run("mke2fs", &[&"-qtext4", &"-m0", &"-E", &options, &partial.path(), &DATA_DISK_SIZE])?;
    partial.persist(disk).map(drop).context("name the node's disk")
}

async fn forward_shells(listener: UnixListener, link: Tunnel) {
    loop {
        match listener.accept().await {
            Ok((client, _)) => drop(tokio::spawn(link.clone().forward(Service::Shell, client))),
            Err(_) => tokio::time::sleep(ACCEPT_RETRY_DELAY).await,
        }
    }
}

async fn forward_port(listener: TcpListener, port: u16, link: Tunnel) {
    loop {
        match listener.accept().await.and_then(|(client, _)| client.set_nodelay(true).map(|()| client)) {
            Ok(client) => drop(tokio::spawn(link.clone().forward(Service::Tcp(port), client))),
            Err(_) => tokio::time::sleep(ACCEPT_RETRY_DELAY).await,
        }
    }
}
