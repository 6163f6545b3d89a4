//! The cache, over an origin that counts its requests and misbehaves on demand.
#![allow(clippy::unwrap_used)]

use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;
use std::{io, thread};

use aenv_cache::{CHUNK, Cache, CacheConfig, Origin, Remote};
use aenv_overlaybd::zfile::{self, Algorithm, Options};
use aenv_overlaybd::{DATA_START, Error, Layer, LayerWriter, Source};

const CHUNKS: u64 = 96;
const FOR_EVER: Duration = Duration::from_secs(600);

#[derive(Default)]
struct Mood {
    /// The chunks of each request so far.
    requests: Vec<Range<u64>>,
    is_stalled: bool,
    /// What becomes of the next answers, last first.
    mishaps: Vec<fn(&mut Vec<u8>)>,
}

struct Far {
    packed: File,
    data: Vec<u8>,
    mood: Mutex<Mood>,
    changed: Condvar,
    dir: tempfile::TempDir,
}

impl Origin for Far {
    fn fetch(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        self.set(|mood| mood.requests.push(range.start / CHUNK..range.end.div_ceil(CHUNK)));
        let mishap =
            self.changed.wait_while(self.mood.lock().unwrap(), |mood| mood.is_stalled).unwrap().mishaps.pop();
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.packed.read_into(&mut bytes, range.start).unwrap();
        mishap.inspect(|mishap| mishap(&mut bytes));
        Ok(bytes)
    }
}

impl Far {
    /// Its data does not compress, so the middle of its chunk N is in the middle of chunk N here.
    fn new(checksums: bool) -> Arc<Self> {
        let mut data = vec![0; (CHUNKS * CHUNK) as usize];
        io::Read::read_exact(&mut File::open("/dev/urandom").unwrap(), &mut data).unwrap();
        let (bare, packed) = (tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
        let mut writer = LayerWriter::new(&bare, 1 << 30).unwrap();
        writer.write(0, &data).unwrap();
        writer.seal().unwrap();
        zfile::compress(
            &bare,
            &packed,
            Options { algorithm: Algorithm::Lz4, block_size: 16 << 10, checksums },
        )
        .unwrap();
        let (mood, changed) = Default::default();
        Arc::new(Self { packed, data, mood, changed, dir: tempfile::tempdir().unwrap() })
    }

    fn set<T>(&self, change: impl FnOnce(&mut Mood) -> T) -> T {
        let result = change(&mut self.mood.lock().unwrap());
        self.changed.notify_all();
        result
    }

    fn open(self: &Arc<Self>, chunks: u64, deadline: Duration) -> Result<Layer, Error> {
        let (config, far) =
            (CacheConfig { dir: self.dir.path().into(), bytes: chunks * CHUNK, deadline }, self.clone());
        let remote = Remote { origin: None, digest: format!("sha256:{:064}", 1), bytes: self.packed.size()? };
        Cache::open(config, Arc::new(move |_| Ok(far.clone())))?.layer(&remote)
    }

    fn take_requests(&self) -> Vec<(u64, u64)> {
        let mut requests: Vec<_> =
            self.set(|mood| mood.requests.drain(..).map(|run| (run.start, run.end)).collect());
        requests.sort();
        requests
    }

    fn await_requests(&self, count: usize) {
        drop(self.changed.wait_while(self.mood.lock().unwrap(), |mood| mood.requests.len() < count));
    }

    /// Reads from the middle of one chunk to the middle of another.
    fn read(&self, layer: &Layer, first: u64, last: u64) -> Result<(), Error> {
        let (at, len) = (first * CHUNK + CHUNK / 4, ((last - first) * CHUNK + 4096) as usize);
        let mut bytes = vec![0; len];
        layer.lsmt().read_into(&mut bytes, DATA_START + at)?;
        assert!(bytes == self.data[at as usize..][..len]);
        Ok(())
    }
}

fn middle(chunk: u64) -> Range<u64> {
    chunk * CHUNK + CHUNK / 4..chunk * CHUNK + CHUNK / 3
}

#[test]
fn misses_share_requests_and_stall_no_other_read() {
    let far = Far::new(true);
    let layer = far.open(200, FOR_EVER).unwrap();
    assert_eq!(far.take_requests().len(), 2, "its two ends");
    far.read(&layer, 2, 4).unwrap();
    assert_eq!(far.take_requests(), [(2, 5)]);

    far.set(|mood| mood.is_stalled = true);
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| far.read(&layer, 10, 10).unwrap());
        }
        layer.lsmt().prefetch(&[middle(20), middle(23), middle(40), middle(60)]);
        far.await_requests(4);
        far.read(&layer, 3, 3).unwrap();
        far.set(|mood| mood.is_stalled = false);
    });
    for chunk in [20, 21, 23, 40, 60] {
        far.read(&layer, chunk, chunk).unwrap();
    }
    assert_eq!(far.take_requests(), [(10, 11), (20, 24), (40, 41), (60, 61)]);
}

#[test]
fn it_keeps_to_its_size_and_outlives_its_process() {
    let far = Far::new(true);
    for size in [8, 3, 0] {
        let layer = far.open(size, FOR_EVER).unwrap();
        for chunk in (0..CHUNKS).step_by(3) {
            far.read(&layer, chunk, chunk).unwrap();
            let files = fs::read_dir(&far.dir).unwrap().flatten().flat_map(|file| file.metadata());
            assert!(files.map(|file| file.blocks() * 512).sum::<u64>() <= size * CHUNK);
        }
    }
    far.read(&far.open(8, FOR_EVER).unwrap(), 7, 7).unwrap();
    far.take_requests();
    far.read(&far.open(8, FOR_EVER).unwrap(), 7, 7).unwrap();
    assert_eq!(far.take_requests(), []);
}

#[test]
fn damage_to_the_cache_or_on_the_way_is_fetched_again() {
    let far = Far::new(true);
    let layer = far.open(200, FOR_EVER).unwrap();
    let file = |chunk| far.dir.path().join(format!("{:064}.{chunk}", 1));
    let flip = |chunk, at: u64| {
        let mut bytes = fs::read(file(chunk)).unwrap();
        bytes[at as usize] ^= 1;
        fs::write(file(chunk), bytes).unwrap();
    };
    far.read(&layer, 5, 8).unwrap();
    far.take_requests();
    flip(5, CHUNK / 4 + 4096);
    fs::write(file(6), "short").unwrap();
    fs::remove_file(file(7)).unwrap();
    far.set(|mood| mood.mishaps = vec![|bytes| bytes.truncate(9)]);
    (5..9).for_each(|chunk| far.read(&layer, chunk, chunk).unwrap());
    assert_eq!(far.take_requests(), [(5, 6), (5, 6), (6, 7), (7, 8)]);

    far.set(|mood| mood.mishaps = vec![|bytes| bytes.fill(0); 2]);
    assert!(matches!(far.read(&layer, 30, 30), Err(Error::CorruptBlock { .. })));
    far.read(&layer, 30, 30).unwrap();
    // In the ZFile's header.
    flip(0, 41);
    far.read(&far.open(200, FOR_EVER).unwrap(), 0, 0).unwrap();
}

#[test]
fn a_silent_origin_is_an_error_at_the_deadline_and_no_longer_once_it_is_back() {
    let far = Far::new(true);
    far.open(200, FOR_EVER).unwrap();
    let layer = far.open(200, Duration::from_millis(100)).unwrap();
    far.set(|mood| mood.is_stalled = true);
    let error = far.read(&layer, 9, 9).unwrap_err().to_string();
    assert!(error.contains("sha256:000") && error.contains("nothing came"), "{error}");
    far.set(|mood| mood.is_stalled = false);
    while far.read(&layer, 9, 9).is_err() {}
}

#[test]
fn a_layer_without_checksums_is_refused() {
    assert!(matches!(Far::new(false).open(8, FOR_EVER), Err(Error::Unsupported(_))));
}
