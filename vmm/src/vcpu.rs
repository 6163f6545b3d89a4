//! The vCPU threads, and how the control thread stops and starts them.
//!
//! A thread holds its vCPU's lock for as long as it runs guest code, so whoever else holds the lock
//! knows that the vCPU stands still. A thread lets go only after `KVM_RUN` was interrupted: by then
//! KVM has finished any half-done I/O instruction, and the vCPU's state is whole.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::sync::{Arc, Condvar, Mutex, OnceLock, PoisonError};

use aenv_common::lock;
use aenv_seccomp::{Filter, Role};
use aenv_vmm_protocol::{Reply, StopReason};
use kvm_ioctls::{VcpuExit, VcpuFd};
use rustix::thread::Pid;
use vmm_sys_util::signal::{SIGRTMIN, register_signal_handler};

use crate::devices::Devices;
use crate::error::{Context, Error};
use crate::notice::Notices;
use crate::process::Confining;

struct Vcpu {
    fd: Mutex<VcpuFd>,
    may_run: AtomicBool,
    wake: Condvar,
    /// KVM's flag that makes `KVM_RUN` return before it enters the guest.
    immediate_exit: &'static AtomicU8,
}

/// All of a guest's vCPUs. They begin stopped.
pub struct Vcpus {
    process: Pid,
    threads: Vec<(&'static Vcpu, Pid)>,
}

/// vCPU threads that are still confining themselves.
pub struct StartingVcpus(Pid, Vec<(&'static Vcpu, Confining)>);

impl StartingVcpus {
    pub fn wait(self) -> Result<Vcpus, Error> {
        let threads = self.1.into_iter().map(|(vcpu, thread)| Ok((vcpu, thread.wait()?)));
        Ok(Vcpus { process: self.0, threads: threads.collect::<Result<_, Error>>()? })
    }
}

impl Vcpus {
    pub fn spawn(
        fds: Vec<VcpuFd>,
        devices: &Arc<OnceLock<Devices>>,
        notices: &Notices,
    ) -> Result<StartingVcpus, Error> {
        extern "C" fn interrupt_only(_: libc::c_int, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}
        register_signal_handler(SIGRTMIN(), interrupt_only).context("install the vCPU signal handler")?;
        let filter = Filter::new(Role::Vcpu)?;
        let mut threads = Vec::new();
        for (index, mut fd) in fds.into_iter().enumerate() {
            // SAFETY: the byte lies in the vCPU's shared page, which is leaked below and so never
            // unmapped. KVM only reads it, and we write it only through this atomic.
            let immediate_exit = unsafe { AtomicU8::from_ptr(&raw mut fd.get_kvm_run().immediate_exit) };
            immediate_exit.store(1, Ordering::SeqCst);
            let (fd, may_run, wake) = (Mutex::new(fd), AtomicBool::new(false), Condvar::new());
            let vcpu: &'static Vcpu = Box::leak(Box::new(Vcpu { fd, may_run, wake, immediate_exit }));
            let (devices, notices) = (devices.clone(), notices.clone());
            let work = move || vcpu.serve(&devices, &notices);
            threads.push((vcpu, Confining::spawn(format!("vcpu{index}"), || (), filter.clone(), work)?));
        }
        Ok(StartingVcpus(rustix::process::getpid(), threads))
    }

    pub fn run(&self) {
        for (vcpu, _) in &self.threads {
            let stopped = lock(&vcpu.fd);
            vcpu.immediate_exit.store(0, Ordering::SeqCst);
            vcpu.may_run.store(true, Ordering::SeqCst);
            drop(stopped);
            vcpu.wake.notify_one();
        }
    }

    /// Returns once no vCPU runs.
    pub fn stop(&self) {
        for (vcpu, thread) in &self.threads {
            vcpu.may_run.store(false, Ordering::SeqCst);
            vcpu.immediate_exit.store(1, Ordering::SeqCst);
            // SAFETY: `tgkill` takes no pointers, and the signal's handler does nothing.
            unsafe {
                libc::syscall(libc::SYS_tgkill, self.process.as_raw_pid(), thread.as_raw_pid(), SIGRTMIN())
            };
        }
        for (vcpu, _) in &self.threads {
            drop(lock(&vcpu.fd));
        }
    }

    /// Visits each vCPU in order. They must be stopped.
    pub fn each_stopped<T>(
        &self,
        mut visit: impl FnMut(u8, &VcpuFd) -> Result<T, Error>,
    ) -> Result<Vec<T>, Error> {
        (0..).zip(&self.threads).map(|(index, (vcpu, _))| visit(index, &lock(&vcpu.fd))).collect()
    }
}

impl Vcpu {
    fn serve(&self, devices: &OnceLock<Devices>, notices: &Notices) {
        let mut fd = lock(&self.fd);
        // KVM sets things up in a thread's first `KVM_RUN`; this one returns at once, ahead of need.
        if !self.may_run.load(Ordering::SeqCst) {
            let _ = fd.run();
        }
        loop {
            let is_stopped = |_: &mut VcpuFd| !self.may_run.load(Ordering::SeqCst);
            fd = self.wake.wait_while(fd, is_stopped).unwrap_or_else(PoisonError::into_inner);
            if let Some(reason) = devices.get().and_then(|devices| run_until_interrupted(&mut fd, devices)) {
                self.may_run.store(false, Ordering::SeqCst);
                notices.post(Reply::Stopped(reason));
            }
        }
    }
}

/// Returns a reason if the guest has stopped for good.
fn run_until_interrupted(fd: &mut VcpuFd, devices: &Devices) -> Option<StopReason> {
    loop {
        match fd.run() {
            Ok(VcpuExit::IoIn(port, data)) => devices.read_port(port, data),
            Ok(VcpuExit::IoOut(port, data)) => {
                if let Some(reason) = devices.write_port(port, data) {
                    return Some(reason);
                }
            }
            // Devices are read without an exit, so there is none at this address.
            Ok(VcpuExit::MmioRead(_, data)) => data.fill(0xFF),
            Ok(VcpuExit::MmioWrite(address, data)) => devices.write_mmio(address, data),
            Ok(VcpuExit::Shutdown) => return Some(StopReason::Reset),
            Ok(other) => return Some(StopReason::Fault(format!("KVM stopped a vCPU with {other:?}"))),
            Err(error) if error.errno() == libc::EINTR => return None,
            // A secondary vCPU has just been started by the first.
            Err(error) if error.errno() == libc::EAGAIN => {}
            Err(error) if error.errno() == libc::EFAULT => {
                return Some(StopReason::Fault(
                    "a page of its memory could not be read from its layer".into(),
                ));
            }
            Err(error) => return Some(StopReason::Fault(format!("KVM_RUN failed: {error}"))),
        }
    }
}
