//! Real devices, which need a node: it has ublk, and `aenv-storage` on its path.
#![allow(clippy::unwrap_used)]

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use aenv_overlaybd::zfile::{self, Algorithm, Options};
use aenv_overlaybd::{LayerWriter, Source};
use aenv_ublk::{Content, Device, Spec, Storage};
use rustix::process::{Pid, Signal, kill_process};

const SIZE: usize = 8 << 20;

/// Device numbers are the host's, so the tests that watch them take turns.
static HOST: std::sync::Mutex<()> = std::sync::Mutex::new(());

struct Fixture {
    dir: tempfile::TempDir,
    _turn: std::sync::MutexGuard<'static, ()>,
}

impl Fixture {
    fn new() -> Self {
        let _turn = HOST.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        Self { dir: tempfile::tempdir().unwrap(), _turn }
    }

    fn records(&self) -> PathBuf {
        self.dir.path().join("devices")
    }

    fn start(&self) -> Storage {
        Storage::start(Path::new("aenv-storage"), &self.records()).unwrap()
    }

    fn layer(&self, name: &str, offset: usize, data: &[u8]) -> PathBuf {
        let path = self.dir.path().join(name);
        let file = File::create(&path).unwrap();
        let mut writer = LayerWriter::new(&file, SIZE as u64).unwrap();
        writer.write(offset as u64, data).unwrap();
        writer.seal().unwrap();
        path
    }

    fn compressed(&self, layer: &Path) -> PathBuf {
        let path = layer.with_extension("zfile");
        let options = Options { algorithm: Algorithm::Zstd, block_size: 4096, checksums: true };
        zfile::compress(&File::open(layer).unwrap(), &File::create(&path).unwrap(), options).unwrap();
        path
    }

    /// The storage process that this fixture started.
    fn process(&self) -> Pid {
        let ours = |pid: &i32| {
            let command = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
            command.ends_with(format!("{}\0", self.records().display()).as_bytes())
        };
        let pids =
            fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        Pid::from_raw({ pids }.find(ours).unwrap()).unwrap()
    }
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|i| (i / 509) as u8).collect()
}

fn attach(storage: &Storage, layers: &[&PathBuf]) -> Device {
    let content = Content::Stack(layers.iter().copied().cloned().collect());
    storage.attach(Spec { content, margin: 0 }).unwrap()
}

fn exists(device: &Path) -> bool {
    Path::new(&device.to_str().unwrap().replace("ublkb", "ublkc")).exists()
}

fn wait_until(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "timed out");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[test]
fn serves_stacks_and_layers_read_only() {
    let fixture = Fixture::new();
    let storage = fixture.start();
    let lower = fixture.layer("lower", 4096, &pattern(3 << 20));
    // A partition table, which the host must not believe.
    let mut sector = [0; 512];
    sector[446..462].copy_from_slice(&[0, 0, 0, 0, 0x83, 0, 0, 0, 8, 0, 0, 0, 8, 0, 0, 0]);
    sector[510..].copy_from_slice(&[0x55, 0xAA]);
    let upper = fixture.layer("upper", 0, &[&sector[..], &[9; 8192]].concat());
    let mut expected = vec![0; SIZE];
    expected[4096..][..3 << 20].copy_from_slice(&pattern(3 << 20));
    expected[..512].copy_from_slice(&sector);
    expected[512..][..8192].fill(9);

    let stack = attach(&storage, &[&fixture.compressed(&lower), &upper]);
    assert!(fs::read(stack.path()).unwrap() == expected);
    assert!(File::options().write(true).open(stack.path()).and_then(|file| file.write_at(&[1], 0)).is_err());
    assert!(!Path::new(&format!("{}p1", stack.path().display())).exists());

    // Not cached, so read directly.
    let file = File::open(&lower).unwrap();
    file.sync_all().unwrap();
    rustix::fs::fadvise(&file, 0, None, rustix::fs::Advice::DontNeed).unwrap();
    for path in [lower.clone(), lower.with_extension("zfile")] {
        let device = storage.attach(Spec { content: Content::Layer(path), margin: 8192 }).unwrap();
        let shown = fs::read(device.path()).unwrap();
        assert!(shown == [&[0; 8192], &fs::read(&lower).unwrap()[..], &[0; 8192]].concat());
    }
}

#[test]
fn damage_is_an_error_and_never_zeros() {
    let fixture = Fixture::new();
    let storage = fixture.start();
    let plain = fixture.layer("layer", 0, &pattern(SIZE));
    let packed = fixture.compressed(&plain);
    let file = File::options().read(true).write(true).open(&packed).unwrap();
    file.write_all_at(&[0xFF; 8], file.size().unwrap() / 2).unwrap();
    let (damaged, whole) = (attach(&storage, &[&packed]), attach(&storage, &[&plain]));
    assert_eq!(fs::read(damaged.path()).unwrap_err().raw_os_error(), Some(libc::EIO));
    assert!(fs::read(whole.path()).unwrap() == pattern(SIZE));

    file.set_len(2000).unwrap();
    let error = storage.attach(Spec { content: Content::Layer(packed), margin: 0 }).unwrap_err().to_string();
    assert!(error.contains("layer.zfile") && error.contains("truncated"), "{error}");
}

#[test]
fn many_devices_show_their_own_bytes_and_leave_nothing() {
    let fixture = Fixture::new();
    let storage = fixture.start();
    // The second round gets the first one's numbers.
    for round in [0, 100] {
        let devices: Vec<_> = (1..=40)
            .map(|i| {
                (
                    round + i,
                    attach(&storage, &[&fixture.layer(&format!("{round}-{i}"), 0, &[round + i; 512])]),
                )
            })
            .collect();
        for (byte, device) in &devices {
            let mut first = [0];
            device.file().read_exact_at(&mut first, 0).unwrap();
            assert_eq!(first, [*byte]);
        }
        let paths: Vec<PathBuf> = devices.into_iter().map(|(_, device)| device.path().to_owned()).collect();
        wait_until(|| !paths.iter().any(|path| exists(path)));
    }
    let process = fixture.process();
    drop(storage);
    assert!(rustix::process::test_kill_process(process).is_err());
    assert_eq!(fs::read_dir(fixture.records()).unwrap().count(), 1, "only the socket is left");
}

#[test]
fn readers_only_stall_when_the_process_dies() {
    let fixture = Fixture::new();
    let storage = fixture.start();
    let layer = fixture.layer("layer", 0, &pattern(SIZE));
    let devices = [(); 3].map(|()| attach(&storage, &[&layer]));
    for device in &devices {
        let process = fixture.process();
        kill_process(process, Signal::STOP).unwrap();
        std::thread::scope(|scope| {
            let reader = scope.spawn(|| fs::read(device.path()).unwrap());
            let inflight = format!("/sys/block/{}/inflight", device.path().file_name().unwrap().display());
            wait_until(|| !fs::read_to_string(&inflight).unwrap().trim().starts_with('0'));
            kill_process(process, Signal::KILL).unwrap();
            assert!(reader.join().unwrap() == pattern(SIZE));
        });
        drop(attach(&storage, &[&layer]));
    }
    let paths = devices.map(|device| device.path().to_owned());
    wait_until(|| !paths.iter().any(|path| exists(path)));
}

#[test]
fn a_death_in_the_middle_of_a_recovery_costs_no_device() {
    let fixture = Fixture::new();
    let (program, step) = (fixture.dir.path().join("program"), fixture.dir.path().join("recovery.begun"));
    let script =
        format!("#!/bin/sh\nAENV_FAILPOINTS={} exec aenv-storage \"$@\"\n", fixture.dir.path().display());
    fs::write(&program, script).unwrap();
    fs::set_permissions(&program, std::os::unix::fs::PermissionsExt::from_mode(0o700)).unwrap();
    let storage = Storage::start(&program, &fixture.records()).unwrap();
    let device = attach(&storage, &[&fixture.layer("layer", 0, &pattern(SIZE))]);
    fs::write(&step, "kill").unwrap();
    kill_process(fixture.process(), Signal::KILL).unwrap();
    assert!(fs::read(device.path()).unwrap() == pattern(SIZE));
    assert!(!step.exists());
}

#[test]
fn a_start_recovers_what_a_crash_left_and_nothing_else() {
    let fixture = Fixture::new();
    let layer = fixture.layer("layer", 0, &[1; 512]);
    let other_node = Storage::start(Path::new("aenv-storage"), &fixture.dir.path().join("other")).unwrap();
    let others = attach(&other_node, &[&layer]);

    // With its program gone, the supervisor cannot bring the process back, as if both had died.
    let program = fixture.dir.path().join("program");
    fs::write(&program, "#!/bin/sh\nexec aenv-storage \"$@\"\n").unwrap();
    fs::set_permissions(&program, std::os::unix::fs::PermissionsExt::from_mode(0o700)).unwrap();
    let crashed = Storage::start(&program, &fixture.records()).unwrap();
    let orphan = attach(&crashed, &[&layer]);
    fs::remove_file(program).unwrap();
    kill_process(fixture.process(), Signal::KILL).unwrap();

    let left = fixture.start().left_devices();
    assert_eq!(Vec::from_iter(left.iter().map(|(_, device)| device.path())), [orphan.path()]);
    assert_eq!(fs::read(orphan.path()).unwrap()[0], 1);
    assert_eq!(fs::read(others.path()).unwrap()[0], 1);
    drop((orphan, left, crashed));
}
