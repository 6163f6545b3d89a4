//! The CPU that a guest sees.

use aenv_vmm_protocol::{Cpu, FEATURE_WORDS};
use kvm_bindings::{CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2};

use crate::error::Error;

const KVM_FEATURES: u32 = 0x4000_0001;

/// What guests are offered: all that KVM supports, but for what a capture could not carry along.
pub fn offered(supported: &CpuId) -> Vec<kvm_cpuid_entry2> {
    let mut entries = supported.as_slice().to_vec();
    for entry in &mut entries {
        match entry.function {
            1 => {
                entry.ecx &= !(1 << 5 | 1 << 15); // VMX, performance capabilities
                entry.ecx |= 1 << 24 | 1 << 31; // TSC deadline timer, hypervisor
                entry.edx |= 1 << 28; // the count of logical processors is valid
                entry.ebx &= 0xFFFF;
            }
            // Control-flow enforcement: the shadow stack's pointer is in none of the saved structures.
            7 if entry.index == 0 => (entry.ecx, entry.edx) = (entry.ecx & !(1 << 7), entry.edx & !(1 << 20)),
            // Performance counters, and AMD's nested virtualization.
            0xA | 0x8000_0022 | 0x8000_000A => (entry.eax, entry.ebx, entry.ecx, entry.edx) = (0, 0, 0, 0),
            0x8000_0001 => entry.ecx &= !(1 << 2 | 1 << 23),
            // Asynchronous page faults: a guest would wait for ever for one that a capture cut off.
            KVM_FEATURES => entry.eax &= !(1 << 4 | 1 << 10 | 1 << 14),
            _ => {}
        }
    }
    // The topology is ours to give, and the other two describe AMX's tiles.
    entries.retain(|entry| !matches!(entry.function, 0xB | 0x1F | 0x1D | 0x1E));
    let usable = describe(&entries, false).usable();
    limit(&mut entries, &usable);
    entries
}

/// Adds the topology: one package of `count` cores with one thread each, of which this is `id`.
pub fn for_vcpu(offered: &[kvm_cpuid_entry2], id: u8, count: u8) -> Result<CpuId, Error> {
    let (id, count) = (u32::from(id), u32::from(count));
    let id_bits = count.next_power_of_two().ilog2();
    let mut entries = offered.to_vec();
    for entry in &mut entries {
        let cache_sharers = if entry.eax >> 5 & 7 == 3 { count - 1 } else { 0 };
        match entry.function {
            1 => entry.ebx |= id << 24 | count.next_power_of_two() << 16,
            4 if entry.eax & 0x1F != 0 => {
                entry.eax = entry.eax & 0x3FFF | (count - 1) << 26 | cache_sharers << 14
            }
            0x8000_001D if entry.eax & 0x1F != 0 => entry.eax = entry.eax & 0x3FFF | cache_sharers << 14,
            0x8000_0008 => entry.ecx = id_bits << 12 | (count - 1),
            0x8000_001E => (entry.eax, entry.ebx, entry.ecx) = (id, id, 0),
            _ => {}
        }
    }
    for function in [0xB, 0x1F] {
        for (index, (eax, ebx, kind)) in (0..).zip([(0, 1, 1), (id_bits, count, 2), (0, 0, 0)]) {
            let (flags, ecx) = (KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kind << 8 | index);
            entries.push(kvm_cpuid_entry2 {
                function,
                index,
                flags,
                eax,
                ebx,
                ecx,
                edx: id,
                ..Default::default()
            });
        }
    }
    CpuId::from_entries(&entries).map_err(|_| Error::CorruptState("it has too many CPUID leaves".into()))
}

/// What `entries` promise.
pub fn describe(entries: &[kvm_cpuid_entry2], is_pvm: bool) -> Cpu {
    let word = |(leaf, index, register): (u32, u32, usize)| {
        let entry = entries.iter().find(|entry| entry.function == leaf && entry.index == index);
        entry.map_or(0, |entry| [entry.eax, entry.ebx, entry.ecx, entry.edx][register])
    };
    let vendor = [1, 3, 2].map(|register| word((0, 0, register)).to_le_bytes());
    let vendor = String::from_utf8_lossy(vendor.as_flattened()).into_owned();
    Cpu { is_pvm, vendor, features: FEATURE_WORDS.map(word).into(), ..Cpu::default() }
}

/// Takes from `entries` the features that `cpu` lacks.
pub fn limit(entries: &mut [kvm_cpuid_entry2], cpu: &Cpu) {
    for ((leaf, index, register), kept) in FEATURE_WORDS.into_iter().zip(&cpu.features) {
        if let Some(entry) = entries.iter_mut().find(|entry| entry.function == leaf && entry.index == index) {
            *[&mut entry.eax, &mut entry.ebx, &mut entry.ecx, &mut entry.edx][register] &= kept;
        }
    }
}

#[cfg(test)]
mod tests {
    use aenv_vmm_protocol::Baseline;

    use super::*;

    fn full((function, index, _): (u32, u32, usize)) -> kvm_cpuid_entry2 {
        kvm_cpuid_entry2 { function, index, eax: !0, ebx: !0, ecx: !0, edx: !0, ..Default::default() }
    }

    #[test]
    fn no_guest_is_offered_state_that_a_capture_would_lose() {
        let leaves = [1, 7, KVM_FEATURES, 0x8000_0001].map(|leaf| full((leaf, 0, 0)));
        let entries = offered(&CpuId::from_entries(&leaves).unwrap());
        let (vmx, shadow_stack) = (entries[0].ecx & 1 << 5, entries[1].ecx & 1 << 7);
        let (asynchronous_faults, svm) = (entries[2].eax & 1 << 4, entries[3].ecx & 1 << 2);
        assert_eq!([vmx, shadow_stack, asynchronous_faults, svm, entries[1].edx & 1 << 24], [0; 5]);
        assert_eq!(entries[1].ebx, !0);
    }

    #[test]
    fn a_limited_guest_is_promised_just_what_its_baseline_has() {
        let mut entries = FEATURE_WORDS.map(full);
        let host = describe(&entries, false);
        limit(&mut entries, &host.limited_to(Baseline::V3));
        assert_eq!(describe(&entries, false), host.limited_to(Baseline::V3));
        assert!(host.obstacle_on(&describe(&entries, false)).is_some());
    }
}
