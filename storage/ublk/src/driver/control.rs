//! Adding, starting, recovering and deleting devices, through `/dev/ublk-control`.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsRawFd;

use io_uring::{IoUring, opcode, squeue, types};

use super::{QUEUE_DEPTH, read_op, read_write_op, retry_interrupted};

const COMMAND_BYTES: usize = 32;
const GET_DEV_INFO: u32 = read_op(0x02, COMMAND_BYTES);
const ADD_DEV: u32 = read_write_op(0x04, COMMAND_BYTES);
const DEL_DEV: u32 = read_write_op(0x05, COMMAND_BYTES);
const START_DEV: u32 = read_write_op(0x06, COMMAND_BYTES);
const STOP_DEV: u32 = read_write_op(0x07, COMMAND_BYTES);
const SET_PARAMS: u32 = read_write_op(0x08, COMMAND_BYTES);
const START_USER_RECOVERY: u32 = read_write_op(0x10, COMMAND_BYTES);
const END_USER_RECOVERY: u32 = read_write_op(0x11, COMMAND_BYTES);
const DEL_DEV_ASYNC: u32 = read_op(0x14, COMMAND_BYTES);

const F_USER_RECOVERY: u64 = 1 << 3;
const F_USER_RECOVERY_REISSUE: u64 = 1 << 4;
const F_CMD_IOCTL_ENCODE: u64 = 1 << 6;
/// Data is written to the character device, so a queue needs one buffer, not one for each request.
const F_USER_COPY: u64 = 1 << 7;
const PARAM_TYPE_BASIC: u32 = 1;
const ATTR_READ_ONLY: u32 = 1;
const STATE_DEAD: u16 = 0;
const MAX_REQUEST_BYTES: u32 = 1 << 20;

/// A `repr(C)` structure of integers without padding, which the kernel may read and overwrite.
trait Argument {}
impl Argument for () {}
impl Argument for DeviceInfo {}
impl Argument for Params {}

/// `struct ublksrv_ctrl_dev_info`.
#[repr(C)]
#[derive(Default)]
pub struct DeviceInfo {
    queues: u16,
    queue_depth: u16,
    state: u16,
    pad0: u16,
    max_request_bytes: u32,
    pub id: u32,
    pid: i32,
    pad1: u32,
    flags: u64,
    /// Kept by the kernel for the server's own use.
    pub token: u64,
    rest: [u64; 3],
}

impl DeviceInfo {
    /// Whether it has been started, and not stopped since.
    pub fn is_started(&self) -> bool {
        self.state != STATE_DEAD
    }
}

/// `struct ublk_params`, up to the end of its basic part.
#[repr(C)]
struct Params {
    len: u32,
    types: u32,
    attributes: u32,
    /// Logical and physical block, optimal and least I/O.
    size_shifts: [u8; 4],
    max_sectors: u32,
    chunk_sectors: u32,
    sectors: u64,
    virt_boundary_mask: u64,
}

/// Whether this process can make ublk devices, and if not, why.
pub fn probe() -> io::Result<()> {
    Control::open().map(drop)
}

/// Runs one command at a time.
pub struct Control {
    ring: IoUring<squeue::Entry128>,
    file: File,
}

impl Control {
    pub fn open() -> io::Result<Self> {
        let file = File::options().read(true).write(true).open("/dev/ublk-control")?;
        Ok(Self { ring: IoUring::builder().build(2)?, file })
    }

    /// Every ublk device of the host, whoever owns it.
    pub fn list(&mut self) -> io::Result<Vec<DeviceInfo>> {
        let ids = fs::read_dir("/sys/class/ublk-char")?
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.strip_prefix("ublkc")?.parse().ok());
        let info = |id| {
            let mut info = DeviceInfo::default();
            self.run(GET_DEV_INFO, id, &mut info, 0).ok().map(|()| info)
        };
        Ok(ids.filter_map(info).collect())
    }

    /// Adds a device with one queue, and gives its number.
    pub fn add(&mut self, token: u64) -> io::Result<u32> {
        let mut info = DeviceInfo {
            queues: 1,
            queue_depth: QUEUE_DEPTH,
            max_request_bytes: MAX_REQUEST_BYTES,
            id: u32::MAX,
            flags: F_USER_RECOVERY | F_USER_RECOVERY_REISSUE | F_CMD_IOCTL_ENCODE | F_USER_COPY,
            token,
            ..DeviceInfo::default()
        };
        self.run(ADD_DEV, u32::MAX, &mut info, 0).map_err(|error| match error.raw_os_error() {
            Some(libc::EACCES) => {
                io::Error::other("the host has as many ublk devices as ublk_drv's ublks_max allows")
            }
            _ => error,
        })?;
        Ok(info.id)
    }

    pub fn set_size(&mut self, id: u32, bytes: u64) -> io::Result<()> {
        let mut params = Params {
            len: size_of::<Params>() as u32,
            types: PARAM_TYPE_BASIC,
            attributes: ATTR_READ_ONLY,
            size_shifts: [9, 12, 12, 12],
            max_sectors: MAX_REQUEST_BYTES / 512,
            chunk_sectors: 0,
            sectors: bytes.div_ceil(512),
            virt_boundary_mask: 0,
        };
        self.run(SET_PARAMS, id, &mut params, 0)
    }

    /// Makes the block device appear, once its queue is being served.
    pub fn start(&mut self, id: u32) -> io::Result<()> {
        self.run(START_DEV, id, &mut (), std::process::id().into())
    }

    /// Fails with `EBUSY` until the kernel has noticed the former server's death.
    pub fn begin_recovery(&mut self, id: u32) -> io::Result<()> {
        match self.run(START_USER_RECOVERY, id, &mut (), 0) {
            // A predecessor died after this step, which the kernel does not take twice.
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => Ok(()),
            outcome => outcome,
        }
    }

    /// Lets the reads that were held back go on, once the queue is being served.
    pub fn end_recovery(&mut self, id: u32) -> io::Result<()> {
        self.run(END_USER_RECOVERY, id, &mut (), std::process::id().into())
    }

    /// Removes the block device, and ends its queue.
    pub fn stop(&mut self, id: u32) -> io::Result<()> {
        self.run(STOP_DEV, id, &mut (), 0)
    }

    /// Its number is not given out again until its last user has closed it.
    pub fn delete(&mut self, id: u32) -> io::Result<()> {
        // Older kernels have only the command that waits for that.
        self.run(DEL_DEV_ASYNC, id, &mut (), 0).or_else(|_| self.run(DEL_DEV, id, &mut (), 0))
    }

    fn run<T: Argument>(&mut self, op: u32, id: u32, argument: &mut T, data: u64) -> io::Result<()> {
        // `struct ublksrv_ctrl_cmd`; the queue's number is -1.
        let mut command = [0; 80];
        command[0..4].copy_from_slice(&id.to_ne_bytes());
        command[4..6].fill(0xFF);
        if size_of::<T>() > 0 {
            command[6..8].copy_from_slice(&(size_of::<T>() as u16).to_ne_bytes());
            command[8..16].copy_from_slice(&(std::ptr::from_mut(argument) as u64).to_ne_bytes());
        }
        command[16..24].copy_from_slice(&data.to_ne_bytes());
        let entry = opcode::UringCmd80::new(types::Fd(self.file.as_raw_fd()), op).cmd(command).build();
        // SAFETY: `argument` is valid for any bytes, and stays borrowed until the command completes below.
        unsafe { self.ring.submission().push(&entry) }.map_err(io::Error::other)?;
        loop {
            if let Err(error) = retry_interrupted(|| self.ring.submit_and_wait(1)) {
                // Returning would leave the kernel with a pointer to `argument`.
                eprintln!("aenv-storage: cannot wait for a ublk command: {error}");
                std::process::abort();
            }
            match self.ring.completion().next().map(|completion| completion.result()) {
                Some(0..) => return Ok(()),
                Some(errno) => return Err(io::Error::from_raw_os_error(-errno)),
                None => {}
            }
        }
    }
}
