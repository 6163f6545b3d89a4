//! A guest's processors and memory, and the bounds on them.

use std::fmt;
use std::ops::RangeInclusive;

use aenv_vmm_protocol::Shape;
use serde::{Deserialize, Serialize};

use crate::{Invalid, Result};

const VCPUS: RangeInclusive<u32> = 1..=32;
const MEMORY_MIB: RangeInclusive<u32> = 128..=512 << 10;

/// A guest's processors and memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Size {
    /// The number of processors.
    pub vcpus: u8,
    /// The memory, in MiB.
    pub memory_mib: u32,
}

impl Size {
    /// A size that a guest can have.
    pub fn new(vcpus: u32, memory_mib: u32) -> Result<Size> {
        for (what, value, range) in [("cpuCount", vcpus, VCPUS), ("memoryMB", memory_mib, MEMORY_MIB)] {
            if !range.contains(&value) {
                let (min, max) = range.into_inner();
                return Err(Invalid(format!("{what} must be from {min} to {max}, not {value}")));
            }
        }
        Ok(Size { vcpus: vcpus as u8, memory_mib })
    }

    /// The shape of a VMM for a guest of this size without further drives.
    pub fn shape(self) -> Shape {
        Shape { vcpus: self.vcpus, memory_bytes: self.memory_bytes(), drives: 1 }
    }

    /// The memory, in bytes.
    pub fn memory_bytes(self) -> u64 {
        u64::from(self.memory_mib) << 20
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} vCPU, {} MiB", self.vcpus, self.memory_mib)
    }
}

/// The parts of a size that a client chose.
#[derive(Clone, Copy, Debug, Default)]
pub struct SizeRequest {
    /// The number of processors.
    pub vcpus: Option<u32>,
    /// The memory, in MiB.
    pub memory_mib: Option<u32>,
}

impl SizeRequest {
    /// The chosen size, completed from `default`. A choice must be within `max`.
    pub fn resolve(self, default: Size, max: Size) -> Result<Size> {
        let size = Size::new(
            self.vcpus.unwrap_or(default.vcpus.into()),
            self.memory_mib.unwrap_or(default.memory_mib),
        )?;
        if size != default && (size.vcpus > max.vcpus || size.memory_mib > max.memory_mib) {
            return Err(Invalid(format!("{size} is more than this node gives a sandbox: {max}")));
        }
        Ok(size)
    }
}
