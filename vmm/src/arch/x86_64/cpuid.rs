//! The CPU that a guest sees, and whether a host can provide the one that a snapshot saw.

use kvm_bindings::{CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, kvm_cpuid_entry2};

use crate::error::Error;

const KVM_FEATURES: u32 = 0x4000_0001;

#[derive(Clone, Copy, Debug)]
enum Register {
    Eax,
    Ebx,
    Ecx,
    Edx,
}

/// The words whose bits each promise a feature: leaf, sub-leaf, register.
const FEATURE_WORDS: [(u32, u32, Register); 13] = [
    (1, 0, Register::Ecx),
    (1, 0, Register::Edx),
    (7, 0, Register::Ebx),
    (7, 0, Register::Ecx),
    (7, 0, Register::Edx),
    (7, 1, Register::Eax),
    (7, 1, Register::Edx),
    (0xD, 0, Register::Eax),
    (0xD, 1, Register::Eax),
    (KVM_FEATURES, 0, Register::Eax),
    (0x8000_0001, 0, Register::Ecx),
    (0x8000_0001, 0, Register::Edx),
    (0x8000_0008, 0, Register::Ebx),
];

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
            // Performance counters, and AMD's nested virtualization.
            0xA | 0x8000_0022 | 0x8000_000A => (entry.eax, entry.ebx, entry.ecx, entry.edx) = (0, 0, 0, 0),
            0x8000_0001 => entry.ecx &= !(1 << 2 | 1 << 23),
            // Asynchronous page faults: a guest would wait for ever for one that a capture cut off.
            KVM_FEATURES => entry.eax &= !(1 << 4 | 1 << 10 | 1 << 14),
            _ => {}
        }
    }
    entries.retain(|entry| !matches!(entry.function, 0xB | 0x1F));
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

fn word(entries: &[kvm_cpuid_entry2], leaf: u32, index: u32, register: Register) -> u32 {
    let entry = entries.iter().find(|entry| entry.function == leaf && entry.index == index);
    entry.map_or(0, |entry| [entry.eax, entry.ebx, entry.ecx, entry.edx][register as usize])
}

fn vendor(entries: &[kvm_cpuid_entry2]) -> String {
    let parts =
        [Register::Ebx, Register::Edx, Register::Ecx].map(|part| word(entries, 0, 0, part).to_le_bytes());
    String::from_utf8_lossy(parts.as_flattened()).into_owned()
}

/// Refuses a snapshot whose guest was promised something that this host lacks.
pub fn check(saved: &[kvm_cpuid_entry2], here: &[kvm_cpuid_entry2]) -> Result<(), Error> {
    if vendor(saved) != vendor(here) {
        let (there, here) = (vendor(saved), vendor(here));
        return Err(Error::IncompatibleHost(format!(
            "it was taken on a CPU by {there}, and this one is by {here}"
        )));
    }
    for (leaf, index, register) in FEATURE_WORDS {
        let missing = word(saved, leaf, index, register) & !word(here, leaf, index, register);
        if missing != 0 {
            return Err(Error::IncompatibleHost(format!(
                "its guest uses CPU features that this one lacks (CPUID {leaf:#x}.{index}, {register:?}, bits {missing:#x})"
            )));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cpu(vendor: &[u8; 4], leaf7_ebx: u32) -> Vec<kvm_cpuid_entry2> {
        let name = u32::from_le_bytes(*vendor);
        vec![
            kvm_cpuid_entry2 { function: 0, ebx: name, ecx: name, edx: name, ..Default::default() },
            kvm_cpuid_entry2 { function: 7, ebx: leaf7_ebx, ..Default::default() },
        ]
    }

    #[test]
    fn a_snapshot_needs_its_vendor_and_all_its_features() {
        check(&cpu(b"aaaa", 0b01), &cpu(b"aaaa", 0b11)).unwrap();
        let lacking = check(&cpu(b"aaaa", 0b11), &cpu(b"aaaa", 0b01)).unwrap_err().to_string();
        assert!(lacking.contains("CPUID 0x7.0, Ebx, bits 0x2"), "{lacking}");
        let foreign = check(&cpu(b"aaaa", 0), &cpu(b"bbbb", 0)).unwrap_err().to_string();
        assert!(foreign.contains("by aaaa"), "{foreign}");
    }
}
