//! The package cache: one shared HTTP cache for all of a node's sandboxes.
//!
//! - Nothing that a guest sends reaches a cached answer, except what is part of its key. The server gets a request
//!   that the gateway has written, from an address that the node has looked up.
//! - A request with any header that the cache does not know goes past it, so no kind of credential can get in.
//! - Those who ask at once share one download. It goes to the disk at the server's speed, and each reads it at its own.
//! - What the cache cannot keep goes past it, and so does a guest that holds half of it.

mod download;
mod head;
mod share;
mod store;

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_common::{KeyedMutex, lock, sha256};
use futures_util::stream;
use hyper::header::{self, HeaderValue};
use hyper::http::request;
use hyper::{Method, Request, Response};
use tokio::sync::{oneshot, watch};

use self::download::{Download, Downloads, Progress};
use self::share::Hold;
pub use self::share::Share;
use self::store::{Entry, Store};
use crate::body::{self, Body, BoxError, FileReader};
use crate::failure::Failure;
use crate::headers::items;
use crate::protocol::Source;
use crate::upstream::Client;

/// They reach the server, and are part of the key.
const KEYED: [&str; 2] = ["accept", "accept-encoding"];
/// Package managers send these, and they do not change what is served. They stay with the gateway.
const HARMLESS: [&str; 22] = [
    "accept-language",
    "cache-control",
    "cargo-protocol",
    "content-length",
    "if-modified-since",
    "if-none-match",
    "npm-auth-type",
    "npm-command",
    "npm-in-ci",
    "npm-scope",
    "npm-session",
    "pacote-integrity",
    "pacote-pkg-id",
    "pacote-req-type",
    "pacote-version",
    "pragma",
    "referer",
    "sec-fetch-mode",
    "te",
    "user-agent",
    "x-fetch-attempts",
    "x-request-id",
];

pub struct Cache {
    store: Arc<Store>,
    downloads: Downloads,
    /// What each guest holds, for as long as it has a connection.
    held: KeyedMutex<u64, AtomicU64>,
    share_bytes: u64,
}

/// What the server is asked, and its key; unless the guest's request must go past the cache.
fn shared_request(asked: &request::Parts) -> Option<(request::Parts, String)> {
    let is_known =
        |name: &header::HeaderName| KEYED.contains(&name.as_str()) || HARMLESS.contains(&name.as_str());
    let is_shared = asked.method == Method::GET
        && asked.headers.keys().all(is_known)
        && !items(&asked.headers, header::CACHE_CONTROL).contains(&"no-store".into());
    let mut request = Request::get(&asked.uri).body(()).ok().filter(|_| is_shared)?.into_parts().0;
    let mut key = asked.uri.to_string().into_bytes();
    for name in KEYED {
        for value in asked.headers.get_all(name) {
            key.extend([b"\n", name.as_bytes(), b":", value.as_bytes()].concat());
            request.headers.append(name, value.clone());
        }
    }
    request.headers.insert(header::USER_AGENT, HeaderValue::from_static("aenv-package-cache"));
    Some((request, sha256(key)))
}

impl Cache {
    /// Takes over what an earlier gateway left in `dir`. Blocks.
    pub fn open(dir: PathBuf, bytes: u64, keep_free: u64) -> io::Result<Cache> {
        Ok(Cache {
            store: Store::open(dir, bytes, keep_free)?,
            downloads: Arc::new(Mutex::new(HashMap::new())),
            held: KeyedMutex::default(),
            share_bytes: bytes / 2,
        })
    }

    pub fn share_of(&self, guest: u64) -> Share {
        Share { held: self.held.of(guest), bound: self.share_bytes }
    }

    /// `None` if the guest's own request must go to the server.
    pub async fn fetch(
        &self,
        asked: &request::Parts,
        client: &Client,
        share: &Share,
        timeout: Duration,
    ) -> Result<Option<(Response<Body>, Source)>, Failure> {
        let Some((request, key)) = shared_request(asked) else { return Ok(None) };
        let ((unkept, first_hand), hold) = (oneshot::channel(), share.hold());
        let (mut progress, is_first) = {
            let mut downloads = lock(&self.downloads);
            let stored = self.store.get(&key);
            if let Some(entry) = stored.clone().filter(|entry| entry.head.is_fresh_for(&request, asked)) {
                (watch::channel(Progress::Whole(entry, Source::Cache)).1, false)
            } else if self.store.is_too_large(&key) {
                return Ok(None);
            } else if let Some(progress) = downloads.get(&key) {
                (progress.subscribe(), false)
            } else {
                let (sender, progress) = watch::channel(Progress::Waiting);
                downloads.insert(key.clone(), sender.clone());
                let (store, downloads) = (self.store.clone(), self.downloads.clone());
                let download =
                    Download { key, store, downloads, progress: sender, hold: hold.clone(), timeout };
                tokio::spawn(download.run(request, stored, client.clone(), unkept));
                (progress, true)
            }
        };
        let begun = progress.wait_for(|now| !matches!(now, Progress::Waiting)).await.map(|now| now.clone());
        let (entry, source) = match begun {
            Ok(Progress::Partial(entry)) => (entry, Source::Server),
            Ok(Progress::Whole(entry, source)) => (entry, source),
            // What was fetched and not kept is for one sandbox alone. Each of the others asks for itself.
            _ if is_first => {
                return Ok(first_hand.await.ok().transpose()?.map(|answer| (answer, Source::Server)));
            }
            _ => return Ok(None),
        };
        let source = if is_first { source } else { Source::Cache };
        if let Some(unchanged) = entry.head.not_modified(&asked.headers) {
            return Ok(Some((unchanged.map(|()| body::whole("")), source)));
        }
        let is_within_share = hold.grow_to(entry.counted_bytes()) || (is_first && source == Source::Server);
        let Some(file) = self.store.read(&entry).ok().filter(|_| is_within_share) else { return Ok(None) };
        Ok(Some((entry.head.response().map(|()| follow((entry, hold), file, progress)), source)))
    }
}

/// Keeps a body on the disk, and counts it against its reader.
type Held = (Entry, Arc<Hold>);

/// The file of a download, as it grows.
fn follow(entry: Held, file: File, progress: watch::Receiver<Progress>) -> Body {
    let next = |(mut reader, mut progress, entry): (FileReader, watch::Receiver<Progress>, Held)| async move {
        let offset = reader.offset;
        let is_due = |now: &Progress| !matches!(now, Progress::Partial(so_far) if so_far.bytes <= offset);
        let now = progress.wait_for(is_due).await?.clone();
        let end = match now {
            Progress::Whole(whole, _) if whole.bytes == offset => return Ok(None),
            Progress::Partial(so_far) | Progress::Whole(so_far, _) => so_far.bytes,
            Progress::Failed(why) => return Err(BoxError::from(why)),
            Progress::Waiting => return Ok(None),
        };
        Ok(Some((reader.read_before(end).await?, (reader, progress, entry))))
    };
    body::streamed(stream::try_unfold((FileReader::new(file), progress, entry), next))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shared(method: &str, headers: &[(&str, &str)]) -> Option<(request::Parts, String)> {
        let request =
            headers.iter().fold(Request::builder(), |request, (name, value)| request.header(*name, *value));
        shared_request(&request.method(method).uri("https://a.test/p").body(()).unwrap().into_parts().0)
    }

    #[test]
    fn the_server_sees_nothing_of_a_guests_that_is_not_in_the_key() {
        let (plain, plain_key) = shared("GET", &[("accept", "a")]).unwrap();
        let all = Vec::from_iter(HARMLESS.map(|name| (name, "x")).into_iter().chain([("accept", "a")]));
        let (other, other_key) = shared("GET", &all).unwrap();
        assert_eq!((plain.headers, &plain_key), (other.headers, &other_key));
        assert_ne!(shared("GET", &[("accept-encoding", "a")]).unwrap().1, plain_key);
    }

    #[test]
    fn credentials_and_unknown_headers_go_past() {
        for name in ["authorization", "cookie", "private-token", "range", "x-forwarded-host"] {
            assert!(shared("GET", &[(name, "x")]).is_none(), "{name}");
        }
        assert!(shared("POST", &[]).is_none() && shared("GET", &[("cache-control", "No-Store")]).is_none());
    }
}
