//! Finds out whether `/dev/kvm` can run an ordinary Linux.
//!
//! Some hosts offer the device but run ring 0 in KVM's instruction emulator, where a kernel never
//! finishes booting. Only timing a loop tells them apart from hardware.

use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::{Kvm, VcpuExit};

/// In real mode: `again: dec ecx; jnz again; hlt`.
const COUNT_DOWN: [u8; 5] = [0x66, 0x49, 0x75, 0xfc, 0xf4];
const ITERATIONS: u32 = 50_000;
/// The emulator does a few million instructions a second, hardware some billions.
const LEAST_HARDWARE_SPEED: f64 = 50e6;

/// What this machine's KVM can do.
#[derive(Debug)]
pub(crate) enum Support {
    /// It runs any kernel, at this many instructions a second.
    Hardware(f64),
    /// It runs a kernel that was built for PVM.
    Pvm,
    /// It interprets ring 0, at this many instructions a second.
    Interpreted(f64),
    Unavailable(io::Error),
}

impl Support {
    pub fn probe() -> Self {
        match ring_0_speed() {
            Ok(speed) if speed >= LEAST_HARDWARE_SPEED => Self::Hardware(speed),
            Ok(_) if Path::new("/sys/module/kvm_pvm").exists() => Self::Pvm,
            Ok(speed) => Self::Interpreted(speed),
            Err(error) => Self::Unavailable(error),
        }
    }

    /// On a PVM host, a kernel that the user chose is taken to be a PVM guest kernel.
    pub fn runs_guests(&self, own_kernel: bool) -> bool {
        matches!((self, own_kernel), (Self::Hardware(_), _) | (Self::Pvm, true))
    }
}

impl std::fmt::Display for Support {
    fn fmt(&self, out: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Hardware(speed) => {
                write!(out, "ring 0 runs {:.0} million instructions a second", speed / 1e6)
            }
            Self::Pvm => write!(out, "KVM here is PVM, which runs only guest kernels built for it"),
            Self::Interpreted(speed) => write!(
                out,
                "KVM here interprets ring 0 ({:.1} million instructions a second), too slowly to boot Linux",
                speed / 1e6
            ),
            Self::Unavailable(error) => write!(out, "/dev/kvm cannot be used: {error}"),
        }
    }
}

#[repr(align(4096))]
struct Page([u8; 4096]);

#[allow(unsafe_code)]
fn ring_0_speed() -> io::Result<f64> {
    let mut memory = Box::new(Page([0; 4096]));
    memory.0[..COUNT_DOWN.len()].copy_from_slice(&COUNT_DOWN);
    let vm = Kvm::new()?.create_vm()?;
    let region = kvm_userspace_memory_region {
        memory_size: size_of::<Page>() as u64,
        userspace_addr: memory.0.as_mut_ptr() as u64,
        ..Default::default()
    };
    // SAFETY: `memory` is page-aligned, outlives the VM, and is not touched again by this function.
    unsafe { vm.set_user_memory_region(region) }?;
    let mut vcpu = vm.create_vcpu(0)?;
    let mut segments = vcpu.get_sregs()?;
    (segments.cs.base, segments.cs.selector) = (0, 0);
    vcpu.set_sregs(&segments)?;

    // The first run pays for page faults, and any may lose the CPU for a while.
    let mut fastest = Duration::MAX;
    for _ in 0..4 {
        vcpu.set_regs(&kvm_bindings::kvm_regs { rcx: ITERATIONS.into(), rflags: 2, ..Default::default() })?;
        let started = Instant::now();
        match vcpu.run()? {
            VcpuExit::Hlt => fastest = fastest.min(started.elapsed()),
            exit => return Err(io::Error::other(format!("a test guest stopped with {exit:?}"))),
        }
    }
    Ok(f64::from(2 * ITERATIONS) / fastest.as_secs_f64())
}
