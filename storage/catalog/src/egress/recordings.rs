//! Recordings: the HTTP exchanges of sandboxes and builds, by the keys of their requests.
//!
//! ```text
//! recordings/NAME                 that it exists
//! exchanges/NAME/KEY              a request, the head of its answer, and the name of the body
//! exchange-bodies/NAME/NONCE      a body, as it came
//! ```
//!
//! A body is written before its exchange, and deleted after it. The latest answer to a request is the one that is kept,
//! except that a passing error never replaces another answer.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, Weak};

use aenv_common::{KeyedMutex, in_parallel, lock, random_hex};
use aenv_types::{Invalid, Time, now};
use lru::LruCache;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::objects::{Objects, PARALLEL};
use crate::error::{Error, Result};
use crate::workers::remote;

const MAX_NAME_BYTES: usize = 128;
const PIECE_BYTES: u64 = 8 << 20;
/// Bodies that were replayed lately stay on the node, since a thousand forks ask for the same.
const MAX_KEPT_BODIES: usize = 256;
const MAX_KEPT_BYTES: u64 = 1 << 30;

/// A recording.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recording {
    /// Its name, in lower case.
    pub name: String,
    /// When something first recorded into it.
    pub created_at: Time,
}

/// A request and the head of its answer.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredExchange {
    /// The request's method.
    pub method: String,
    /// Its URL, without the values of the query.
    pub url: String,
    /// The answer's status.
    pub status: u16,
    /// Its headers.
    pub headers: Vec<(String, String)>,
    /// The size of its body.
    pub bytes: u64,
    /// The SHA-256 of its body.
    pub digest: String,
    /// When it was recorded.
    pub recorded_at: Time,
}

impl StoredExchange {
    /// A thousand forks that record the same answer write it once.
    fn replaces(&self, former: &StoredExchange) -> bool {
        let is_passing = self.status >= 500 || matches!(self.status, 408 | 429);
        let is_same = (self.status, &self.digest) == (former.status, &former.digest)
            // Of a redirect or an answer to HEAD, the headers are all that counts.
            && (self.headers == former.headers || (self.bytes > 0 && !(300..400).contains(&self.status)));
        !is_passing && !is_same
    }
}

#[derive(Serialize, Deserialize)]
struct Entry {
    exchange: StoredExchange,
    /// The nonce of its body, unless that is empty.
    body: Option<String>,
}

/// All recordings.
pub struct Recordings {
    objects: Objects,
    data_dir: PathBuf,
    /// By their digests, with their sizes.
    kept: Mutex<LruCache<String, (Arc<File>, u64)>>,
    /// By their digests, all that are on the disk: those, and whatever is being read.
    open: Mutex<HashMap<String, Weak<File>>>,
    fetches: KeyedMutex<String>,
}

fn exchange_key(name: &str, key: &str) -> Result<String> {
    let key = Some(key)
        .filter(|key| aenv_repo::is_name(key))
        .ok_or(Invalid("a request's key is not valid".into()))?;
    Ok(format!("exchanges/{}/{key}", Recordings::name(name)?))
}

fn body_key(name: &str, nonce: &str) -> String {
    format!("exchange-bodies/{name}/{nonce}")
}

fn ensure_exists(objects: &Objects, name: &str) -> Result<()> {
    let key = format!("recordings/{name}");
    if objects.get::<Recording>(&key)?.is_none() {
        objects.put_if(&key, &Recording { name: name.into(), created_at: now() }, None)?;
    }
    Ok(())
}

impl Recordings {
    pub(super) fn new(objects: Objects, data_dir: PathBuf) -> Recordings {
        Recordings {
            objects,
            data_dir,
            kept: Mutex::new(LruCache::unbounded()),
            open: Mutex::default(),
            fetches: KeyedMutex::default(),
        }
    }

    /// A recording's name in the form in which it is stored.
    pub fn name(text: &str) -> Result<String, Invalid> {
        let name = text.trim().to_ascii_lowercase();
        let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
        if !is_plain || name.len() > MAX_NAME_BYTES || !name.starts_with(|c: char| c.is_ascii_alphanumeric())
        {
            return Err(Invalid(format!(
                "a recording's name is 1 to {MAX_NAME_BYTES} letters, digits, -, _ and ., and begins with a letter or a digit"
            )));
        }
        Ok(name)
    }

    /// Makes an empty recording, unless there is one of that name.
    pub async fn create(&self, name: &str) -> Result<()> {
        let (objects, name) = (self.objects.clone(), Self::name(name)?);
        remote(move || ensure_exists(&objects, &name)).await
    }

    /// The recording with this name.
    pub async fn get(&self, name: &str) -> Result<Recording> {
        let (objects, name) = (self.objects.clone(), Self::name(name)?);
        let found = move || objects.get(&format!("recordings/{name}"))?.ok_or(Error::NoRecording(name));
        Ok(remote(found).await?.0)
    }

    /// All of them, in no order.
    pub async fn list(&self) -> Result<Vec<Recording>> {
        let objects = self.objects.clone();
        remote(move || objects.get_all(objects.list("recordings/")?)).await
    }

    /// Up to `limit` of a recording's exchanges, oldest first; how many it has; and the bytes of their bodies.
    pub async fn exchanges(&self, name: &str, limit: usize) -> Result<(Vec<StoredExchange>, usize, u64)> {
        let (objects, name) = (self.objects.clone(), Self::name(name)?);
        remote(move || {
            let mut listed = objects.list(&format!("exchanges/{name}/"))?;
            let (count, bodies) = (listed.len(), objects.list(&body_key(&name, ""))?);
            listed.sort();
            listed.truncate(limit);
            let mut exchanges =
                Vec::from_iter(objects.get_all(listed)?.into_iter().map(|entry: Entry| entry.exchange));
            exchanges.sort_by_key(|exchange| exchange.recorded_at);
            Ok((exchanges, count, bodies.iter().map(|body| body.bytes).sum()))
        })
        .await
    }

    /// Deletes a recording. It stays listed until all of it is gone.
    pub async fn delete(&self, name: &str) -> Result<()> {
        let (objects, name) = (self.objects.clone(), self.get(name).await?.name);
        remote(move || {
            for folder in [format!("exchanges/{name}/"), body_key(&name, "")] {
                in_parallel(objects.list(&folder)?, PARALLEL, |object| objects.delete(&object.key))?;
            }
            objects.delete(&format!("recordings/{name}"))
        })
        .await
    }

    /// An empty file on the node's disk, which goes when it is closed.
    pub fn spool(&self) -> Result<File> {
        let flags = rustix::fs::OFlags::TMPFILE.bits() as i32;
        let file =
            File::options().read(true).write(true).mode(0o600).custom_flags(flags).open(&self.data_dir);
        file.map_err(Error::file(&self.data_dir))
    }

    /// Adds an exchange under the key of its request.
    pub async fn add(&self, name: &str, key: &str, exchange: StoredExchange, body: File) -> Result<()> {
        let (objects, key, name) = (self.objects.clone(), exchange_key(name, key)?, Self::name(name)?);
        remote(move || {
            let mut uploaded = None;
            // Each round that is lost, another sandbox has recorded the same request.
            let unused = loop {
                let (former, tag) = objects.get::<Entry>(&key)?.unzip();
                if former.as_ref().is_some_and(|former| !exchange.replaces(&former.exchange)) {
                    break uploaded;
                }
                ensure_exists(&objects, &name)?;
                if exchange.bytes > 0 && uploaded.is_none() {
                    let key = body_key(&name, uploaded.insert(random_hex::<16>()));
                    objects.write(&key, |backend| backend.put_file(&key, &body))?;
                }
                if objects.put_if(
                    &key,
                    &Entry { exchange: exchange.clone(), body: uploaded.clone() },
                    tag.as_deref(),
                )? {
                    break former.and_then(|former| former.body);
                }
            };
            unused.map_or(Ok(()), |nonce| objects.delete(&body_key(&name, &nonce)))
        })
        .await
    }

    /// The exchange with this key and its body, which has been checked. The file is shared, so its position means nothing.
    /// It fails rather than leave the disk with less than `keep_free` bytes.
    pub async fn find(
        &self,
        name: &str,
        key: &str,
        keep_free: u64,
    ) -> Result<Option<(StoredExchange, Arc<File>)>> {
        let (objects, key, name) = (self.objects.clone(), exchange_key(name, key)?, Self::name(name)?);
        let Some((Entry { exchange, body }, _)) = remote(move || objects.get(&key)).await? else {
            return Ok(None);
        };
        let _turn = self.fetches.of(exchange.digest.clone()).lock_owned().await;
        lock(&self.kept).promote(&exchange.digest);
        if let Some(file) = lock(&self.open).get(&exchange.digest).and_then(Weak::upgrade) {
            return Ok(Some((exchange, file)));
        }
        let (objects, mut file, key) =
            (self.objects.clone(), self.spool()?, body_key(&name, &body.unwrap_or_default()));
        let (bytes, digest) = (exchange.bytes, exchange.digest.clone());
        let fetch = move || {
            let mut hasher = Sha256::new();
            objects.write(&key, |backend| {
                for start in (0..bytes).step_by(PIECE_BYTES as usize) {
                    let disk = rustix::fs::fstatvfs(&file)?;
                    if disk.f_bavail.saturating_mul(disk.f_frsize) < keep_free + (bytes - start) {
                        return Err(io::Error::other("the node's disk has no room for it"));
                    }
                    let piece = backend.get_range(&key, start..bytes.min(start + PIECE_BYTES))?;
                    hasher.update(&piece);
                    file.write_all(&piece)?;
                }
                if format!("{:x}", hasher.finalize()) == digest {
                    Ok(file)
                } else {
                    Err(io::Error::other("it is damaged"))
                }
            })
        };
        let file = Arc::new(remote(fetch).await?);
        let (mut kept, mut open) = (lock(&self.kept), lock(&self.open));
        open.retain(|_, file| file.strong_count() > 0);
        open.insert(exchange.digest.clone(), Arc::downgrade(&file));
        if bytes <= MAX_KEPT_BYTES {
            kept.put(exchange.digest.clone(), (file.clone(), bytes));
        }
        while kept.len() > MAX_KEPT_BODIES
            || kept.iter().map(|(_, (_, bytes))| bytes).sum::<u64>() > MAX_KEPT_BYTES
        {
            kept.pop_lru();
        }
        Ok(Some((exchange, file)))
    }
}
