//! How much of a layer the repository sends when many nodes read all of it at once. Each node is a real
//! cache and a real endpoint, in this process.

#[path = "../../../../storage/peers/tests/counted/mod.rs"]
mod counted;

use std::io::{self, Read};
use std::net::UdpSocket;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use aenv_cache::{CHUNK, Cache, CacheConfig, Origins};
use aenv_common::in_parallel;
use aenv_peers::{Peers, Roster, Source};
use anyhow::Result;

use self::counted::Counted;

const LAYER_BYTES: usize = 64 << 20;

pub fn copies_read(nodes: u8) -> Result<f64> {
    let (dir, bare, packed) = (tempfile::tempdir()?, tempfile::tempfile()?, tempfile::tempfile()?);
    let mut data = vec![0; LAYER_BYTES];
    std::fs::File::open("/dev/urandom")?.read_exact(&mut data)?;
    let mut writer = aenv_overlaybd::LayerWriter::new(&bare, 1 << 30)?;
    writer.write(0, &data)?;
    writer.seal()?;
    let repository = aenv_storage::repository(&dir.path().join("repository").to_string_lossy())?;
    let (layer, sent) = (aenv_repo::pack(&bare, &packed)?, Arc::new(AtomicU64::new(0)));
    repository.upload(&layer, &packed)?;
    let counter = sent.clone();
    let origins: Origins =
        Arc::new(move |layer| Ok(Arc::new(Counted(repository.origin(layer)?, counter.clone()))));

    let sockets = (0..nodes).map(|_| UdpSocket::bind("127.0.0.1:0")).collect::<io::Result<Vec<_>>>()?;
    let addresses = sockets.into_iter().map(|socket| socket.local_addr()).collect::<io::Result<Vec<_>>>()?;
    let all: Vec<_> = (0..nodes).map(|number| Peers::public_key(&[number; 32])).zip(addresses).collect();
    let start = |number: u8| -> Result<_> {
        let (peers, mut others) = (Peers::default(), all.clone());
        let config = CacheConfig {
            dir: dir.path().join(number.to_string()),
            bytes: 1 << 30,
            deadline: Duration::from_secs(600),
        };
        let cache = Arc::new(Cache::open(config, peers.before(origins.clone()))?);
        let own = cache.clone();
        let source: Source =
            Arc::new(move |layer, range| own.read_raw(layer, range).map_err(io::Error::other));
        let (_, listen) = others.remove(number.into());
        peers.update(Some(Roster { secret: [number; 32], listen, peers: others }), &source)?;
        Ok((cache, peers, source))
    };
    let nodes = (0..nodes).map(start).collect::<Result<Vec<_>>>()?;
    in_parallel(&nodes, nodes.len(), |(cache, ..)| {
        let mut starts = (0..layer.bytes).step_by(4 * CHUNK as usize);
        starts.try_for_each(|at| cache.read_raw(&layer, at..layer.bytes.min(at + 4 * CHUNK)).map(drop))
    })?;
    nodes.iter().try_for_each(|(_, peers, source)| peers.update(None, source))?;
    Ok(sent.load(Ordering::Relaxed) as f64 / layer.bytes as f64)
}
