//! The control protocol, in both directions: a message arrives as the same however its bytes are cut up, takes
//! memory in proportion to its size, and leaves the next one alone.

use std::fmt::Debug;
use std::io::{self, ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use aenv_fuzz_kit::{Choices, Harness, allocating_at_most, file_of};
use aenv_vmm_protocol::*;
use serde::Serialize;
use serde::de::DeserializeOwned;

/// What a VMM reads.
pub const REQUESTS: Harness = Harness { seeds: requests, run: |input| receive(input, use_request) };
/// What the server reads from a VMM that may have been taken over.
pub const REPLIES: Harness = Harness { seeds: replies, run: |input| receive(input, use_reply) };

const HEADER_BYTES: usize = 8;
const LARGEST_BODY: usize = 8 << 20;

fn framed(message: &impl Serialize) -> Vec<u8> {
    let ((near, mut far), mut bytes) = (UnixStream::pair().unwrap(), Vec::new());
    Outgoing::new(message, Descriptors::default()).unwrap().send(near).unwrap();
    far.read_to_end(&mut bytes).unwrap();
    bytes
}

fn fd() -> Fd {
    Descriptors::default().add(file_of(&[]))
}

fn cpu() -> Cpu {
    Cpu {
        vendor: "AuthenticAMD".into(),
        features: vec![7; FEATURE_WORDS.len()],
        tsc_khz: 9,
        ..Cpu::default()
    }
}

fn requests() -> Vec<Vec<u8>> {
    let (fd, shape) = (fd(), Shape { vcpus: 2, memory_bytes: 1 << 30, drives: 1 });
    let (upper, stored_fds) = (|| Upper { writer: fd, reader: fd }, || [("kept".into(), fd)].into());
    let drive = || Drive { lowers: vec![fd], checksums: vec![Some(fd)], upper: upper(), is_durable: true };
    let backends = || Backends {
        modules_checksums: Some(fd),
        drives: vec![drive()],
        modules: Some(fd),
        tap: Some(fd),
        limits: IoLimits { upper_bytes: Some(1 << 30), ..IoLimits::default() },
        stored_fds: stored_fds(),
    };
    let (kvm, console_input, dials, listener, stored_fds) = (fd, fd, fd, Some(fd), stored_fds());
    let memory = MemoryTarget {
        layer: fd,
        channel: fd,
        previous_kept: true,
        kind: LayerKind::Early,
        is_for_fork: true,
    };
    let extra_cmdline = "quiet".into();
    let requests = [
        Request::Prepare(Prepare {
            is_for_pool: false,
            shape,
            kvm,
            userfaultfd_device: None,
            console_input,
            dials,
            listener,
            stored_fds,
        }),
        Request::Boot(Boot {
            kernel: fd,
            initramfs: None,
            extra_cmdline,
            cpu: Some(cpu()),
            pagemap: Some(fd),
            backends: backends(),
        }),
        Request::MapMemory { sources: vec![fd], mappings: vec![Mapping(0, PAGE, Some((0, PAGE)))] },
        Request::Restore { state: vec![1; 20], backends: backends() },
        Request::Capture(Capture { memory: Some(memory), next_uppers: vec![upper()], resume: true }),
        Request::BeginRewind { previous_kept: true, has_shadow_paging: true },
        Request::Rewind(Rewind {
            layers: vec![(fd, Some(fd))],
            patches: vec![Patch(Mapping(0, PAGE, Some((0, PAGE))), true)],
            drives: vec![Some(drive()), None],
            state: vec![1; 20],
            has_shadow_paging: true,
        }),
        Request::Remap { sources: vec![fd], mappings: vec![Mapping(0, PAGE, None)], previous_kept: true },
        Request::Resume,
        Request::ReplaceLowers { drive: 0, lowers: vec![fd], checksums: vec![None] },
        Request::ReplaceDrive { drive: 1, with: drive() },
        Request::SetFreeBytes(1 << 30),
        Request::Prefetch { read: vec![PageRun(1, 300)], write: vec![PageRun(70_000, 2)] },
        Request::Written { most_runs: 4096 },
    ];
    requests.iter().map(framed).collect()
}

fn replies() -> Vec<Vec<u8>> {
    let runs = || vec![PageRun(1, 300), PageRun(70_000, 2)];
    let frozen =
        Frozen { state: vec![1; 20], early_index: Some(EarlyIndex { written: runs(), freed: runs() }) };
    let replies = [
        Reply::Prepared { ram_address: 1 << 40, userfaultfd: Some(fd()), cpu: cpu() },
        Reply::Captured(Captured { sealed: vec![true, false], frozen: Ok(frozen) }),
        Reply::Captured(Captured { sealed: Vec::new(), frozen: Err("no room".into()) }),
        Reply::Written { pages: 302, runs: runs() },
        Reply::Changed(Changed { pages: Some(runs()), drives: vec![true] }),
        Reply::Done,
        Reply::Failed("it does not fit".into()),
        Reply::GuestBooted,
        Reply::Stopped(StopReason::Fault("an unknown exit".into())),
        Reply::Damaged([7; 16]),
        Reply::Adopted(Standing {
            revision: 1,
            is_frozen: true,
            seals: vec![3],
            stored_fds: [("dials".into(), fd())].into(),
        }),
    ];
    replies.iter().map(framed).collect()
}

fn use_request(request: &Request) {
    if let Request::Prepare(Prepare { shape, .. }) = request {
        assert!(shape.validate().is_err() || shape.vcpus > 0 && shape.memory_bytes.is_multiple_of(PAGE));
    }
}

fn use_reply(reply: &Reply) {
    if let Reply::Prepared { cpu, userfaultfd, .. } = reply {
        assert_eq!(cpu.limited_to(Baseline::V2).obstacle_on(cpu), None);
        assert!(userfaultfd.is_none_or(|fd| Descriptors::default().take::<std::fs::File>(fd).is_err()));
    }
}

/// The first message in `stream`, which arrives in `pieces`; and what is left unread.
fn first_message<T: DeserializeOwned>(stream: &[u8], pieces: usize) -> io::Result<(T, Vec<u8>)> {
    let ((mut near, mut far), mut incoming) = (UnixStream::pair().unwrap(), Incoming::default());
    far.set_nonblocking(true).unwrap();
    let mut outcome = Err(ErrorKind::WouldBlock.into());
    for piece in stream.chunks(stream.len().div_ceil(pieces).max(1)) {
        near.write_all(piece).unwrap();
        if outcome.as_ref().is_err_and(|error: &io::Error| error.kind() == ErrorKind::WouldBlock) {
            outcome = incoming.receive::<T>(&far);
        }
    }
    near.shutdown(std::net::Shutdown::Write).unwrap();
    let mut rest = Vec::new();
    far.read_to_end(&mut rest).unwrap();
    outcome.map(|(message, _)| (message, rest))
}

fn receive<T: Serialize + DeserializeOwned + Debug>(input: &[u8], put_to_use: fn(&T)) -> bool {
    let mut stream = input[..input.len().min(32 << 10)].to_vec();
    let _ = allocating_at_most(LARGEST_BODY + (2 << 20), || first_message::<T>(&stream, 1));

    let Some(body) = stream.len().checked_sub(HEADER_BYTES) else { return false };
    stream[4..HEADER_BYTES].copy_from_slice(&(body as u32).to_le_bytes());
    stream.extend(b"next");
    // serde sets aside up to a mebibyte for each list that claims to be long.
    let receive = |pieces| allocating_at_most((4 << 20) + 64 * body, || first_message::<T>(&stream, pieces));
    let (whole, cut) = (receive(1), receive(2 + Choices(&input[input.len() - 1..]).below(8)));
    assert_eq!(format!("{whole:?}"), format!("{cut:?}"));
    let Ok((message, rest)) = whole else { return false };
    assert_eq!(rest, b"next");
    put_to_use(&message);
    let (again, _) = first_message::<T>(&framed(&message), 1).unwrap();
    assert_eq!(format!("{again:?}"), format!("{message:?}"));
    true
}

#[test]
fn seeded_control() {
    aenv_fuzz_kit::target(&[(REQUESTS, 1000), (REPLIES, 1000)]);
}
