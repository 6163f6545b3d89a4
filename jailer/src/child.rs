//! What a new process does before it becomes the VMM.
//!
//! It runs on the parent's memory beside the parent's other threads, so it only makes system calls: it
//! must not allocate, lock or panic, nor use libc's `setuid`, which would signal those threads.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::convert::Infallible;
use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::ptr::null;

use rustix::io::Errno;
use rustix::process::{Gid, Resource, Rlimit, Uid, setrlimit, setsid};
use rustix::thread::{self, CapabilitySet, CapabilitySets, LinkNameSpaceType, UnshareFlags};

use crate::FIRST_UID;

type Failure = (&'static str, Errno);

pub struct Plan<'a> {
    /// The program is named within its directory, which the jail need not be able to reach.
    pub dir: BorrowedFd<'a>,
    pub program: &'a CStr,
    pub stdio: [BorrowedFd<'a>; 3],
    pub jail: Option<Jail<'a>>,
    /// The child's PID on the host, which the kernel writes before the child runs.
    pub pid: Cell<i32>,
    pub failure: Cell<Option<Failure>>,
}

pub struct Jail<'a> {
    pub empty_namespace: BorrowedFd<'a>,
    /// The `tasks` files of version 1 cgroups, which cannot be cloned into.
    pub cgroups: &'a [BorrowedFd<'a>],
}

pub extern "C" fn run(plan: &Plan<'_>) -> ! {
    let Err(failure) = become_program(plan);
    plan.failure.set(Some(failure));
    // SAFETY: `_exit` takes no pointers, and runs none of the parent's handlers.
    unsafe { libc::_exit(127) }
}

fn step<T>(action: &'static str, result: Result<T, Errno>) -> Result<T, Failure> {
    result.map_err(|errno| (action, errno))
}

/// The outcome of a libc call. `errno` is that of the parent's thread, which is asleep.
fn checked(result: impl Into<i64>) -> Result<i32, Errno> {
    match result.into() {
        -1 => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
        value => Ok(value as i32),
    }
}

fn become_program(plan: &Plan<'_>) -> Result<Infallible, Failure> {
    step("take its own descriptors", unshare_descriptors(plan))?;
    // Away from the terminal and its Ctrl-C.
    step("start a session", setsid())?;
    if let Some(jail) = &plan.jail {
        isolate(jail)?;
        drop_privileges(FIRST_UID + plan.pid.get() as u32)?;
    }
    step("hand over descriptors", keep_only(plan.stdio))?;
    let (arguments, environment) = ([plan.program.as_ptr(), null()], [null::<libc::c_char>()]);
    // SAFETY: the name is a C string, and both arrays are of C strings and end in null.
    let result = unsafe {
        libc::syscall(libc::SYS_execveat, plan.dir.as_raw_fd(), arguments[0], &arguments, &environment, 0)
    };
    Err(match checked(result) {
        Err(Errno::NOENT) if plan.jail.is_some() => {
            ("run it (it must exist, and be linked statically)", Errno::NOENT)
        }
        result => ("run it", result.err().unwrap_or(Errno::IO)),
    })
}

/// Until this it shares its parent's table. It copies only the part that it needs.
fn unshare_descriptors(plan: &Plan<'_>) -> Result<(), Errno> {
    let of_jail = plan.jail.iter().flat_map(|jail| jail.cgroups.iter().chain([&jail.empty_namespace]));
    let highest = of_jail.chain(&plan.stdio).map(AsRawFd::as_raw_fd).fold(plan.dir.as_raw_fd(), i32::max);
    // SAFETY: this takes no pointers, and closes descriptors only in the copy.
    checked(unsafe { libc::syscall(libc::SYS_close_range, highest + 1, u32::MAX, libc::CLOSE_RANGE_UNSHARE) })
        .map(drop)
}

fn isolate(jail: &Jail<'_>) -> Result<(), Failure> {
    for tasks in jail.cgroups {
        // A thread that moves only itself takes no global lock.
        step("enter its cgroup", rustix::io::write(tasks, b"0"))?;
    }
    let mounts = Some(LinkNameSpaceType::Mount);
    step("enter the empty root", thread::move_into_link_name_space(jail.empty_namespace, mounts))?;
    // SAFETY: neither flag touches the descriptor table.
    step("make its namespaces", unsafe {
        thread::unshare_unsafe(UnshareFlags::NEWNS | UnshareFlags::NEWCGROUP)
    })?;
    step("set its host name", rustix::system::sethostname(b"vmm"))?;
    // A core file would be a copy of the guest's memory.
    step("forbid core files", setrlimit(Resource::Core, Rlimit { current: Some(0), maximum: Some(0) }))
}

fn drop_privileges(id: u32) -> Result<(), Failure> {
    for bit in 0..u64::BITS {
        match thread::remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
            // Past the kernel's last capability.
            Err(Errno::INVAL) => break,
            result => step("empty its bounding set", result)?,
        }
    }
    // Lets it find the program whatever the modes of its directory. `exec` then clears every capability,
    // since the uid is not root and none is inheritable.
    let kept =
        step("read its capabilities", thread::capabilities(None))?.permitted & CapabilitySet::DAC_OVERRIDE;
    let (uid, gid) = (Uid::from_raw(id), Gid::from_raw(id));
    step("keep its capabilities", thread::set_keep_capabilities(true))?;
    step("leave its groups", thread::set_thread_groups(&[]))?;
    step("change its gid", thread::set_thread_res_gid(gid, gid, gid))?;
    step("change its uid", thread::set_thread_res_uid(uid, uid, uid))?;
    let sets = CapabilitySets { effective: kept, permitted: kept, inheritable: CapabilitySet::empty() };
    step("drop its capabilities", thread::set_capabilities(None, sets))?;
    step("forbid new privileges", thread::set_no_new_privs(true))
}

/// Makes these 0, 1 and 2, and has `exec` close all others, even those that the parent was left with.
fn keep_only(stdio: [BorrowedFd<'_>; 3]) -> Result<(), Errno> {
    // Copied first, since one of them may be 0, 1 or 2 now.
    // SAFETY: this takes no pointers, and changes only the child's own descriptor table.
    let copies = stdio.map(|fd| checked(unsafe { libc::fcntl(fd.as_raw_fd(), libc::F_DUPFD, 3) }));
    for (target, copy) in (0..).zip(copies) {
        // SAFETY: as above.
        checked(unsafe { libc::dup2(copy?, target) })?;
    }
    // SAFETY: as above.
    checked(unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, libc::CLOSE_RANGE_CLOEXEC) }).map(drop)
}
