//! Fetching one answer into the cache, for all who wait for it. It stops when the last of them has left.

use std::collections::HashMap;
use std::fs::File;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_common::{blocking, describe, lock};
use http_body_util::BodyExt;
use hyper::body::{Body as _, Incoming};
use hyper::http::request;
use hyper::{Request, Response, StatusCode, Version, header};
use tokio::sync::{oneshot, watch};

use super::head::Head;
use super::share::Hold;
use super::store::{Entry, NoRoom, Store};
use crate::body::{self, Body, BoxError};
use crate::failure::Failure;
use crate::headers::prepare_response;
use crate::protocol::Source;
use crate::upstream::Client;

/// Many sandboxes may be waiting, so a silent server is given less time than one that only its own guest waits for.
const LONGEST_SILENCE: Duration = Duration::from_secs(60);

/// Those that are under way, by their keys.
pub type Downloads = Arc<Mutex<HashMap<String, watch::Sender<Progress>>>>;
/// Takes an answer that is not kept to the guest that asked first.
type Unkept = oneshot::Sender<Result<Response<Body>, Failure>>;

#[derive(Clone)]
pub enum Progress {
    Waiting,
    Partial(Entry),
    /// With who had the body.
    Whole(Entry, Source),
    Failed(String),
}

pub struct Download {
    pub key: String,
    pub store: Arc<Store>,
    pub downloads: Downloads,
    pub progress: watch::Sender<Progress>,
    /// That of the guest that asked first.
    pub hold: Arc<Hold>,
    pub timeout: Duration,
}

impl Drop for Download {
    fn drop(&mut self) {
        self.withdraw(&mut lock(&self.downloads));
    }
}

impl Download {
    pub async fn run(self, request: request::Parts, stale: Option<Entry>, client: Client, unkept: Unkept) {
        let ended = tokio::select! {
            biased;
            ended = self.fetch(request, stale, client, unkept) => ended,
            () = self.abandoned() => return,
        };
        if let Progress::Whole(entry, _) = &ended {
            self.store.insert(&self.key, entry.clone());
        }
        self.withdraw(&mut lock(&self.downloads));
        self.progress.send_replace(ended);
    }

    /// From now on, nobody joins it.
    fn withdraw(&self, downloads: &mut HashMap<String, watch::Sender<Progress>>) {
        if downloads.get(&self.key).is_some_and(|listed| listed.same_channel(&self.progress)) {
            downloads.remove(&self.key);
        }
    }

    async fn abandoned(&self) {
        loop {
            self.progress.closed().await;
            let mut downloads = lock(&self.downloads);
            if self.progress.is_closed() {
                return self.withdraw(&mut downloads);
            }
        }
    }

    async fn fetch(
        &self,
        request: request::Parts,
        stale: Option<Entry>,
        client: Client,
        unkept: Unkept,
    ) -> Progress {
        let mut sent = Request::from_parts(request.clone(), body::whole(""));
        stale.iter().for_each(|entry| entry.head.add_validators(sent.headers_mut()));
        let not_kept = Progress::Failed("it is not kept".into());
        let (mut answer, body) = match client.send(sent, async {}, self.timeout.min(LONGEST_SILENCE)).await {
            Ok(response) => response.into_parts(),
            Err(failure) => {
                let _ = unkept.send(Err(failure));
                return not_kept;
            }
        };
        // An answer that ends when its connection does cannot be told from one that was cut short.
        let is_framed = body.size_hint().exact().is_some()
            || (answer.version == Version::HTTP_11 && answer.headers.contains_key(header::TRANSFER_ENCODING));
        prepare_response(&mut answer);
        if let Some(stale) = stale.filter(|_| answer.status == StatusCode::NOT_MODIFIED) {
            let head = Arc::new(stale.head.refreshed(&answer.headers));
            return Progress::Whole(Entry { head, ..stale }, Source::Cache);
        }
        let head = Head::new(answer.status, &answer.headers);
        if !answer.status.is_server_error() {
            self.store.remove(&self.key);
        }
        if head.depends_on_the_client() {
            return not_kept;
        }
        // A redirect may need its cookie.
        let is_plain = answer.status == StatusCode::OK || !answer.headers.contains_key(header::SET_COOKIE);
        let (store, expected) = (self.store.clone(), body.size_hint().lower());
        if is_framed
            && is_plain
            && head.is_worth_keeping(&request)
            && self.hold.grow_to(expected)
            && let Ok((entry, file)) = blocking(move || store.create(head, expected)).await
        {
            return match self.fill(entry, file.into(), body).await {
                Ok(entry) => Progress::Whole(entry, Source::Server),
                Err(error) => Progress::Failed(describe(&*error)),
            };
        }
        let _ = unkept.send(Ok(Response::from_parts(answer, body::boxed(body))));
        not_kept
    }

    async fn fill(&self, mut entry: Entry, file: Arc<File>, mut body: Incoming) -> Result<Entry, BoxError> {
        let (limit, length) = (self.timeout.min(LONGEST_SILENCE), body.size_hint().exact());
        // A guest that has all the bytes may leave, so the last are shown only with the whole.
        while length != Some(entry.bytes) {
            self.progress.send_replace(Progress::Partial(entry.clone()));
            let silent = |_| format!("the server sent nothing for {} s", limit.as_secs());
            let Some(frame) = tokio::time::timeout(limit, body.frame()).await.map_err(silent)? else { break };
            let Ok(bytes) = frame?.into_data() else { continue };
            let (store, file) = (self.store.clone(), file.clone());
            entry = blocking(move || store.append(entry, &file, &bytes)).await.inspect_err(|NoRoom| {
                self.store.note_too_large(&self.key);
            })?;
            // Others may be reading by now, so it goes on beyond the share.
            self.hold.grow_to(entry.bytes);
        }
        Ok(entry)
    }
}
