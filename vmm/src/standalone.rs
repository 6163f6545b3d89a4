//! Running one guest from a config file, with no server: for trying a kernel or a disk by hand.
//!
//! It opens the files that the server otherwise would, and makes the same two requests. Disk writes
//! go to memory and end with the guest.

use std::fs::File;
use std::io::Write;
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};

use aenv_vmm_protocol::{
    Backends, Boot, Descriptors, Drive, Prepare, Reply, Shape, StopReason, Upper, side_channel,
};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create};
use serde::Deserialize;

use crate::error::{Context, Error};
use crate::notice::Notices;
use crate::vm::Vm;

/// The config file, in JSON. Relative paths start from its directory.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Config {
    kernel: PathBuf,
    initramfs: Option<PathBuf>,
    #[serde(default)]
    cmdline: String,
    vcpus: u8,
    memory_mib: u32,
    /// Each disk's layers, lowest first.
    #[serde(default)]
    disks: Vec<Vec<PathBuf>>,
    /// The layer with the kernel's modules.
    modules: Option<PathBuf>,
}

fn bad_file(path: &Path, reason: impl ToString) -> Error {
    Error::Config { path: path.display().to_string(), reason: reason.to_string() }
}

/// Runs the guest until it stops. As after [`crate::serve`], the process must then end.
pub fn run(path: &Path) -> Result<(), Error> {
    let text = std::fs::read_to_string(path).map_err(|error| bad_file(path, error))?;
    let config: Config =
        serde_json::from_str(text.trim_start_matches('\u{FEFF}')).map_err(|e| bad_file(path, e))?;
    let mut fds = Descriptors::default();
    let open = |fds: &mut Descriptors, name: &Path| {
        let name = path.parent().unwrap_or(path).join(name);
        File::open(&name).map(|file| fds.add(file)).map_err(|error| bad_file(&name, error))
    };
    let mut drives = Vec::new();
    for layers in &config.disks {
        let lowers = layers.iter().map(|layer| open(&mut fds, layer)).collect::<Result<_, _>>()?;
        let writer = memfd_create("upper", MemfdFlags::CLOEXEC).context("make an upper layer")?;
        let reader =
            File::open(format!("/proc/self/fd/{}", writer.as_raw_fd())).context("make an upper layer")?;
        let upper = Upper { writer: fds.add(writer), reader: fds.add(reader) };
        drives.push(Drive { lowers, checksums: Vec::new(), upper, is_durable: false });
    }
    let modules = config.modules.map(|layer| open(&mut fds, &layer)).transpose()?;
    let boot = Boot {
        kernel: open(&mut fds, &config.kernel)?,
        initramfs: config.initramfs.map(|initramfs| open(&mut fds, &initramfs)).transpose()?,
        extra_cmdline: config.cmdline,
        cpu: None,
        pagemap: Some(open(&mut fds, "/proc/self/pagemap".as_ref())?),
        backends: Backends { drives, modules, ..Backends::default() },
    };
    let drives = u8::try_from(config.disks.len()).unwrap_or(u8::MAX);
    let (_dialer, dials) = side_channel::pair().context("make a socket pair")?;
    let prepare = Prepare {
        is_for_pool: false,
        shape: Shape { vcpus: config.vcpus, memory_bytes: u64::from(config.memory_mib) << 20, drives },
        kvm: open(&mut fds, "/dev/kvm".as_ref())?,
        userfaultfd_device: None,
        console_input: fds.add(relay_standard_input().context("connect the console")?),
        dials: fds.add(dials),
        listener: None,
        stored_fds: Default::default(),
    };
    let notices = Notices::new()?;
    let mut vm = std::mem::ManuallyDrop::new(Vm::prepare(prepare, &mut fds, &notices)?.0);
    vm.boot(boot, &mut fds)?;
    loop {
        let _ = poll(&mut [PollFd::new(&notices, PollFlags::IN)], None);
        for notice in notices.take() {
            match notice {
                Reply::Stopped(StopReason::Fault(cause)) => return Err(Error::GuestFault(cause)),
                Reply::Stopped(_) => return Ok(()),
                _ => {}
            }
        }
    }
}

/// The serial port needs a non-blocking pipe, and standard input may be a file or a shared terminal.
fn relay_standard_input() -> std::io::Result<std::io::PipeReader> {
    let (reader, mut writer) = std::io::pipe()?;
    fcntl_setfl(&reader, OFlags::NONBLOCK)?;
    std::thread::spawn(move || {
        let mut bytes = [0; 256];
        while let Ok(count @ 1..) = rustix::io::read(std::io::stdin(), &mut bytes)
            && writer.write_all(&bytes[..count]).is_ok()
        {}
    });
    Ok(reader)
}
