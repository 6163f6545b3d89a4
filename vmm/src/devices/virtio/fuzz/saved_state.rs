//! Saved state under a repaired checksum. What decodes is stable when it is saved again, and each device that
//! takes its part can serve a request. What only KVM interprets is not given to it.

use aenv_fuzz_kit::{Choices, allocating_at_most, file_of};
use ciborium::cbor;
use kvm_bindings::*;

use super::queues::{Guest, Subject};
use super::subjects::{Drive, Entropy, Pages, Streams, Tap};
use crate::devices::DevicesState;
use crate::devices::interrupt::Line;
use crate::devices::serial::Serial;
use crate::devices::virtio::TransportState;
use crate::state::MachineState;

fn transport<S: Subject>() -> Option<TransportState> {
    Some(Guest::<S>::new(!0).driver.mmio.save())
}

pub fn seeds() -> Vec<Vec<u8>> {
    let vcpu = cbor!({
        "mp_state" => kvm_mp_state::default(), "regs" => kvm_regs::default(), "sregs" => kvm_sregs::default(),
        "xsave" => kvm_xsave::default(), "xcrs" => kvm_xcrs::default(), "debug_regs" => kvm_debugregs::default(),
        "lapic" => kvm_lapic_state::default(), "msrs" => [[0x10, 1000]], "events" => kvm_vcpu_events::default(),
    });
    let state = |vcpus: Vec<ciborium::Value>, transports| {
        let cpu =
            cbor!({ "host" => "Kvm", "cpuid" => [kvm_cpuid_entry2::default()], "tsc_khz" => 2_000_000 });
        let controllers = vec![kvm_irqchip::default(); vcpus.len()];
        let platform =
            cbor!({ "cpu" => cpu.unwrap(), "clock_ns" => 5, "interrupt_controllers" => controllers });
        let vsock = cbor!({ "next_host_port" => 70_000, "to_reset" => [[69_999, 80]] });
        let serial = Serial::new(Line::new(|| ()), file_of(&[]), None).unwrap().save();
        let state = MachineState {
            memory_bytes: 1 << 30,
            platform: platform.unwrap().deserialized().unwrap(),
            vcpus: vcpus.iter().map(|vcpu| vcpu.deserialized().unwrap()).collect(),
            devices: DevicesState { serial, vsock: vsock.unwrap().deserialized().unwrap(), transports },
        };
        state.encode().unwrap()
    };
    let by_slot = [
        transport::<Entropy>,
        transport::<Streams>,
        transport::<Tap>,
        transport::<Pages>,
        transport::<Drive>,
    ];
    let alone =
        (0..by_slot.len()).map(|slot| state(Vec::new(), [vec![None; slot], vec![by_slot[slot]()]].concat()));
    alone.chain([state(vec![vcpu.unwrap()], Vec::new())]).collect()
}

/// Whether the device took its state, if it has any.
fn resume<S: Subject>(
    saved: Option<&TransportState>,
    device: impl FnOnce(&mut Guest<S>) -> S::Device,
) -> bool {
    let Some(saved) = saved else { return true };
    let mut guest = Guest::<S>::new(!0);
    (0..3).for_each(|kind| guest.offer(&mut Choices(&[kind, kind])));
    let device = device(&mut guest);
    if guest.driver.restore_from(device, saved).is_err() {
        return false;
    }
    guest.subject.stir(&guest.driver, &mut Choices(&[]));
    guest.driver.mmio.serve();
    guest.driver.bring_up(guest.features, &[]);
    true
}

fn fresh<S: Subject>(guest: &mut Guest<S>) -> S::Device {
    guest.subject.device(&guest.driver.ram, guest.features)
}

pub fn run(input: &[u8]) -> bool {
    let mut bytes = input.to_vec();
    if let Some((header, body)) = bytes.split_first_chunk_mut::<16>() {
        header[12..].copy_from_slice(&crc32c::crc32c(body).to_le_bytes());
    }
    // serde sets aside up to a mebibyte for each list that claims to be long; one byte can be an interrupt controller.
    let bound = (4 << 20) + 4 * size_of::<kvm_irqchip>() * bytes.len();
    let Ok(state) = allocating_at_most(bound, || MachineState::decode(&bytes)) else { return false };
    let encoded = state.encode().unwrap();
    assert!(MachineState::decode(&encoded).unwrap().encode().unwrap() == encoded);

    let DevicesState { serial, vsock, transports } = &state.devices;
    if let Ok(mut serial) = Serial::new(Line::new(|| ()), file_of(b"typed"), Some(serial)) {
        serial.refill();
        (0..8).for_each(|register| _ = serial.read(register));
    }
    let saved = |slot: usize| transports.get(slot)?.as_ref();
    let with_a_dial =
        |guest: &mut Guest<Streams>| (guest.subject.restored(Some(vsock)), guest.subject.dial()).0;
    resume::<Entropy>(saved(0), fresh)
        & resume(saved(1), with_a_dial)
        & resume::<Tap>(saved(2), fresh)
        & resume::<Pages>(saved(3), fresh)
        & resume::<Drive>(saved(4), fresh)
}

/// Every later release must restore these, which release 0.1.0 wrote: one for each device, each with the serial
/// port, and one with a vCPU.
#[test]
fn each_device_of_version_1_is_restored() {
    for (slot, name) in ["rng", "vsock", "net", "balloon", "block", "vcpu"].into_iter().enumerate() {
        let bytes = fixture(name);
        let state = MachineState::decode(&bytes).unwrap();
        assert!(
            state.devices.transports.get(slot).is_some_and(Option::is_some) || state.vcpus.len() == 1,
            "{name}"
        );
        assert!(run(&bytes), "{name}");
    }
}

/// That release's state of a Linux guest with a network and a volume.
#[test]
fn nothing_of_a_linux_guests_state_of_version_1_is_dropped() {
    fn assert_within(old: &ciborium::Value, new: &ciborium::Value) {
        use ciborium::Value::{Array, Map};
        match (old, new) {
            (Map(old), Map(new)) => old.iter().for_each(|(name, value)| {
                assert_within(value, &new.iter().find(|(other, _)| other == name).unwrap().1);
            }),
            (Array(old), Array(new)) if old.len() == new.len() => {
                old.iter().zip(new).for_each(|(old, new)| assert_within(old, new));
            }
            _ => assert_eq!(old, new),
        }
    }
    let (bytes, body) = (fixture("linux"), |bytes: &[u8]| ciborium::from_reader(&bytes[16..]).unwrap());
    let state = MachineState::decode(&bytes).unwrap();
    assert_eq!(state.devices.transports.iter().flatten().count(), 6);
    assert_within(&body(&bytes), &body(&state.encode().unwrap()));
}

fn fixture(name: &str) -> Vec<u8> {
    std::fs::read(format!("{}/fixtures/{name}-v1.state", env!("CARGO_MANIFEST_DIR"))).unwrap()
}
