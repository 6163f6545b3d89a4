//! The processor that a host offers, or that a guest was booted on, as far as it decides where that can run.

use std::fmt;

use serde::{Deserialize, Serialize};

/// A CPUID leaf, its sub-leaf, and which of EAX to EDX.
type Word = (u32, u32, usize);

/// The words whose bits each promise a feature. A new one goes at the end.
pub const FEATURE_WORDS: [Word; 16] = [
    (1, 0, 2),
    (1, 0, 3),
    (7, 0, 1),
    (7, 0, 2),
    (7, 0, 3),
    (7, 1, 0),
    (7, 1, 3),
    (0xD, 0, 0),
    (0xD, 1, 0),
    (0x4000_0001, 0, 0),
    (0x8000_0001, 0, 2),
    (0x8000_0001, 0, 3),
    (0x8000_0008, 0, 1),
    (7, 2, 3),
    (0x8000_0007, 0, 3),
    (0x8000_0021, 0, 0),
];

/// KVM lists AMX, though no guest can use it unless its VMM has asked for the larger register state, as ours never does.
const AMX: [(Word, u32); 4] = [
    ((7, 0, 3), 1 << 22 | 1 << 24 | 1 << 25),
    ((7, 1, 0), 1 << 21),
    ((7, 1, 3), 1 << 8),
    ((0xD, 0, 0), 1 << 17 | 1 << 18),
];

/// A processor.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cpu {
    /// Whether its host is PVM, and not hardware KVM.
    pub is_pvm: bool,
    /// Its maker, as CPUID gives it.
    pub vendor: String,
    /// One for each of [`FEATURE_WORDS`].
    pub features: Vec<u32>,
    /// The rate of its time-stamp counter; 0 if that is not known.
    #[serde(default)]
    pub tsc_khz: u32,
    /// Whether its host can give a guest another rate.
    #[serde(default)]
    pub scales_tsc: bool,
}

/// A level of the x86-64 psABI, with what Linux needs besides.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Baseline {
    /// SSE4.2.
    V2,
    /// AVX2, and with it AES.
    V3,
    /// AVX-512.
    V4,
}

impl Baseline {
    /// The numbers of the bits that each level adds to a word.
    const BITS: [(Baseline, Word, &[u32]); 16] = [
        (Self::V2, (1, 0, 2), &[0, 9, 13, 19, 20, 21, 23, 24, 31]),
        (
            Self::V2,
            (1, 0, 3),
            &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 14, 15, 16, 17, 19, 23, 24, 25, 26, 28],
        ),
        (Self::V2, (0xD, 0, 0), &[0, 1]),
        (Self::V2, (0x4000_0001, 0, 0), &[0, 1, 3, 5, 6, 7, 24]),
        (Self::V2, (0x8000_0001, 0, 2), &[0]),
        (
            Self::V2,
            (0x8000_0001, 0, 3),
            &[0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 14, 15, 16, 17, 20, 23, 24, 27, 29],
        ),
        (Self::V2, (0x8000_0021, 0, 0), &[2]),
        (Self::V3, (1, 0, 2), &[1, 12, 22, 25, 26, 28, 29, 30]),
        (Self::V3, (7, 0, 1), &[0, 3, 5, 7, 8]),
        (Self::V3, (0xD, 0, 0), &[2]),
        (Self::V3, (0xD, 1, 0), &[0]),
        (Self::V3, (0x8000_0001, 0, 2), &[5]),
        (Self::V3, (0x8000_0001, 0, 3), &[26]),
        (Self::V4, (1, 0, 2), &[17]),
        (Self::V4, (7, 0, 1), &[10, 16, 17, 18, 19, 20, 23, 28, 30, 31]),
        (Self::V4, (0xD, 0, 0), &[5, 6, 7]),
    ];

    /// PCID and INVPCID, which Intel has had for longer than AMD. Without them each system call of a guest that
    /// isolates its page tables flushes the TLB.
    const INTEL_BITS: [(Baseline, Word, &[u32]); 2] =
        [(Self::V2, (1, 0, 2), &[17]), (Self::V3, (7, 0, 1), &[10])];

    fn mask(self, word: Word, vendor: &str) -> u32 {
        let rows = Self::BITS.iter().chain(Self::INTEL_BITS.iter().filter(|_| vendor == "GenuineIntel"));
        let rows = rows.filter(|(level, at, _)| *level <= self && *at == word);
        rows.flat_map(|(.., bits)| *bits).fold(0, |mask, bit| mask | 1 << bit)
    }
}

impl std::str::FromStr for Baseline {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.trim().to_ascii_lowercase().replace('_', "-").as_str() {
            "x86-64-v2" => Ok(Self::V2),
            "x86-64-v3" => Ok(Self::V3),
            "x86-64-v4" => Ok(Self::V4),
            _ => Err("it is x86-64-v2, x86-64-v3 or x86-64-v4"),
        }
    }
}

impl Cpu {
    /// The same, without the features that `baseline` lacks.
    pub fn limited_to(&self, baseline: Baseline) -> Cpu {
        self.masked(|word| baseline.mask(word, &self.vendor))
    }

    /// The same, without the features that no guest can use.
    pub fn usable(&self) -> Cpu {
        self.masked(|word| !AMX.iter().find(|(at, _)| *at == word).map_or(0, |(_, bits)| *bits))
    }

    fn masked(&self, mask: impl Fn(Word) -> u32) -> Cpu {
        let features = self.features.iter().zip(FEATURE_WORDS).map(|(bits, word)| bits & mask(word));
        Cpu { features: features.collect(), ..self.clone() }
    }

    /// Whether a guest of this one needs its counter scaled on `host`. Calibration differs a little from boot to
    /// boot, and KVM itself ignores 250 parts in a million.
    pub fn has_other_tsc_rate_than(&self, host: &Cpu) -> bool {
        self.tsc_khz.min(host.tsc_khz) > 0 && self.tsc_khz.abs_diff(host.tsc_khz) > host.tsc_khz / 4000
    }

    /// Why a guest that was booted on this cannot go on on `host`, if it cannot.
    pub fn obstacle_on(&self, host: &Cpu) -> Option<String> {
        if (self.is_pvm, &self.vendor) != (host.is_pvm, &host.vendor) {
            return Some(format!("it was taken on {self}, and this is {host}"));
        }
        if self.has_other_tsc_rate_than(host) && !host.scales_tsc {
            return Some(format!(
                "its time-stamp counter ran at {} kHz, and this one runs at {} and cannot be scaled",
                self.tsc_khz, host.tsc_khz
            ));
        }
        let offered = host.features.iter().chain(std::iter::repeat(&0));
        let missing = self.usable().features.into_iter().zip(offered).map(|(used, offered)| used & !offered);
        let (bits, (leaf, index, register)) = missing.zip(FEATURE_WORDS).find(|(bits, _)| *bits != 0)?;
        let register = ["EAX", "EBX", "ECX", "EDX"][register];
        Some(format!(
            "its guest uses CPU features that this one lacks (CPUID {leaf:#x}.{index}, {register}, bits {bits:#x})"
        ))
    }
}

impl fmt::Display for Cpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "a {} host with a CPU by {}", if self.is_pvm { "PVM" } else { "hardware KVM" }, self.vendor)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cpu(bits: u32) -> Cpu {
        Cpu { vendor: "AuthenticAMD".into(), features: vec![bits; FEATURE_WORDS.len()], ..Cpu::default() }
    }

    fn has(cpu: &Cpu, word: Word, bit: u32) -> bool {
        cpu.features[FEATURE_WORDS.iter().position(|at| *at == word).unwrap()] >> bit & 1 == 1
    }

    #[test]
    fn a_baseline_keeps_pcid_on_intel_and_no_newer_mitigation() {
        let amd = cpu(u32::MAX).limited_to(Baseline::V3);
        let intel = Cpu { vendor: "GenuineIntel".into(), ..cpu(u32::MAX) }.limited_to(Baseline::V3);
        assert!(has(&intel, (1, 0, 2), 17) && has(&intel, (7, 0, 1), 10) && !has(&amd, (1, 0, 2), 17));
        let (automatic_ibrs, bhi_control, invariant_tsc) = (
            has(&amd, (0x8000_0021, 0, 0), 8),
            has(&intel, (7, 2, 3), 4),
            has(&intel, (0x8000_0007, 0, 3), 8),
        );
        assert_eq!([automatic_ibrs, bhi_control, invariant_tsc], [false; 3]);
    }

    #[test]
    fn a_guest_that_was_offered_amx_runs_where_it_is_not() {
        let host = cpu(u32::MAX).usable();
        assert!(!has(&host, (7, 0, 3), 24));
        assert_eq!(cpu(u32::MAX).obstacle_on(&host), None);
    }

    #[test]
    fn another_counter_rate_needs_scaling() {
        let at = |tsc_khz, scales_tsc| Cpu { tsc_khz, scales_tsc, ..cpu(1) };
        for rate in [2_000_000, 3_000_000] {
            assert!(at(rate, true).obstacle_on(&at(2_500_000, false)).unwrap().contains("cannot be scaled"));
            assert_eq!(at(rate, false).obstacle_on(&at(2_500_000, true)), None);
        }
        for rate in [0, 2_500_600] {
            assert_eq!(at(rate, false).obstacle_on(&at(2_500_000, false)), None);
        }
    }

    #[test]
    fn another_kind_of_host_or_maker_is_an_obstacle() {
        assert_eq!(cpu(1).obstacle_on(&cpu(3)), None);
        let why = Cpu { is_pvm: true, ..cpu(1) }.obstacle_on(&cpu(1)).unwrap();
        assert!(why.contains("taken on a PVM host") && why.contains("this is a hardware KVM host"), "{why}");
        let intel = Cpu { vendor: "GenuineIntel".into(), ..cpu(1) };
        assert!(cpu(1).obstacle_on(&intel).unwrap().contains("by GenuineIntel"));
    }

    #[test]
    fn a_baseline_lets_a_guest_of_a_newer_host_move_to_an_older() {
        let newer = cpu(u32::MAX);
        let older = newer.limited_to(Baseline::V3);
        assert!(newer.obstacle_on(&older).unwrap().contains("CPUID 0x1.0, ECX"));
        assert!(newer.limited_to(Baseline::V4).obstacle_on(&older).is_some());
        assert_eq!(newer.limited_to(Baseline::V3).obstacle_on(&older), None);
        assert_eq!(newer.limited_to(Baseline::V2).obstacle_on(&older), None);
        assert!(Baseline::BITS.iter().all(|(_, word, _)| FEATURE_WORDS.contains(word)));
    }
}
