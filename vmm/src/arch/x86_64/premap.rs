//! Putting pages into KVM's own page tables before the guest touches them, which saves it an exit for each.
//!
//! KVM does that only for a vCPU that stands still, but all vCPUs share the tables. So it is asked on a
//! spare one, which never runs and which no table tells the guest of.

#![allow(unsafe_code)]

use std::os::fd::AsRawFd;

use aenv_vmm_protocol::PageRun;
use kvm_bindings::{CpuId, KVM_CAP_PRE_FAULT_MEMORY, kvm_pre_fault_memory};
use kvm_ioctls::{VcpuFd, VmFd};

use crate::layout;

const KVM_PRE_FAULT_MEMORY: libc::Ioctl = 0xC040_AED5;

pub struct Premapper(VcpuFd);

impl Premapper {
    /// Needs Linux 6.11 and two-level paging. The CPUID decides how deep the tables are.
    pub fn new(vm: &VmFd, id: u8, cpuid: &CpuId) -> Option<Self> {
        if vm.check_extension_raw(KVM_CAP_PRE_FAULT_MEMORY.into()) <= 0 {
            return None;
        }
        let vcpu = vm.create_vcpu(id.into()).ok()?;
        // With other tables it would only be of no use.
        let _ = vcpu.set_cpuid2(cpuid);
        Some(Self(vcpu))
    }

    pub fn vcpu(&self) -> &VcpuFd {
        &self.0
    }

    /// The guest itself faults in whatever this leaves out.
    pub fn map(&self, run: PageRun) {
        let gpa = layout::ram_address(run.offset());
        let mut range = kvm_pre_fault_memory { gpa, size: run.bytes(), ..Default::default() };
        // SAFETY: the request reads and updates one such structure, and changes no page's contents.
        unsafe { libc::ioctl(self.0.as_raw_fd(), KVM_PRE_FAULT_MEMORY, &raw mut range) };
    }
}
