//! Following the keys of a folder.
//!
//! Whatever ends a watch (a lost connection, a member that hangs or has no leader, a compaction), the folder
//! is read again as a whole. So no change is ever missed in silence.

use std::collections::VecDeque;
use std::time::Duration;

use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::{Value, json};

use super::{Etcd, Pair};
use crate::{Error, Key, Result};

const PAUSE: Duration = Duration::from_millis(500);
/// A member that hangs keeps its connections open, so after this much silence it is asked something.
const LONGEST_SILENCE: Duration = Duration::from_secs(10);

/// News of a folder.
#[derive(Debug)]
pub enum Change {
    /// This is all that it holds. Anything may have happened since the last news.
    All(Vec<Pair>),
    /// A key was written.
    Put(Pair),
    /// A key was deleted.
    Delete(String),
}

/// The source of a folder's news.
pub struct Follower {
    etcd: Etcd,
    folder: String,
    /// With the turn of the endpoint that serves it.
    watch: Option<(Incoming, usize)>,
    unparsed: Vec<u8>,
    news: VecDeque<Change>,
    has_complained: bool,
}

impl Etcd {
    /// Follows the keys that begin with `folder`.
    pub fn follow(&self, folder: &str) -> Follower {
        let (watch, unparsed, news) = Default::default();
        Follower { etcd: self.clone(), folder: folder.into(), watch, unparsed, news, has_complained: false }
    }
}

impl Follower {
    /// The next news, of which the first is [`Change::All`]. Waits for as long as etcd is away.
    pub async fn next(&mut self) -> Change {
        loop {
            if let Some(change) = self.news.pop_front() {
                return change;
            }
            if let Err(error) = self.receive().await {
                if !std::mem::replace(&mut self.has_complained, true) {
                    tracing::warn!("no news of {} until this passes: {error}", self.folder);
                }
                self.watch = None;
                tokio::time::sleep(PAUSE).await;
            }
        }
    }

    async fn begin(&mut self) -> Result<()> {
        // This also renews a token that has expired.
        let (pairs, revision) = self.etcd.list(&self.folder).await?;
        let (mut range, token) = (self.etcd.range(&self.folder), self.etcd.token(None).await?);
        range["start_revision"] = (revision + 1).to_string().into();
        let response = self.etcd.post("watch", &json!({ "create_request": range }), token.as_deref()).await?;
        self.watch = Some((response.into_body(), self.etcd.turn()));
        (self.unparsed, self.has_complained) = (Vec::new(), false);
        self.news.push_back(Change::All(pairs));
        Ok(())
    }

    async fn receive(&mut self) -> Result<()> {
        let Some((watch, turn)) = &mut self.watch else { return self.begin().await };
        let Ok(frame) = tokio::time::timeout(LONGEST_SILENCE, watch.frame()).await else {
            if self.etcd.turn() != *turn {
                return Err(Error::Etcd("a watch is silent, and its member has failed a request".into()));
            }
            return self.etcd.get([Key::Changed]).await.map(drop);
        };
        let frame = frame.and_then(Result::ok).ok_or(Error::Etcd("a watch broke off".into()))?;
        let data = frame.into_data().unwrap_or_default();
        self.unparsed.extend_from_slice(&data);
        let Some(last) = data.iter().rposition(|byte| *byte == b'\n') else { return Ok(()) };
        let whole: Vec<u8> = self.unparsed.drain(..self.unparsed.len() - data.len() + last).collect();
        for message in serde_json::Deserializer::from_slice(&whole).into_iter::<Value>() {
            let message = self.etcd.check(message.map_err(|error| Error::Etcd(error.to_string()))?)?;
            if message["result"]["canceled"] == true {
                return Err(Error::Etcd(format!("it ended a watch: {}", message["result"])));
            }
            for event in message["result"]["events"].as_array().into_iter().flatten() {
                let change = |pair: Pair| match event["type"] == "DELETE" {
                    true => Change::Delete(pair.key),
                    false => Change::Put(pair),
                };
                self.news.extend(self.etcd.pair(&event["kv"]).map(change));
            }
        }
        Ok(())
    }
}
