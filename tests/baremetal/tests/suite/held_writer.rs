//! Holding a capture's writer at the start of its copy, so that tests of that moment race with nothing.
//!
//! The writer copies only when a poll for waiting children finds none. A tracer makes each such poll
//! look interrupted, so the writer serves children and does nothing else.

#![allow(unsafe_code)]

use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::time::Duration;

pub struct HeldWriter {
    /// Sending kills the writer; dropping lets it go.
    verdict: Sender<()>,
}

fn trace(request: libc::c_uint, pid: i32, data: usize) {
    // SAFETY: where `data` is an address, the caller has a value of the request's type there.
    let result = unsafe { libc::ptrace(request, pid, 0usize, data) };
    assert_eq!(result, 0, "ptrace {request}: {}", std::io::Error::last_os_error());
}

fn wait(pid: i32) -> i32 {
    let mut status = 0;
    // SAFETY: `status` outlives the call.
    assert_eq!(unsafe { libc::waitpid(pid, &raw mut status, libc::__WALL) }, pid);
    status
}

impl HeldWriter {
    /// Holds the next writer that the VMM forks.
    pub fn of(vmm: u32) -> Self {
        let ((verdict, verdicts), (attached, attachment)) = (mpsc::channel(), mpsc::channel());
        std::thread::spawn(move || {
            trace(libc::PTRACE_SEIZE, vmm as i32, libc::PTRACE_O_TRACEFORK as usize);
            attached.send(()).unwrap();
            assert_eq!(wait(vmm as i32) >> 16, libc::PTRACE_EVENT_FORK);
            let mut writer = 0usize;
            trace(libc::PTRACE_GETEVENTMSG, vmm as i32, (&raw mut writer).expose_provenance());
            trace(libc::PTRACE_DETACH, vmm as i32, 0);
            hold(writer as i32, &verdicts);
        });
        attachment.recv().unwrap();
        Self { verdict }
    }

    pub fn kill(self) {
        self.verdict.send(()).unwrap();
    }
}

fn hold(writer: i32, verdicts: &Receiver<()>) {
    loop {
        wait(writer);
        match verdicts.try_recv() {
            Err(TryRecvError::Empty) => {}
            Err(TryRecvError::Disconnected) => return trace(libc::PTRACE_DETACH, writer, 0),
            Ok(()) => return trace(libc::PTRACE_DETACH, writer, libc::SIGKILL as usize),
        }
        // SAFETY: the registers are plain integers.
        let mut registers: libc::user_regs_struct = unsafe { std::mem::zeroed() };
        trace(libc::PTRACE_GETREGS, writer, (&raw mut registers).expose_provenance());
        if registers.orig_rax == libc::SYS_ppoll as u64 && registers.rax == 0 {
            registers.rax = -i64::from(libc::EINTR) as u64;
            trace(libc::PTRACE_SETREGS, writer, (&raw mut registers).expose_provenance());
            std::thread::sleep(Duration::from_millis(1));
        }
        trace(libc::PTRACE_SYSCALL, writer, 0);
    }
}
