//! Saving and restoring one vCPU.
//!
//! KVM's structures are stored as their bytes, which its ABI fixes. The order of calls matters, in
//! both directions, and is explained where it does.

#![allow(unsafe_code)]

use kvm_bindings::{
    kvm_debugregs, kvm_lapic_state, kvm_mp_state, kvm_regs, kvm_sregs, kvm_vcpu_events, kvm_xcrs, kvm_xsave,
};
use kvm_ioctls::VcpuFd;
use serde::{Deserialize, Serialize};

use super::msr::{self, Msr};
use crate::error::{Context, Error};

#[derive(Serialize, Deserialize)]
pub struct VcpuState {
    mp_state: kvm_mp_state,
    regs: kvm_regs,
    sregs: kvm_sregs,
    xsave: kvm_xsave,
    xcrs: kvm_xcrs,
    debug_regs: kvm_debugregs,
    lapic: kvm_lapic_state,
    msrs: Vec<Msr>,
    events: kvm_vcpu_events,
}

impl VcpuState {
    pub fn save(vcpu: &VcpuFd, msr_indexes: &[u32]) -> Result<Self, Error> {
        const ACTION: &str = "read a vCPU's state";
        let state = Self {
            // First, since it makes KVM take in pending start-up signals, which change the rest.
            mp_state: vcpu.get_mp_state().context(ACTION)?,
            regs: vcpu.get_regs().context(ACTION)?,
            sregs: vcpu.get_sregs().context(ACTION)?,
            xsave: vcpu.get_xsave().context(ACTION)?,
            xcrs: vcpu.get_xcrs().context(ACTION)?,
            debug_regs: vcpu.get_debug_regs().context(ACTION)?,
            lapic: vcpu.get_lapic().context(ACTION)?,
            msrs: msr::read(vcpu, msr_indexes)?,
            events: vcpu.get_vcpu_events().context(ACTION)?,
        };
        excuse_lost_time(vcpu);
        Ok(state)
    }

    /// The time-stamp counter when this vCPU was saved.
    pub fn tsc(&self) -> u64 {
        self.msr(msr::TSC).unwrap_or(0)
    }

    fn msr(&self, wanted: u32) -> Option<u64> {
        self.msrs.iter().find(|(index, _)| *index == wanted).map(|(_, value)| *value)
    }

    /// Comes before [`Self::restore`] on a vCPU that has run. KVM flushes its TLB only if a control register changes.
    pub fn flush_tlb(&self, vcpu: &VcpuFd) -> Result<(), Error> {
        const WRITE_THROUGH: u64 = 1 << 3;
        let other = kvm_sregs { cr3: self.sregs.cr3 ^ WRITE_THROUGH, interrupt_bitmap: [0; 4], ..self.sregs };
        vcpu.set_sregs(&other).context("flush a vCPU's TLB")
    }

    /// Loads the state into a vCPU whose MSRs are `present`. All vCPUs get the same `tsc`, so that KVM gives
    /// them one offset and their counters agree. The MSRs in `skipped` stay as they are.
    pub fn restore(&self, vcpu: &VcpuFd, present: &[Msr], skipped: &[u32], tsc: u64) -> Result<(), Error> {
        const ACTION: &str = "load a vCPU's saved state";
        vcpu.set_mp_state(self.mp_state).context(ACTION)?;
        vcpu.set_regs(&self.regs).context(ACTION)?;
        vcpu.set_sregs(&self.sregs).context(ACTION)?;
        // SAFETY: `Platform::new` has checked that KVM reads no more than the structure holds.
        unsafe { vcpu.set_xsave(&self.xsave) }.context(ACTION)?;
        vcpu.set_xcrs(&self.xcrs).context(ACTION)?;
        vcpu.set_debug_regs(&self.debug_regs).context(ACTION)?;
        // After the special registers, which hold the APIC's mode.
        vcpu.set_lapic(&self.lapic).context(ACTION)?;

        let mut msrs = vec![(msr::TSC, tsc)];
        msrs.extend(to_restore(&self.msrs, present, skipped));
        // The deadline needs the APIC and the counter in place. It reads as zero when it has just
        // expired, and that interrupt is in no saved state: fire once more, which is harmless.
        msrs.extend(
            self.msr(msr::TSC_DEADLINE).map(|at| (msr::TSC_DEADLINE, if at == 0 { tsc } else { at })),
        );
        msr::write(vcpu, &msrs)?;
        // Last, since setting the registers clears a pending exception.
        vcpu.set_vcpu_events(&self.events).context(ACTION)?;
        excuse_lost_time(vcpu);
        Ok(())
    }
}

/// Those of `saved` that must be written, but for the timer's.
fn to_restore(saved: &[Msr], present: &[Msr], skipped: &[u32]) -> Vec<Msr> {
    let is_skipped = |index: u32| index == msr::TSC || index == msr::TSC_DEADLINE || skipped.contains(&index);
    let differs = |msr: &Msr| !present.contains(msr) && !is_skipped(msr.0);
    // A zero in a register that this host lacks is no loss.
    let matters = |msr: &Msr| msr.1 != 0 || present.iter().any(|known| known.0 == msr.0);
    saved.iter().copied().filter(differs).filter(matters).collect()
}

/// Tells the guest's watchdogs that it was stopped. Fails, harmlessly, in a guest without KVM's clock.
fn excuse_lost_time(vcpu: &VcpuFd) {
    let _ = vcpu.kvmclock_ctrl();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn registers_that_describe_the_host_may_differ_from_a_snapshots() {
        const LSTAR: u32 = 0xC000_0082;
        let skipped = msr::of_the_host(&kvm_ioctls::Kvm::new().unwrap()).unwrap();
        assert!(skipped.contains(&0x10A) && skipped.contains(&0x345), "{skipped:x?}");
        let (saved, present) = ([(0x10A, 0xEB), (0x345, 0x2000), (LSTAR, 7)], [(0x10A, 0x6B), (LSTAR, 0)]);
        assert_eq!(to_restore(&saved, &present, &skipped), [(LSTAR, 7)]);
    }
}
