use std::fs::File;
use std::os::unix::fs::FileExt;

use aenv_overlaybd::{Checksums, Source};
use aenv_vmm_protocol::Reply;

use super::*;
use crate::devices::virtio::driver::{Driver, Segment};

const BLOCK: usize = PAGE as usize;
const OK: u8 = VIRTIO_BLK_S_OK as u8;
const FAILED: u8 = VIRTIO_BLK_S_IOERR as u8;

fn upper() -> UpperFiles {
    let writer = tempfile::tempfile().unwrap();
    UpperFiles { reader: writer.try_clone().unwrap(), writer }
}

fn upper_in_memory() -> UpperFiles {
    let writer = File::from(rustix::fs::memfd_create("upper", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
    UpperFiles { reader: writer.try_clone().unwrap(), writer }
}

/// Eight blocks, of which the first four hold sevens.
fn lower() -> File {
    let (mut raw, lower) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
    io::Write::write_all(&mut raw, &[[7; 4 * BLOCK], [0; 4 * BLOCK]].concat()).unwrap();
    aenv_overlaybd::import_raw(&raw, &lower).unwrap();
    lower
}

fn disk(upper: UpperFiles, limits: IoLimits) -> Block {
    disk_of(files(Some(upper)), limits)
}

fn files(upper: Option<UpperFiles>) -> DriveFiles {
    DriveFiles { lowers: vec![LowerFiles { layer: lower(), checksums: None }], upper, is_durable: false }
}

fn disk_of(files: DriveFiles, limits: IoLimits) -> Block {
    Block::new(DriveWiring::new(Notices::new().unwrap()).unwrap(), files, limits).unwrap()
}

/// The request's status, or 0xFF if the device has not answered.
fn request(driver: &mut Driver<Block>, kind: u32, sector: u64, data: &[Segment]) -> u8 {
    let status = offer(driver, kind, sector, data);
    driver.mmio.drain();
    driver.bytes(status, 1)[0]
}

/// Gives the address of the request's status.
fn offer(driver: &mut Driver<Block>, kind: u32, sector: u64, data: &[Segment]) -> u64 {
    let header = driver.buffer(&[u64::from(kind).to_le_bytes(), sector.to_le_bytes()].concat());
    let (status, ..) = driver.buffer(&[0xFF]);
    driver.offer(0, &[&[header], data, &[(status, 1, true)]].concat());
    driver.mmio.serve();
    status
}

fn read_all(driver: &mut Driver<Block>) -> Vec<u8> {
    let (address, len, _) = driver.buffer(&[0xEE; 8 * BLOCK + 512]);
    // Cut where no block ends, as a guest's direct I/O may be.
    let parts = [(address + 512, 1024, true), (address + 1536, len - 1536, true)];
    assert_eq!(request(driver, VIRTIO_BLK_T_IN, 0, &parts), OK);
    let bytes = driver.bytes(address + 512, 8 * BLOCK);
    assert!(bytes.chunks(BLOCK).all(|block| block.iter().all(|byte| *byte == block[0])));
    bytes.chunks(BLOCK).map(|block| block[0]).collect()
}

#[test]
fn a_read_joins_lowers_upper_and_zeros_before_and_after_sealing() {
    joins_and_seals(upper);
    joins_and_seals(upper_in_memory);
}

fn joins_and_seals(upper: fn() -> UpperFiles) {
    let mut driver = Driver::new(disk(upper(), IoLimits::default()));
    let aligned = driver.buffer(&[1; 2 * BLOCK]);
    assert_eq!(request(&mut driver, VIRTIO_BLK_T_OUT, 3 * 8, &[aligned]), OK);
    let (address, ..) = driver.buffer(&[2; 2 * BLOCK]);
    assert_eq!(request(&mut driver, VIRTIO_BLK_T_OUT, 7 * 8, &[(address + 100, 4096, false)]), OK);
    let range = driver.buffer(&[8u64.to_le_bytes(), 8u64.to_le_bytes()].concat());
    assert_eq!(request(&mut driver, VIRTIO_BLK_T_DISCARD, 0, &[range]), OK);
    assert_eq!(read_all(&mut driver), [7, 0, 7, 1, 1, 0, 0, 2]);

    assert!(driver.mmio.with_device(|block| block.seal(upper())).unwrap());
    assert!(!driver.mmio.with_device(|block| block.seal(upper())).unwrap());
    assert_eq!(read_all(&mut driver), [7, 0, 7, 1, 1, 0, 0, 2]);
    assert_eq!(driver.interrupts(), 5);
}

#[test]
fn a_read_only_disk_says_so_and_refuses_every_change() {
    let disk = disk_of(files(None), IoLimits::default());
    assert_ne!(disk.features() & 1 << VIRTIO_BLK_F_RO, 0);
    let mut driver = Driver::new(disk);
    let block = driver.buffer(&[1; BLOCK]);
    let range = driver.buffer(&[0u64.to_le_bytes(), 8u64.to_le_bytes()].concat());
    for (kind, data) in
        [(VIRTIO_BLK_T_OUT, block), (VIRTIO_BLK_T_DISCARD, range), (VIRTIO_BLK_T_WRITE_ZEROES, range)]
    {
        assert_eq!(request(&mut driver, kind, 0, &[data]), FAILED);
    }
    assert_eq!(read_all(&mut driver), [7, 7, 7, 7, 0, 0, 0, 0]);
}

#[test]
fn bad_requests_fail_and_change_nothing() {
    let mut driver = Driver::new(disk(upper(), IoLimits::default()));
    let block = driver.buffer(&[1; BLOCK]);
    for sector in [1, 8 * 8, u64::MAX / 512, u64::MAX] {
        assert_eq!(request(&mut driver, VIRTIO_BLK_T_OUT, sector, &[block]), FAILED, "sector {sector}");
    }
    assert_eq!(request(&mut driver, VIRTIO_BLK_T_OUT, 0, &[(block.0, 512, false)]), FAILED);
    assert_eq!(request(&mut driver, 99, 0, &[]), VIRTIO_BLK_S_UNSUPP as u8);
    assert_eq!(read_all(&mut driver), [7, 7, 7, 7, 0, 0, 0, 0]);
}

#[test]
fn a_write_that_the_host_refuses_leaves_the_old_bytes_visible() {
    let read_only = UpperFiles { writer: File::open("/dev/null").unwrap(), ..upper() };
    let mut driver = Driver::new(disk(read_only, IoLimits::default()));
    let block = driver.buffer(&[1; BLOCK]);
    assert_eq!(request(&mut driver, VIRTIO_BLK_T_OUT, 0, &[block]), FAILED);
    assert_eq!(read_all(&mut driver), [7, 7, 7, 7, 0, 0, 0, 0]);
}

#[test]
fn requests_over_the_rate_limit_stay_in_the_queue_and_survive_a_restore() {
    // The first block uses up more than an hour's allowance.
    let mut driver =
        Driver::new(disk(upper(), IoLimits { disk_bytes_per_second: Some(1), ..IoLimits::default() }));
    let (first, second) = (driver.room(BLOCK), driver.room(BLOCK));
    assert_eq!(request(&mut driver, VIRTIO_BLK_T_IN, 0, &[first]), OK);
    assert_eq!(request(&mut driver, VIRTIO_BLK_T_IN, 0, &[second]), 0xFF);
    driver.restore(disk(upper(), IoLimits::default()));
    driver.mmio.serve();
    driver.mmio.drain();
    assert_eq!(driver.bytes(second.0, BLOCK), [7; BLOCK]);
}

#[test]
fn a_buffer_outside_memory_stops_the_device_until_it_is_reset() {
    let mut driver = Driver::new(disk(upper(), IoLimits::default()));
    assert_eq!(request(&mut driver, VIRTIO_BLK_T_IN, 0, &[(1 << 40, 4096, true)]), 0xFF);
    assert_eq!(driver.status(), 15 | 0x40);
}

#[test]
fn unknown_flags_are_unsupported_and_a_failed_read_vouches_for_no_byte() {
    let mut driver = Driver::new(disk(upper(), IoLimits::default()));
    let (discard, zeroes, unsupported) =
        (VIRTIO_BLK_T_DISCARD, VIRTIO_BLK_T_WRITE_ZEROES, VIRTIO_BLK_S_UNSUPP as u8);
    for (block, kind, flags, status) in
        [(0, discard, 1, unsupported), (1, zeroes, 2, unsupported), (2, zeroes, 1, OK)]
    {
        let range = driver.buffer([block * 8, 0, 8, flags].map(u32::to_le_bytes).as_flattened());
        assert_eq!(request(&mut driver, kind, 0, &[range]), status);
    }
    assert_eq!(read_all(&mut driver), [7, 7, 0, 7, 0, 0, 0, 0]);
    driver.completed(0);
    let room = driver.room(BLOCK);
    assert_eq!(request(&mut driver, VIRTIO_BLK_T_IN, 1 << 20, &[room]), FAILED);
    assert_eq!(driver.completed(0), [[0u8; 0]]);
}

#[test]
fn a_driver_that_polls_gets_no_interrupt() {
    let mut driver = Driver::new(disk(upper(), IoLimits::default()));
    driver.refuse_interrupts(0);
    read_all(&mut driver);
    assert_eq!(driver.interrupts(), 0);
}

#[test]
fn a_stop_is_over_when_the_write_that_asks_for_it_returns() {
    use virtio_bindings::virtio_mmio::{VIRTIO_MMIO_QUEUE_READY, VIRTIO_MMIO_STATUS};
    for (register, status) in [(VIRTIO_MMIO_QUEUE_READY, 15), (VIRTIO_MMIO_STATUS, 0)] {
        let mut driver = Driver::new(disk(upper(), IoLimits::default()));
        driver.set(register, 0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                std::thread::sleep(std::time::Duration::from_millis(20));
                driver.mmio.serve();
            });
            driver.mmio.wait_for_stop(register);
            assert_eq!(driver.status(), status);
        });
        assert_eq!(request(&mut driver, VIRTIO_BLK_T_FLUSH, 0, &[]), 0xFF);
    }
}

/// The first byte of each block that the logs of these uppers give.
fn replayed(uppers: &[File]) -> Vec<u8> {
    let (out, mut bytes) = (tempfile::tempfile().unwrap(), vec![0; 8 * BLOCK]);
    if aenv_overlaybd::replay_flushes(uppers, 8 * PAGE, &out).unwrap() {
        let layer = aenv_overlaybd::Layer::open_plain(out).unwrap();
        aenv_overlaybd::Stack::new(vec![layer]).unwrap().read_into(&mut bytes, 0).unwrap();
    }
    bytes.into_iter().step_by(BLOCK).collect()
}

#[test]
fn what_a_durable_disk_has_flushed_or_sealed_outlives_it() {
    let [first, second] = [upper(), upper()];
    let kept = [&first, &second].map(|upper| upper.reader.try_clone().unwrap());
    let mut driver =
        Driver::new(disk_of(DriveFiles { is_durable: true, ..files(Some(first)) }, IoLimits::default()));
    let write = |driver: &mut Driver<Block>, block: u8| {
        let data = driver.buffer(&[block; BLOCK]);
        assert_eq!(request(driver, VIRTIO_BLK_T_OUT, u64::from(block) * 8, &[data]), OK);
    };
    write(&mut driver, 1);
    assert_eq!(replayed(&kept), [0; 8]);
    assert_eq!(request(&mut driver, VIRTIO_BLK_T_FLUSH, 0, &[]), OK);
    assert_eq!(replayed(&kept), [0, 1, 0, 0, 0, 0, 0, 0]);
    write(&mut driver, 2);
    assert!(driver.mmio.with_device(|block| block.seal(second)).unwrap());
    write(&mut driver, 3);
    assert_eq!(request(&mut driver, VIRTIO_BLK_T_FLUSH, 0, &[]), OK);
    assert_eq!(replayed(&kept), [0, 1, 2, 3, 0, 0, 0, 0]);
    assert_eq!(read_all(&mut driver), [7, 1, 2, 3, 0, 0, 0, 0]);
}

#[test]
fn a_driver_that_cannot_flush_has_each_write_made_durable() {
    let mut driver = Driver::new(disk(upper(), IoLimits::default()));
    let upper = upper();
    let kept = upper.reader.try_clone().unwrap();
    driver.restore(disk_of(DriveFiles { is_durable: true, ..files(Some(upper)) }, IoLimits::default()));
    let data = driver.buffer(&[9; BLOCK]);
    assert_eq!(request(&mut driver, VIRTIO_BLK_T_OUT, 8, &[data]), OK);
    assert_eq!(replayed(&[kept]), [0, 9, 0, 0, 0, 0, 0, 0]);
}

#[test]
fn after_a_failed_flush_no_flush_succeeds() {
    // It takes writes, and cannot be synced.
    let writer = File::options().write(true).open("/dev/null").unwrap();
    let files = DriveFiles { is_durable: true, ..files(Some(UpperFiles { writer, ..upper() })) };
    let mut driver = Driver::new(disk_of(files, IoLimits::default()));
    let data = driver.buffer(&[9; BLOCK]);
    assert_eq!(request(&mut driver, VIRTIO_BLK_T_OUT, 0, &[data]), OK);
    for _ in 0..2 {
        assert_eq!(request(&mut driver, VIRTIO_BLK_T_FLUSH, 0, &[]), FAILED);
    }
}

#[test]
fn a_write_waits_for_room_on_the_host_even_through_a_restore() {
    let full = IoLimits { free_bytes: Some(u64::MAX), ..IoLimits::default() };
    let mut driver = Driver::new(disk(upper(), full));
    let data = driver.buffer(&[1; BLOCK]);
    let status = offer(&mut driver, VIRTIO_BLK_T_OUT, 0, &[data]);
    driver.mmio.drain();
    driver.restore(disk(upper(), full));
    driver.mmio.serve();
    assert_eq!(driver.bytes(status, 1), [0xFF]);
    driver.mmio.with_device(|block| block.set_free_bytes(0));
    driver.mmio.serve();
    driver.mmio.drain();
    assert_eq!(driver.bytes(status, 1), [OK]);
    assert_eq!(read_all(&mut driver), [1, 7, 7, 7, 0, 0, 0, 0]);
}

#[test]
fn a_damaged_page_is_never_served_and_is_waited_for() {
    let (layer, checksums, notices) =
        (lower(), Checksums(tempfile::tempfile().unwrap()), Notices::new().unwrap());
    checksums.compute([3; 16], &layer).unwrap();
    let lowers = vec![LowerFiles { layer: layer.try_clone().unwrap(), checksums: Some(checksums.0) }];
    let wiring = DriveWiring::new(notices.clone()).unwrap();
    let mut driver = Driver::new(
        Block::new(wiring, DriveFiles { lowers, ..files(Some(upper())) }, IoLimits::default()).unwrap(),
    );
    // In the disk's second block.
    layer.write_all_at(&[8], 2 * PAGE + 100).unwrap();
    let room = driver.room(BLOCK);
    assert_eq!(request(&mut driver, VIRTIO_BLK_T_IN, 0, &[room]), OK);
    assert_eq!(request(&mut driver, VIRTIO_BLK_T_IN, 8, &[room]), FAILED);
    assert!(matches!(notices.take()[..], [Reply::Damaged(id)] if id == [3; 16]));

    let status = offer(&mut driver, VIRTIO_BLK_T_IN, 8, &[room]);
    while !driver.mmio.with_device(|block| block.disk.awaits_repair()) {
        driver.mmio.serve();
    }
    assert_eq!(driver.bytes(status, 1), [0xFF]);
    layer.write_all_at(&[7], 2 * PAGE + 100).unwrap();
    driver.mmio.serve();
    assert_eq!((driver.bytes(status, 1), driver.bytes(room.0, BLOCK)), (vec![OK], vec![7; BLOCK]));
}

#[test]
fn a_replaced_drive_forgets_what_was_written_to_the_old_one() {
    let mut driver = Driver::new(disk(upper(), IoLimits::default()));
    let data = driver.buffer(&[1; BLOCK]);
    assert_eq!(request(&mut driver, VIRTIO_BLK_T_OUT, 0, &[data]), OK);
    driver.mmio.with_device(|block| block.replace(files(Some(upper())))).unwrap();
    assert_eq!(request(&mut driver, VIRTIO_BLK_T_OUT, 5 * 8, &[data]), OK);
    assert_eq!(read_all(&mut driver), [7, 7, 7, 7, 0, 1, 0, 0]);
}
