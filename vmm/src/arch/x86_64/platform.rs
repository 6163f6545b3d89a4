//! The KVM machine around the vCPUs: memory slots, interrupt controllers, the clock and the CPU model.

#![allow(unsafe_code)]

use std::os::fd::{FromRawFd, IntoRawFd, OwnedFd};
use std::sync::Arc;

use aenv_vmm_protocol::Cpu;
use kvm_bindings::{
    KVM_CAP_MANUAL_DIRTY_LOG_PROTECT2, KVM_IRQCHIP_IOAPIC, KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE,
    KVM_MAX_CPUID_ENTRIES, KVM_MEM_LOG_DIRTY_PAGES, KVM_MEM_READONLY, kvm_clock_data, kvm_cpuid_entry2,
    kvm_enable_cap, kvm_irqchip, kvm_userspace_memory_region, kvm_xsave,
};
use kvm_ioctls::{Cap, Kvm, VcpuFd, VmFd};
use serde::{Deserialize, Serialize};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use super::msr::{self, Msr};
use super::premap::Premapper;
use super::{VcpuState, boot, cpuid};
use crate::devices::Windows;
use crate::error::{Context, Error};
use crate::layout;
use crate::memory::Ram;

/// How a host runs guests. A guest kernel is built for one or the other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum HostKind {
    Kvm,
    Pvm,
}

impl HostKind {
    fn detect(listed_msrs: &[u32]) -> Self {
        use std::arch::x86_64::__cpuid;
        let has_vmx_or_svm = __cpuid(1).ecx & 1 << 5 != 0 || __cpuid(0x8000_0001).ecx & 1 << 2 != 0;
        let is_pvm = !has_vmx_or_svm || listed_msrs.iter().any(|index| msr::PVM.contains(index));
        if is_pvm { Self::Pvm } else { Self::Kvm }
    }
}

/// The CPU that a guest was booted on. It stays the same through every restore.
#[derive(Clone, Serialize, Deserialize)]
struct CpuModel {
    host: HostKind,
    cpuid: Vec<kvm_cpuid_entry2>,
    tsc_khz: u32,
}

impl CpuModel {
    fn describe(&self) -> Cpu {
        Cpu { tsc_khz: self.tsc_khz, ..cpuid::describe(&self.cpuid, self.host == HostKind::Pvm) }
    }

    fn check_against(&self, here: &Cpu) -> Result<(), Error> {
        self.describe().obstacle_on(here).map_or(Ok(()), |why| Err(Error::IncompatibleHost(why)))
    }
}

#[derive(Serialize, Deserialize)]
pub struct PlatformState {
    cpu: CpuModel,
    clock_ns: u64,
    interrupt_controllers: Vec<kvm_irqchip>,
}

pub struct Platform {
    vm: Arc<VmFd>,
    vcpus: u8,
    host_cpu: CpuModel,
    guest_cpu: CpuModel,
    /// The MSRs of a vCPU that has never run. A restore writes only those that differ.
    fresh_msrs: Vec<Msr>,
    msr_indexes: Vec<u32>,
    host_msrs: Vec<u32>,
    scales_tsc: bool,
    /// The rate of the guest's counter, unless that is the host's.
    scaled_tsc_khz: Option<u32>,
    ram_slots: Vec<kvm_userspace_memory_region>,
    /// The slot of the devices' registers, which is the smallest.
    windows: kvm_userspace_memory_region,
    pub premapper: Option<Premapper>,
}

impl Platform {
    pub fn new(
        kvm: OwnedFd,
        ram: &Ram,
        windows: &'static Windows,
        vcpus: u8,
    ) -> Result<(Self, Vec<VcpuFd>), Error> {
        // SAFETY: ownership of the descriptor moves into `Kvm`.
        let kvm = unsafe { Kvm::from_raw_fd(kvm.into_raw_fd()) };
        let vm = loop {
            match kvm.create_vm() {
                // KVM gives up whenever the thread is woken while it locks the address space.
                Err(error) if error.errno() == libc::EINTR => {}
                made => break Arc::new(made.context("create a KVM machine")?),
            }
        };
        if vm.check_extension_int(Cap::Xsave2) > size_of::<kvm_xsave>() as i32 {
            return Err(Error::UnusableKvm("its extended register state exceeds 4 KiB"));
        }
        // Reading the dirty log then leaves it as it is, and so costs next to nothing.
        let manual_log = kvm_enable_cap {
            cap: KVM_CAP_MANUAL_DIRTY_LOG_PROTECT2,
            args: [1, 0, 0, 0],
            ..Default::default()
        };
        vm.enable_cap(&manual_log).context("set up KVM's dirty log")?;
        // Before the interrupt controllers: after them, each slot waits milliseconds for a grace period.
        let regions = ram.guest().iter();
        let regions =
            regions.map(|ram| (KVM_MEM_LOG_DIRTY_PAGES, ram.start_addr().0, ram.len(), ram.as_ptr() as u64));
        let windows =
            (KVM_MEM_READONLY, layout::VIRTIO_BASE, size_of::<Windows>() as u64, &raw const *windows as u64);
        let describe = |slot, (flags, guest_phys_addr, memory_size, userspace_addr)| {
            kvm_userspace_memory_region { slot, flags, guest_phys_addr, memory_size, userspace_addr }
        };
        let windows = describe(ram.guest().num_regions() as u32, windows);
        let ram_slots = Vec::from_iter((0..).zip(regions).map(|(slot, region)| describe(slot, region)));
        for slot in ram_slots.iter().copied().chain([windows]) {
            // SAFETY: the regions do not overlap and are never unmapped, and the windows hold nothing else.
            unsafe { vm.set_user_memory_region(slot) }.context("give KVM the guest's memory")?;
        }
        vm.set_tss_address(layout::KVM_TSS).context("set up the KVM machine")?;
        vm.create_irq_chip().context("create the interrupt controllers")?;

        let offered =
            cpuid::offered(&kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).context("read KVM's CPUID")?);
        let mut fds = Vec::new();
        for id in 0..vcpus {
            let vcpu = vm.create_vcpu(id.into()).context("create a vCPU")?;
            vcpu.set_cpuid2(&cpuid::for_vcpu(&offered, id, vcpus)?).context("set a vCPU's CPUID")?;
            fds.push(vcpu);
        }
        let premapper = Premapper::new(&vm, vcpus, &cpuid::for_vcpu(&offered, vcpus, vcpus)?);
        let listed = msr::to_save(&kvm)?;
        let fresh_msrs = msr::read(&fds[0], &listed)?;
        let msr_indexes = fresh_msrs.iter().map(|(index, _)| *index).collect();
        let tsc_khz = fds[0].get_tsc_khz().context("read the TSC frequency")?;
        let host_cpu = CpuModel { host: HostKind::detect(&listed), cpuid: offered, tsc_khz };
        Ok((
            Self {
                vm,
                vcpus,
                guest_cpu: host_cpu.clone(),
                host_cpu,
                fresh_msrs,
                msr_indexes,
                host_msrs: msr::of_the_host(&kvm)?,
                scales_tsc: kvm.check_extension(Cap::TscControl),
                scaled_tsc_khz: None,
                ram_slots,
                windows,
                premapper,
            },
            fds,
        ))
    }

    pub fn vm(&self) -> &Arc<VmFd> {
        &self.vm
    }

    pub fn host_cpu(&self) -> Cpu {
        Cpu { scales_tsc: self.scales_tsc, ..self.host_cpu.describe() }
    }

    /// While KVM logs the guest's writes, as it does at first, it maps no huge pages.
    pub fn log_writes(&self, is_on: bool) -> Result<(), Error> {
        let flags = if is_on { KVM_MEM_LOG_DIRTY_PAGES } else { 0 };
        for slot in self.ram_slots.iter().map(|slot| kvm_userspace_memory_region { flags, ..*slot }) {
            // SAFETY: it is a region that KVM has already.
            unsafe { self.vm.set_user_memory_region(slot) }.context("switch KVM's dirty log")?;
        }
        Ok(())
    }

    /// Comes before [`Self::boot_vcpu`].
    pub fn offer_only(&mut self, cpu: &Cpu) {
        cpuid::limit(&mut self.guest_cpu.cpuid, cpu);
    }

    fn set_cpuid(&self, index: u8, vcpu: &VcpuFd) -> Result<(), Error> {
        if self.guest_cpu.cpuid == self.host_cpu.cpuid {
            return Ok(());
        }
        vcpu.set_cpuid2(&cpuid::for_vcpu(&self.guest_cpu.cpuid, index, self.vcpus)?)
            .context("set a vCPU's CPUID")
    }

    /// Does what firmware would.
    pub fn boot_vcpu(&self, index: u8, vcpu: &VcpuFd, entry: u64) -> Result<(), Error> {
        const FAST_STRINGS: u64 = 1;
        const ENABLED_WRITE_BACK: u64 = 1 << 11 | 6;
        self.set_cpuid(index, vcpu)?;
        let misc = self.fresh_msrs.iter().find(|msr| msr.0 == msr::MISC_ENABLE).map_or(0, |msr| msr.1);
        msr::write(
            vcpu,
            &[(msr::MISC_ENABLE, misc | FAST_STRINGS), (msr::MTRR_DEFAULT_TYPE, ENABLED_WRITE_BACK)],
        )?;
        if index == 0 { boot::enter_kernel(vcpu, entry) } else { Ok(()) }
    }

    pub fn save_vcpu(&self, vcpu: &VcpuFd) -> Result<VcpuState, Error> {
        VcpuState::save(vcpu, &self.msr_indexes)
    }

    pub fn save(&self) -> Result<PlatformState, Error> {
        let mut interrupt_controllers = Vec::new();
        for chip_id in [KVM_IRQCHIP_PIC_MASTER, KVM_IRQCHIP_PIC_SLAVE, KVM_IRQCHIP_IOAPIC] {
            let mut chip = kvm_irqchip { chip_id, ..Default::default() };
            self.vm.get_irqchip(&mut chip).context("read an interrupt controller")?;
            interrupt_controllers.push(chip);
        }
        let clock_ns = self.vm.get_clock().context("read the guest's clock")?.clock;
        Ok(PlatformState { cpu: self.guest_cpu.clone(), clock_ns, interrupt_controllers })
    }

    /// Takes on a snapshot's CPU, if this host can provide it. Comes before [`Self::restore_vcpu`].
    pub fn adopt(&mut self, state: &PlatformState) -> Result<(), Error> {
        let here = self.host_cpu();
        state.cpu.check_against(&here)?;
        self.scaled_tsc_khz =
            state.cpu.describe().has_other_tsc_rate_than(&here).then_some(state.cpu.tsc_khz);
        self.guest_cpu = state.cpu.clone();
        Ok(())
    }

    pub fn restore_vcpu(&self, index: u8, vcpu: &VcpuFd, all: &[VcpuState]) -> Result<(), Error> {
        self.set_cpuid(index, vcpu)?;
        self.load_vcpu(index, vcpu, all, &self.fresh_msrs)
    }

    /// A vCPU that has run can be given no other CPU.
    pub fn check_same_boot(&self, state: &PlatformState) -> Result<(), Error> {
        let is_same =
            (&state.cpu.cpuid, state.cpu.tsc_khz) == (&self.guest_cpu.cpuid, self.guest_cpu.tsc_khz);
        is_same.then_some(()).ok_or(Error::BadRequest("the snapshot is of another boot"))
    }

    /// Like [`Self::restore_vcpu`], for one that has run.
    pub fn rewind_vcpu(&self, index: u8, vcpu: &VcpuFd, all: &[VcpuState]) -> Result<(), Error> {
        let present = msr::read(vcpu, &self.msr_indexes)?;
        if index == 0 {
            // KVM takes a step of less than a second for an attempt to match other vCPUs, and ignores it.
            msr::write(vcpu, &[(msr::TSC, all[0].tsc().wrapping_add(1 << 48))])?;
        }
        all[usize::from(index)].flush_tlb(vcpu)?;
        self.load_vcpu(index, vcpu, all, &present)
    }

    /// With shadow paging KVM follows the guest's own writes to its page tables, but not ours. It drops all its
    /// copies of them when a slot is removed.
    pub fn drop_shadow_tables(&self) -> Result<(), Error> {
        for slot in [kvm_userspace_memory_region { memory_size: 0, ..self.windows }, self.windows] {
            // SAFETY: it is the region that KVM had before.
            unsafe { self.vm.set_user_memory_region(slot) }.context("drop KVM's page tables")?;
        }
        Ok(())
    }

    fn load_vcpu(&self, index: u8, vcpu: &VcpuFd, all: &[VcpuState], present: &[Msr]) -> Result<(), Error> {
        let tsc = all.iter().map(VcpuState::tsc).max().unwrap_or(0);
        if let Some(spare) = self.premapper.as_ref().filter(|_| index == 0).map(Premapper::vcpu) {
            // KVM gives the guest a stable clock only while the counters of all vCPUs agree.
            self.set_tsc_rate(spare).and_then(|()| msr::write(spare, &[(msr::TSC, tsc)]))?;
        }
        self.set_tsc_rate(vcpu)?;
        all[usize::from(index)].restore(vcpu, present, &self.host_msrs, tsc)
    }

    fn set_tsc_rate(&self, vcpu: &VcpuFd) -> Result<(), Error> {
        let scale = |khz| vcpu.set_tsc_khz(khz).context("scale the guest's time-stamp counter");
        self.scaled_tsc_khz.map_or(Ok(()), scale)
    }

    /// Comes after the vCPUs. The guest's monotonic clock goes on from where it stood.
    pub fn restore(&self, state: &PlatformState) -> Result<(), Error> {
        for chip in &state.interrupt_controllers {
            self.vm.set_irqchip(chip).context("load an interrupt controller")?;
        }
        let clock = kvm_clock_data { clock: state.clock_ns, ..Default::default() };
        self.vm.set_clock(&clock).context("set the guest's clock")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_from_the_other_kind_of_host_is_refused_by_name() {
        let on = |host| CpuModel { host, cpuid: Vec::new(), tsc_khz: 1 };
        on(HostKind::Pvm).check_against(&on(HostKind::Pvm).describe()).unwrap();
        let error = on(HostKind::Pvm).check_against(&on(HostKind::Kvm).describe()).unwrap_err().to_string();
        assert!(
            error.contains("taken on a PVM host") && error.contains("this is a hardware KVM host"),
            "{error}"
        );
    }
}
