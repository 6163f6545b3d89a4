//! The gateway's copy of etcd: the nodes, and who owns what. It stays as it is while etcd is away.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use aenv_api::{ApiResult, Keys};
use aenv_cluster::{
    Change, ClusterSecret, Etcd, Follower, Key, Kind, OwnershipRecord, Pair, Tag, VolumeInfo,
};
use aenv_common::lock;
use futures_util::future::join_all;
use tokio::sync::watch;

use crate::remote::Remote;

/// How many sandboxes that have ended are still led to the node that knows why.
const REMEMBERED_ENDS: usize = 10_000;

/// Who owns a sandbox.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Owner {
    pub node: Tag,
    /// Whether another node could take over.
    pub is_released: bool,
}

#[derive(Clone)]
pub struct Volume {
    pub id: String,
    pub node: Tag,
    pub about: VolumeInfo,
}

#[derive(Default)]
struct Owners {
    sandboxes: HashMap<Box<str>, Owner>,
    /// Oldest first.
    ended: VecDeque<Box<str>>,
    last_owners: HashMap<Box<str>, Tag>,
    /// By ID, and by name.
    volumes: HashMap<String, Arc<Volume>>,
}

pub struct Directory {
    pub etcd: Etcd,
    secret: ClusterSecret,
    keys: Keys,
    /// None is ever removed: an etcd that has lost its data must not cut running sandboxes off.
    nodes: Mutex<Arc<BTreeMap<Tag, Arc<Remote>>>>,
    owners: Mutex<Owners>,
    news: watch::Sender<()>,
}

impl Owner {
    fn of(ownership: &OwnershipRecord) -> Owner {
        Owner { node: ownership.node, is_released: ownership.since.is_some() }
    }

    fn home_of(id: &str) -> Option<Owner> {
        Some(Owner { node: Tag::ending(id)?, is_released: false })
    }
}

impl Volume {
    fn of(id: String, ownership: OwnershipRecord) -> Option<Arc<Volume>> {
        Some(Arc::new(Volume { id, node: ownership.node, about: *ownership.volume? }))
    }
}

impl Owners {
    fn put(&mut self, kind: Kind, id: String, ownership: OwnershipRecord) {
        if kind == Kind::Sandbox {
            self.sandboxes.insert(id.into(), Owner::of(&ownership));
        } else if let Some(volume) = Volume::of(id, ownership) {
            self.volumes
                .extend([volume.id.clone(), volume.about.name.clone()].map(|key| (key, volume.clone())));
        }
    }

    fn delete(&mut self, kind: Kind, id: &str) {
        if kind == Kind::Volume {
            self.volumes.remove(id).and_then(|volume| self.volumes.remove(&volume.about.name));
        } else if let Some((id, owner)) = self.sandboxes.remove_entry(id) {
            self.last_owners.insert(id.clone(), owner.node);
            self.ended.push_back(id);
            let surplus = self.ended.len().saturating_sub(REMEMBERED_ENDS);
            self.ended.drain(..surplus).for_each(|id| {
                self.last_owners.remove(&id);
            });
        }
    }
}

impl Directory {
    /// Waits until etcd has been read, and each member has been asked how it is.
    pub async fn open(etcd: Etcd, secret: ClusterSecret, keys: Keys) -> Arc<Directory> {
        let mut follower = etcd.follow(Key::ROUTES);
        let (nodes, owners, news) = Default::default();
        let directory = Arc::new(Directory { etcd, secret, keys, nodes, owners, news });
        directory.apply(follower.next().await);
        tokio::spawn(keep_up(Arc::downgrade(&directory), follower));
        join_all(directory.nodes_up().iter().map(|node| node.poll())).await;
        directory
    }

    fn apply(&self, change: Change) {
        match change {
            Change::Put(pair) => self.put(&mut lock(&self.owners), &pair),
            Change::Delete(key) => match Key::parse(&key) {
                Some(Key::Member(tag)) => self.note_lease(tag, false),
                Some(Key::Owner(kind, id)) => lock(&self.owners).delete(kind, &id),
                _ => {}
            },
            Change::All(pairs) => {
                let mut fresh = Owners::default();
                pairs.iter().for_each(|pair| self.put(&mut fresh, pair));
                let members = pairs.iter().filter(|pair| pair.key.starts_with(Key::MEMBERS));
                let members: Vec<_> = members.filter_map(|pair| Tag::ending(&pair.key)).collect();
                self.nodes().keys().for_each(|tag| self.note_lease(*tag, members.contains(tag)));
                *lock(&self.owners) = fresh;
            }
        }
        self.news.send_replace(());
    }

    fn put(&self, owners: &mut Owners, pair: &Pair) {
        let mut put = || {
            match Key::parse(&pair.key) {
                Some(Key::Registration(tag)) => self.note_registration(tag, pair.parse()?),
                Some(Key::Member(tag)) => {
                    self.note_registration(tag, pair.parse()?);
                    self.note_lease(tag, true);
                }
                Some(Key::Owner(kind, id)) => owners.put(kind, id, pair.parse()?),
                Some(Key::ApiKey(_)) => self.keys.learn(pair.parse()?),
                _ => {}
            }
            aenv_cluster::Result::<()>::Ok(())
        };
        put().unwrap_or_else(|error| tracing::error!("{error}"));
    }

    fn note_registration(&self, tag: Tag, registration: aenv_cluster::Registration) {
        let mut nodes = lock(&self.nodes);
        if let Some(known) = nodes.get(&tag) {
            return known.move_to(registration);
        }
        let remote = Arc::new(Remote::new(tag, registration, &self.secret));
        tokio::spawn(Remote::keep_polling(Arc::downgrade(&remote)));
        Arc::make_mut(&mut nodes).insert(tag, remote);
    }

    fn note_lease(&self, tag: Tag, has_lease: bool) {
        if let Some(node) = self.node(tag) {
            node.presence.send_if_modified(|presence| {
                std::mem::replace(&mut presence.has_lease, has_lease) != has_lease
            });
        }
    }

    /// Every node that there has ever been.
    pub fn nodes(&self) -> Arc<BTreeMap<Tag, Arc<Remote>>> {
        lock(&self.nodes).clone()
    }

    pub fn node(&self, tag: Tag) -> Option<Arc<Remote>> {
        lock(&self.nodes).get(&tag).cloned()
    }

    pub fn node_if_up(&self, tag: Tag) -> Option<Arc<Remote>> {
        self.node(tag).filter(|node| node.is_up())
    }

    pub fn nodes_up(&self) -> Vec<Arc<Remote>> {
        self.nodes().values().filter(|node| node.is_up()).cloned().collect()
    }

    /// As far as the gateway has heard.
    pub fn owner(&self, id: &str) -> Option<Owner> {
        let owners = lock(&self.owners);
        let last = || Some(Owner { node: *owners.last_owners.get(id)?, is_released: false });
        owners.sandboxes.get(id).copied().or_else(last).or_else(|| Owner::home_of(id))
    }

    /// As etcd has it now.
    pub async fn ask_owner(&self, id: &str) -> ApiResult<Option<Owner>> {
        match self.etcd.get([Key::Owner(Kind::Sandbox, id.into())]).await? {
            [Some(ownership)] => Ok(Some(Owner::of(&ownership.parse()?))),
            [None] => Ok(Owner::home_of(id)),
        }
    }

    /// The volume with this ID or name, as far as the gateway has heard.
    pub fn volume(&self, reference: &str) -> Option<Arc<Volume>> {
        lock(&self.owners).volumes.get(reference.trim()).cloned()
    }

    pub fn volumes(&self) -> Vec<Arc<Volume>> {
        let owners = lock(&self.owners);
        owners
            .volumes
            .iter()
            .filter(|(key, volume)| **key == volume.id)
            .map(|(_, volume)| volume.clone())
            .collect()
    }

    /// As etcd has it now.
    pub async fn ask_volume(&self, reference: &str) -> ApiResult<Option<Arc<Volume>>> {
        let id = self.etcd.volume_id(reference.trim()).await?;
        let [ownership] = self.etcd.get([Key::Owner(Kind::Volume, id.clone())]).await?;
        Ok(ownership
            .map(|ownership| ownership.parse())
            .transpose()?
            .and_then(|ownership| Volume::of(id, ownership)))
    }

    /// Waits for news that makes `look` find something.
    pub async fn wait_for<T>(&self, time_limit: Duration, look: impl Fn() -> Option<T>) -> Option<T> {
        let mut news = self.news.subscribe();
        let wait = async {
            loop {
                if let Some(found) = look() {
                    return found;
                }
                let _ = news.changed().await;
            }
        };
        tokio::time::timeout(time_limit, wait).await.ok()
    }
}

async fn keep_up(directory: Weak<Directory>, mut follower: Follower) {
    while let (change, Some(directory)) = (follower.next().await, directory.upgrade()) {
        directory.apply(change);
    }
}
