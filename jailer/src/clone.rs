//! `clone3` in the manner of `vfork`, for which libc has no wrapper.
//!
//! Only `clone3` starts a process inside its cgroup; moving it there later waits for a grace period.
#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use crate::child::{self, Plan};

const CLONE_CLEAR_SIGHAND: u64 = 1 << 32;
const CLONE_INTO_CGROUP: u64 = 1 << 33;
const NAMESPACES: libc::c_int =
    libc::CLONE_NEWPID | libc::CLONE_NEWNET | libc::CLONE_NEWIPC | libc::CLONE_NEWUTS;

#[repr(align(16))]
struct Stack(MaybeUninit<[u8; 32 << 10]>);

/// Runs [`child::run`] in a new process, and returns its pidfd once it has called `exec` or has ended.
pub fn start(plan: &Plan<'_>, cgroup: Option<BorrowedFd<'_>>) -> io::Result<OwnedFd> {
    let mut stack = Stack(MaybeUninit::uninit());
    let mut pidfd: libc::c_int = -1;
    let flags = libc::CLONE_VM
        | libc::CLONE_FILES
        | libc::CLONE_VFORK
        | libc::CLONE_PIDFD
        | libc::CLONE_PARENT_SETTID;
    let namespaces = if plan.jail.is_some() { NAMESPACES } else { 0 };
    let arguments = libc::clone_args {
        // Our signal handlers must not run in the child, on our memory.
        flags: (flags | namespaces) as u64 | CLONE_CLEAR_SIGHAND | cgroup.map_or(0, |_| CLONE_INTO_CGROUP),
        pidfd: &raw mut pidfd as u64,
        child_tid: 0,
        parent_tid: plan.pid.as_ptr() as u64,
        exit_signal: libc::SIGCHLD as u64,
        stack: stack.0.as_mut_ptr() as u64,
        stack_size: size_of::<Stack>() as u64,
        tls: 0,
        set_tid: 0,
        set_tid_size: 0,
        cgroup: cgroup.map_or(0, |dir| dir.as_raw_fd() as u64),
    };
    let result: i64;
    // SAFETY: the child runs on `stack` and never returns, and this thread sleeps until the child has left
    // our memory, so `stack`, `plan` and `pidfd` outlive their use. In the parent it is a plain system call.
    unsafe {
        std::arch::asm!(
            "syscall",
            "test rax, rax",
            "jnz 2f",
            "mov rdi, r12",
            "call {run}",
            "2:",
            run = sym child::run,
            inout("rax") libc::SYS_clone3 => result,
            in("rdi") &raw const arguments,
            in("rsi") size_of::<libc::clone_args>(),
            in("r12") std::ptr::from_ref(plan),
            out("rcx") _,
            out("r11") _,
        );
    }
    if result < 0 {
        return Err(io::Error::from_raw_os_error(-result as i32));
    }
    // SAFETY: the kernel has just made this descriptor for us.
    Ok(unsafe { OwnedFd::from_raw_fd(pidfd) })
}
