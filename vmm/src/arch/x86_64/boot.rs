//! A cold boot by Linux's 64-bit protocol: the kernel starts in long mode at its ELF entry point.

use std::fs::File;
use std::io::{Seek, SeekFrom};

use kvm_bindings::{kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use linux_loader::loader::bootparam::{boot_e820_entry, boot_params};
use linux_loader::loader::{Elf, KernelLoader};
use vm_memory::{Bytes, GuestAddress, GuestMemoryBackend, GuestMemoryRegion};

use super::acpi;
use crate::error::{Context, Error};
use crate::layout;
use crate::memory::GuestMemory;

/// A panic resets the machine at once, which ends the VMM. Unless told to use the keyboard controller,
/// Linux on hardware-reduced ACPI tries EFI and then jumps into a BIOS that is not there.
const MACHINE_CMDLINE: &str = "console=ttyS0 panic=-1 reboot=k pci=off";
/// Null, unused, 64-bit code, data: the protocol asks for code at selector 0x10 and data at 0x18.
const GDT: [u64; 4] = [0, 0, 0x00AF_9B00_0000_FFFF, 0x00CF_9300_0000_FFFF];
const E820_RAM: u32 = 1;
const E820_RESERVED: u32 = 2;

pub struct BootImages {
    pub kernel: File,
    pub initramfs: Option<File>,
    pub extra_cmdline: String,
}

/// Fills memory for a boot, and returns the kernel's entry point.
pub fn load(
    memory: &GuestMemory,
    mut images: BootImages,
    vcpus: u8,
    virtio_slots: &[u8],
) -> Result<u64, Error> {
    let kernel = Elf::load(memory, None, &mut images.kernel, Some(GuestAddress(layout::HIGH_RAM))).map_err(
        |error| {
            Error::Boot(format!(
                "the kernel is no x86-64 ELF file (vmlinux), or memory is too small for it: {error}"
            ))
        },
    )?;
    let cmdline = format!("{MACHINE_CMDLINE} {}\0", images.extra_cmdline.trim());
    if cmdline.len() > layout::CMDLINE_MAX_BYTES {
        return Err(Error::Boot(format!(
            "the kernel's command line exceeds {} bytes",
            layout::CMDLINE_MAX_BYTES
        )));
    }

    let mut params = zero_page(memory);
    if let Some(initramfs) = &mut images.initramfs {
        let (address, len) = load_initramfs(memory, initramfs, kernel.kernel_end)?;
        (params.hdr.ramdisk_image, params.hdr.ramdisk_size) = (address, len);
    }
    let words = |words: &[u64]| words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<u8>>();
    [
        (layout::CMDLINE, cmdline.as_bytes()),
        (layout::ZERO_PAGE, vm_memory::ByteValued::as_slice(&params)),
        (layout::ACPI_TABLES, &acpi::tables(vcpus, virtio_slots)),
        (layout::GDT, &words(&GDT)),
        (layout::BOOT_PAGE_TABLES, &words(&page_tables())),
    ]
    .into_iter()
    .try_for_each(|(address, bytes)| memory.write_slice(bytes, GuestAddress(address)))
    .map_err(|error| Error::Boot(error.to_string()))?;
    Ok(kernel.kernel_load.0)
}

fn zero_page(memory: &GuestMemory) -> boot_params {
    let mut params = boot_params { acpi_rsdp_addr: layout::ACPI_TABLES, ..Default::default() };
    params.hdr.type_of_loader = 0xFF;
    params.hdr.boot_flag = 0xAA55;
    params.hdr.header = u32::from_le_bytes(*b"HdrS");
    params.hdr.kernel_alignment = 16 << 20;
    params.hdr.cmd_line_ptr = layout::CMDLINE as u32;
    let low = [(0, layout::RESERVED, E820_RAM), (layout::RESERVED, layout::HIGH_RAM, E820_RESERVED)];
    let high = memory.iter().map(|region| {
        (region.start_addr().0.max(layout::HIGH_RAM), region.start_addr().0 + region.len(), E820_RAM)
    });
    for (start, end, r#type) in low.into_iter().chain(high) {
        params.e820_table[usize::from(params.e820_entries)] =
            boot_e820_entry { addr: start, size: end - start, r#type };
        params.e820_entries += 1;
    }
    params
}

/// Puts it at the top of the RAM below the hole, and returns its address and length.
fn load_initramfs(memory: &GuestMemory, file: &mut File, kernel_end: u64) -> Result<(u32, u32), Error> {
    let len = file
        .seek(SeekFrom::End(0))
        .and_then(|len| file.rewind().map(|()| len))
        .context("read the initramfs")?;
    let top = memory.iter().next().map_or(0, |region| region.len());
    let address =
        top.checked_sub(len).map(|address| address & !0xFFF).filter(|&address| address >= kernel_end);
    let address =
        address.ok_or_else(|| Error::Boot("memory is too small for the kernel and its initramfs".into()))?;
    memory
        .read_exact_volatile_from(GuestAddress(address), file, len as usize)
        .map_err(|error| Error::Boot(format!("cannot read the initramfs: {error}")))?;
    Ok((address as u32, len as u32))
}

fn page_tables() -> Vec<u64> {
    const PRESENT_WRITABLE: u64 = 0x3;
    const LARGE: u64 = 0x80;
    let mut entries = vec![0; 2 * 512];
    entries[0] = (layout::BOOT_PAGE_TABLES + 0x1000) | PRESENT_WRITABLE;
    entries[512] = (layout::BOOT_PAGE_TABLES + 0x2000) | PRESENT_WRITABLE;
    entries.extend((0..512).map(|n| n << 21 | LARGE | PRESENT_WRITABLE));
    entries
}

/// Sets the first vCPU's registers. The others wait until the kernel starts them.
pub fn enter_kernel(vcpu: &VcpuFd, entry: u64) -> Result<(), Error> {
    let flat = kvm_segment { limit: u32::MAX, present: 1, s: 1, g: 1, ..Default::default() };
    let data = kvm_segment { selector: 0x18, type_: 0x3, db: 1, ..flat };
    let mut sregs = vcpu.get_sregs().context("read a vCPU's registers")?;
    sregs.cs = kvm_segment { selector: 0x10, type_: 0xB, l: 1, ..flat };
    [sregs.ds, sregs.es, sregs.fs, sregs.gs, sregs.ss] = [data; 5];
    (sregs.gdt.base, sregs.gdt.limit) = (layout::GDT, size_of_val(&GDT) as u16 - 1);
    sregs.idt.limit = 0;
    sregs.cr3 = layout::BOOT_PAGE_TABLES;
    sregs.cr4 = 1 << 5; // PAE
    sregs.cr0 = 1 << 31 | 1 << 4 | 1; // paging, ET, protection; caches on
    sregs.efer = 1 << 10 | 1 << 8; // long mode active and enabled
    vcpu.set_sregs(&sregs).context("set a vCPU's registers")?;
    let regs = kvm_regs {
        rip: entry,
        rsp: layout::BOOT_STACK,
        rsi: layout::ZERO_PAGE,
        rflags: 2,
        ..Default::default()
    };
    vcpu.set_regs(&regs).context("set a vCPU's registers")
}
