//! Model-specific registers, in bulk.

use kvm_bindings::{KVM_MAX_MSR_ENTRIES, Msrs, kvm_msr_entry};
use kvm_ioctls::{Kvm, VcpuFd};

use crate::error::{Context, Error};

pub const TSC: u32 = 0x10;
pub const TSC_DEADLINE: u32 = 0x6E0;
pub const MISC_ENABLE: u32 = 0x1A0;
pub const MTRR_DEFAULT_TYPE: u32 = 0x2FF;
/// Where a PVM host lists its own registers.
pub const PVM: std::ops::RangeInclusive<u32> = 0x4B56_4DF0..=0x4B56_4DFF;

/// An index and a value.
pub type Msr = (u32, u64);

/// Those that KVM lists, and the memory type range registers, which it keeps without listing them.
pub fn to_save(kvm: &Kvm) -> Result<Vec<u32>, Error> {
    let mut indexes = kvm.get_msr_index_list().context("list KVM's MSRs")?.as_slice().to_vec();
    let ranges = (0x200..=0x20F).chain([0x250, 0x258, 0x259]).chain(0x268..=0x26F).chain([MTRR_DEFAULT_TYPE]);
    let unlisted: Vec<u32> = ranges.filter(|index| !indexes.contains(index)).collect();
    indexes.extend(unlisted);
    Ok(indexes)
}

/// Those that describe the host's processor, such as `ARCH_CAPABILITIES`. A guest cannot write them, and KVM refuses
/// a saved value once the host's kernel or microcode has changed, so they are never restored.
pub fn of_the_host(kvm: &Kvm) -> Result<Vec<u32>, Error> {
    Ok(kvm.get_msr_feature_index_list().context("list KVM's feature MSRs")?.as_slice().to_vec())
}

fn batch(msrs: impl Iterator<Item = Msr>) -> Result<Msrs, Error> {
    let entry = |(index, data)| kvm_msr_entry { index, data, ..Default::default() };
    // KVM takes one fewer than the wrapper's limit.
    let entries: Vec<_> = msrs.take(KVM_MAX_MSR_ENTRIES - 1).map(entry).collect();
    Msrs::from_entries(&entries).map_err(std::io::Error::other).context("gather MSRs")
}

/// Reads those of `indexes` that this vCPU has; the list also names ones that its CPUID rules out.
pub fn read(vcpu: &VcpuFd, mut indexes: &[u32]) -> Result<Vec<Msr>, Error> {
    let mut found = Vec::with_capacity(indexes.len());
    while !indexes.is_empty() {
        let mut msrs = batch(indexes.iter().map(|&index| (index, 0)))?;
        let count = vcpu.get_msrs(&mut msrs).context("read a vCPU's MSRs")?;
        found.extend(msrs.as_slice()[..count].iter().map(|entry| (entry.index, entry.data)));
        let refused = usize::from(count < msrs.as_slice().len());
        indexes = &indexes[count + refused..];
    }
    Ok(found)
}

/// Writes all of `msrs`, in order.
pub fn write(vcpu: &VcpuFd, mut msrs: &[Msr]) -> Result<(), Error> {
    while let Some((index, value)) = msrs.first() {
        match vcpu.set_msrs(&batch(msrs.iter().copied())?).context("set a vCPU's MSRs")? {
            0 => {
                return Err(Error::IncompatibleHost(format!(
                    "KVM refuses the value {value:#x} in MSR {index:#x}"
                )));
            }
            count => msrs = &msrs[count..],
        }
    }
    Ok(())
}
