//! Where things are in the guest's physical memory, I/O ports and interrupt lines.
//!
//! Restored guests have these numbers in their memory, so none may ever change.

pub const GDT: u64 = 0x500;
pub const ZERO_PAGE: u64 = 0x7000;
pub const BOOT_STACK: u64 = 0x8FF0;
/// Three pages, which map the first GiB to itself.
pub const BOOT_PAGE_TABLES: u64 = 0x9000;
pub const CMDLINE: u64 = 0x2_0000;
pub const CMDLINE_MAX_BYTES: usize = 2048;
/// From here to [`HIGH_RAM`] is kept from the guest's allocator.
pub const RESERVED: u64 = 0x9_F000;
pub const GENERATION_ID: u64 = 0xD_F000;
pub const ACPI_TABLES: u64 = 0xE_0000;
pub const HIGH_RAM: u64 = 0x10_0000;

const HOLE_START: u64 = 3 << 30;
const HOLE_END: u64 = 4 << 30;
pub const VIRTIO_BASE: u64 = 0xD000_0000;
pub const VIRTIO_STRIDE: u64 = 0x200;
pub const IO_APIC: u32 = 0xFEC0_0000;
pub const LOCAL_APIC: u32 = 0xFEE0_0000;
pub const KVM_TSS: usize = 0xFFFB_D000;

pub const SERIAL_PORT: u16 = 0x3F8;
/// Writing [`RESET_VALUE`] here resets the machine, as on a PC's keyboard controller.
pub const RESET_PORT: u16 = 0x64;
pub const RESET_VALUE: u8 = 0xFE;
/// ACPI's sleep register. The only sleep state is off.
pub const SLEEP_PORT: u16 = 0x600;
pub const SLEEP_ENABLE: u8 = 1 << 5;

/// The slot of the disk with the kernel's modules. The slots before it take all lines from
/// [`FIRST_VIRTIO_IRQ`] up, so it has the line of a PC's second serial port.
pub const MODULES_SLOT: u8 = 18;
const MODULES_IRQ: u32 = 3;
pub const SERIAL_IRQ: u32 = 4;
pub const GENERATION_IRQ: u32 = 5;
const FIRST_VIRTIO_IRQ: u32 = 6;

/// The registers of the virtio device in `slot`.
pub const fn virtio_address(slot: u8) -> u64 {
    VIRTIO_BASE + slot as u64 * VIRTIO_STRIDE
}

/// The interrupt line of the virtio device in `slot`.
pub const fn virtio_irq(slot: u8) -> u32 {
    if slot == MODULES_SLOT { MODULES_IRQ } else { FIRST_VIRTIO_IRQ + slot as u32 }
}

/// Where the guest sees the RAM at `offset`.
pub const fn ram_address(offset: u64) -> u64 {
    if offset < HOLE_START { offset } else { offset - HOLE_START + HOLE_END }
}

/// The start and length of each range of RAM in a guest that has `bytes` of it.
pub fn ram_ranges(bytes: u64) -> Vec<(u64, u64)> {
    let mut ranges = vec![(0, bytes.min(HOLE_START))];
    if bytes > HOLE_START {
        ranges.push((HOLE_END, bytes - HOLE_START));
    }
    ranges
}
