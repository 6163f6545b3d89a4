//! What a node's catalog asks of etcd, from threads that may block.

use std::sync::Arc;

use aenv_catalog::{Coordinator, Error as CatalogError, RecordKind, Result};
use tokio::runtime::Handle;

use crate::error::Error;
use crate::layout::{Key, Kind};
use crate::member::Member;

struct Blocking {
    member: Arc<Member>,
    runtime: Handle,
}

/// A member's cluster, for [`aenv_catalog::Catalog::open`]. Call it on the runtime that is to speak to etcd.
pub fn coordinator(member: Arc<Member>) -> Arc<dyn Coordinator> {
    Arc::new(Blocking { member, runtime: Handle::current() })
}

impl Blocking {
    fn ask<T: Send + 'static, F>(
        &self,
        id: &str,
        question: impl FnOnce(Arc<Member>, String) -> F,
    ) -> Result<T>
    where
        F: Future<Output = Result<T, Error>> + Send + 'static,
    {
        let (reply, answer) = std::sync::mpsc::channel();
        let question = question(self.member.clone(), id.to_owned());
        self.runtime.spawn(async move { drop(reply.send(question.await)) });
        let answer = answer.recv().unwrap_or_else(|_| Err(Error::Etcd("the node is shutting down".into())));
        answer.map_err(|error| CatalogError::Coordinator(error.into()))
    }
}

fn owned(kind: RecordKind) -> Kind {
    if kind == RecordKind::Volume { Kind::Volume } else { Kind::Sandbox }
}

impl Coordinator for Blocking {
    fn release(&self, kind: RecordKind, id: &str) -> Result<u64> {
        let epoch = self.ask(id, async move |member, id| match owned(kind) {
            Kind::Sandbox => member.release(&id).await.map(Some),
            // A volume is released from its creation on.
            Kind::Volume => {
                let ownership = member.read(Kind::Volume, &id).await?.ownership;
                Ok(ownership
                    .filter(|ownership| ownership.node == member.tag)
                    .map(|ownership| ownership.epoch))
            }
        })?;
        epoch.ok_or_else(|| CatalogError::NotOwner(id.to_owned()))
    }

    fn acquire(&self, id: &str, epoch: u64) -> Result<()> {
        let is_ours = self.ask(id, async move |member, id| member.acquire(&id, epoch).await)?;
        if is_ours { Ok(()) } else { Err(CatalogError::NotOwner(id.to_owned())) }
    }

    fn is_needed(&self, kind: RecordKind, id: &str, epoch: u64) -> Result<bool> {
        let entry = self.ask(id, async move |member, id| member.read(owned(kind), &id).await)?;
        Ok(entry.ownership.and_then(|ownership| ownership.since).is_some_and(|since| since <= epoch))
    }

    fn announce(&self, id_or_name: &str) -> Result<()> {
        self.ask(id_or_name, async |member, subject| member.etcd.put(Key::Changed, subject.into()).await)
    }
}
