//! The ACPI tables that tell a kernel its CPUs and devices.
//!
//! The machine is "hardware-reduced": no timer chip, no legacy interrupt controller, no PCI.

use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;
use acpi_tables::{Aml, aml};

use crate::layout;

const OEM: [u8; 6] = *b"AENV  ";
const TABLE: [u8; 8] = *b"AENVVMM ";
const NO_VGA: u16 = 1 << 2;
const NO_CMOS_CLOCK: u16 = 1 << 5;

/// The bytes to put at [`layout::ACPI_TABLES`]. They begin with the root pointer.
pub fn tables(vcpus: u8, virtio_slots: &[u8]) -> Vec<u8> {
    let mut bytes = vec![0; Rsdp::len()];
    let mut place = |table: &dyn Aml| {
        bytes.resize(bytes.len().next_multiple_of(16), 0);
        let address = layout::ACPI_TABLES + bytes.len() as u64;
        table.to_aml_bytes(&mut bytes);
        address
    };
    let dsdt = place(&dsdt(virtio_slots));
    let mut xsdt = XSDT::new(OEM, TABLE, 1);
    xsdt.add_entry(place(&fadt(dsdt).finalize()));
    xsdt.add_entry(place(&madt(vcpus)));
    let mut root = Vec::new();
    Rsdp::new(OEM, place(&xsdt)).to_aml_bytes(&mut root);
    bytes[..root.len()].copy_from_slice(&root);
    bytes
}

fn fadt(dsdt: u64) -> FADTBuilder {
    let port = |port: u16| GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, port.into());
    let mut fadt = FADTBuilder::new(OEM, TABLE, 1)
        .dsdt_64(dsdt)
        .flag(Flags::HwReducedAcpi)
        .flag(Flags::PwrButton)
        .flag(Flags::SlpButton)
        .flag(Flags::ResetRegSup);
    fadt.iapc_boot_arch = (NO_VGA | NO_CMOS_CLOCK).into();
    fadt.reset_reg = port(layout::RESET_PORT);
    fadt.reset_value = layout::RESET_VALUE;
    fadt.sleep_control_reg = port(layout::SLEEP_PORT);
    fadt.sleep_status_reg = port(layout::SLEEP_PORT);
    fadt
}

fn madt(vcpus: u8) -> MADT {
    let mut madt = MADT::new(OEM, TABLE, 1, LocalInterruptController::Address(layout::LOCAL_APIC));
    for id in 0..vcpus {
        madt.add_structure(ProcessorLocalApic::new(id, id, EnabledStatus::Enabled));
    }
    madt.add_structure(IoApic::new(0, layout::IO_APIC, 0));
    madt
}

fn dsdt(virtio_slots: &[u8]) -> Sdt {
    let name = |path: &str, value: &dyn Aml| aml::Name::new(path.into(), value);
    let resources = |parts: &[&dyn Aml]| name("_CRS", &aml::ResourceTemplate::new(parts.to_vec()));
    let edge_interrupt = |line| aml::Interrupt::new(true, true, false, false, line);
    let mut code = Vec::new();
    let mut device = |id: &str, parts: &[&dyn Aml]| {
        aml::Device::new(format!("\\_SB_.{id}").as_str().into(), parts.to_vec()).to_aml_bytes(&mut code);
    };

    let serial_ports = aml::IO::new(layout::SERIAL_PORT, layout::SERIAL_PORT, 1, 8);
    let serial = resources(&[&edge_interrupt(layout::SERIAL_IRQ), &serial_ports]);
    device("COM1", &[&name("_HID", &aml::EISAName::new("PNP0501")), &name("_UID", &aml::ZERO), &serial]);

    for &slot in virtio_slots {
        let window =
            aml::Memory32Fixed::new(true, layout::virtio_address(slot) as u32, layout::VIRTIO_STRIDE as u32);
        let wiring = resources(&[&window, &edge_interrupt(layout::virtio_irq(slot))]);
        let identity = [name("_HID", &"LNRO0005"), name("_UID", &slot), name("_CCA", &aml::ONE)];
        device(&format!("V{slot:03}"), &[&identity[0], &identity[1], &identity[2], &wiring]);
    }

    let address = name("ADDR", &aml::Package::new(vec![&(layout::GENERATION_ID as u32), &aml::ZERO]));
    device("VGEN", &[&name("_HID", &"VMGENCTR"), &name("_CID", &"VM_Gen_Counter"), &address]);
    let generation = aml::Path::new("\\_SB_.VGEN");
    let notify = aml::Notify::new(&generation, &0x80u8);
    let on_event = aml::Method::new("_EVT".into(), 1, true, vec![&notify]);
    let line = resources(&[&edge_interrupt(layout::GENERATION_IRQ)]);
    device("GED_", &[&name("_HID", &"ACPI0013"), &line, &on_event]);

    name("_S5_", &aml::Package::new(vec![&5u8, &aml::ZERO])).to_aml_bytes(&mut code);
    let mut dsdt = Sdt::new(*b"DSDT", 36, 6, OEM, TABLE, 1);
    dsdt.append_slice(&code);
    dsdt
}
