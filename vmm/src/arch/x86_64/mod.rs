//! An x86-64 machine with no firmware and no legacy devices but a serial port.
//!
//! KVM and PVM hosts share this code: it saves every MSR that KVM lists, and assumes no two-level paging.

mod acpi;
mod boot;
mod cpuid;
mod msr;
mod platform;
mod premap;
mod vcpu_state;

pub use boot::{BootImages, load};
pub use platform::{Platform, PlatformState};
pub use vcpu_state::VcpuState;
