//! Real endpoints on loopback, in front of a repository that counts what it sends.
#![allow(clippy::unwrap_used)]

mod counted;

use std::fs::File;
use std::io::{self, Read};
use std::net::UdpSocket;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use aenv_cache::{Cache, CacheConfig, Origins, Remote};
use aenv_overlaybd::LayerWriter;
use aenv_peers::{Peers, Roster, Source};
use aenv_repo::{Directory, Repository};

use self::counted::Counted;

struct Site {
    dir: tempfile::TempDir,
    origins: Origins,
    sent: Arc<AtomicU64>,
    layer: Remote,
    rosters: Vec<Roster>,
}

struct Node {
    cache: Arc<Cache>,
    peers: Peers,
    served: Arc<AtomicU64>,
}

impl Site {
    /// Each node knows all the others. The layer has so many stripes that each is some stripe's primary.
    fn new(nodes: u8) -> Site {
        let (dir, bare, packed) =
            (tempfile::tempdir().unwrap(), tempfile::tempfile().unwrap(), tempfile::tempfile().unwrap());
        let mut data = vec![0; 160 << 20];
        File::open("/dev/urandom").unwrap().read_exact(&mut data).unwrap();
        let mut writer = LayerWriter::new(&bare, 1 << 30).unwrap();
        writer.write(0, &data).unwrap();
        writer.seal().unwrap();
        let (repository, layer) = (
            Repository::new("", Directory::new(dir.path().join("repository"))),
            aenv_repo::pack(&bare, &packed).unwrap(),
        );
        repository.upload(&layer, &packed).unwrap();
        let sent = Arc::new(AtomicU64::new(0));
        let counter = sent.clone();
        let origins: Origins =
            Arc::new(move |layer| Ok(Arc::new(Counted(repository.origin(layer)?, counter.clone()))));
        let sockets: Vec<_> = (0..nodes).map(|_| UdpSocket::bind("127.0.0.1:0").unwrap()).collect();
        let all: Vec<_> =
            (0..nodes).zip(&sockets).map(|(n, socket)| ([n; 32], socket.local_addr().unwrap())).collect();
        let roster = |&(secret, listen): &([u8; 32], _)| {
            let others = all.iter().filter(|(other, _)| *other != secret);
            Roster {
                secret,
                listen,
                peers: others.map(|(other, address)| (Peers::public_key(other), *address)).collect(),
            }
        };
        Site { origins, sent, layer, rosters: all.iter().map(roster).collect(), dir }
    }

    fn node(&self, number: usize, tamper: fn(&mut Vec<u8>)) -> Node {
        let (peers, served) = (Peers::default(), Arc::new(AtomicU64::new(0)));
        let deadline = std::time::Duration::from_secs(600);
        let config = CacheConfig { dir: self.dir.path().join(number.to_string()), bytes: 1 << 30, deadline };
        let cache = Arc::new(Cache::open(config, peers.before(self.origins.clone())).unwrap());
        let (own, counter) = (cache.clone(), served.clone());
        let source: Source = Arc::new(move |layer, range| {
            let mut bytes = own.read_raw(layer, range).map_err(io::Error::other)?;
            counter.fetch_add(bytes.len() as u64, Ordering::Relaxed);
            tamper(&mut bytes);
            Ok(bytes)
        });
        peers.update(Some(self.rosters[number].clone()), &source).unwrap();
        Node { cache, peers, served }
    }

    fn assert_reads_it_whole(&self, node: &Node) {
        let whole = 0..self.layer.bytes;
        let expected =
            std::fs::read(self.dir.path().join("repository/layers").join(self.layer.hex().unwrap())).unwrap();
        assert!(node.cache.read_raw(&self.layer, whole).unwrap() == expected[..self.layer.bytes as usize]);
    }
}

#[test]
fn nodes_that_all_read_a_layer_at_once_get_one_copy_from_the_repository() {
    let site = Site::new(3);
    let nodes = [0, 1, 2].map(|number| site.node(number, |_| ()));
    std::thread::scope(|scope| {
        nodes.iter().for_each(|node| drop(scope.spawn(|| site.assert_reads_it_whole(node))))
    });
    assert_eq!(site.sent.load(Ordering::Relaxed), site.layer.bytes);
}

#[test]
fn a_peer_that_is_wrong_or_gone_only_costs_time() {
    let site = Site::new(3);
    let (reader, damaged, gone) =
        (site.node(0, |_| ()), site.node(1, |bytes| bytes[9] ^= 1), site.node(2, |_| ()));
    gone.peers.update(None, &(Arc::new(|_: &Remote, _| Ok(Vec::new())) as Source)).unwrap();
    site.assert_reads_it_whole(&reader);
    assert!(damaged.served.load(Ordering::Relaxed) > 0);
}

#[test]
fn a_key_that_is_not_listed_gets_nothing() {
    let mut site = Site::new(2);
    site.rosters[1].peers.clear();
    let (stranger, member) = (site.node(0, |_| ()), site.node(1, |_| ()));
    site.assert_reads_it_whole(&stranger);
    assert_eq!(
        (member.served.load(Ordering::Relaxed), site.sent.load(Ordering::Relaxed)),
        (0, site.layer.bytes)
    );
}
