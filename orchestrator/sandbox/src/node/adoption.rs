//! Taking over the sandboxes that an earlier server left, running or paused.

use std::collections::HashMap;

use aenv_catalog::Attachment;
use aenv_common::{blocking, describe};
use aenv_network::Uplink;

use super::Node;
use crate::error::Result;
use crate::instance::AdoptionRecord;
use crate::lifecycle::{self, Event};
use crate::machine::Survivor;
use crate::operation::Operation;
use crate::record::Record;
use crate::rewind::UnfinishedRewind;
use crate::starting_volumes::written;

impl Node {
    pub(super) async fn adopt_all(&self, paused: Vec<Record>) -> Result<()> {
        let catalog = self.catalog();
        let mut paused: HashMap<_, _> =
            paused.into_iter().map(|record| (record.id.clone(), record)).collect();
        let mut survivors = self.launcher().host.adopt::<AdoptionRecord<Record>>().await?;
        survivors.sort_by_key(|survivor| std::cmp::Reverse(survivor.owner.run));
        survivors.iter_mut().for_each(|survivor| survivor.machine.close_console_input());
        let launcher = self.0.drivers.launcher.clone();
        let (networks, survivors) =
            blocking(move || (launcher.adopt_networks(&mut survivors), survivors)).await;
        for (survivor, network) in survivors.into_iter().zip(networks) {
            let (id, is_frozen) = (survivor.owner.record.id.clone(), survivor.is_frozen);
            let (is_saved, is_replaced) = (paused.contains_key(&id), self.sandbox(&id).is_ok());
            if !(lifecycle::Survivor { is_frozen, is_saved, is_replaced }).counts() {
                survivor.machine.kill().await;
                continue;
            }
            if paused.remove(&id).is_some()
                && let Err(error) = catalog.paused.remove(&id).await.and(catalog.paused.sync(&id).await)
            {
                tracing::warn!(
                    sandbox = id,
                    "it runs, but its record as a paused one stays: {}",
                    describe(&error)
                );
            }
            if survivor.is_torn {
                self.rewind_again(survivor).await?
            } else {
                self.adopt(survivor, network).await?
            }
        }
        for record in paused.into_values() {
            catalog.paused.allow_release(&record.id);
            let attachments = self.reattach_without_guest(&record).await;
            self.0.drivers.spawn_paused(record, attachments)?;
        }
        Ok(())
    }

    async fn reattach_without_guest(&self, record: &Record) -> Vec<Attachment> {
        let attachments = self.catalog().volumes.reattach(&record.id, &record.guest.drives);
        for attachment in attachments.iter().filter(|attachment| attachment.writes()) {
            attachment.adopt_guest(None).await;
        }
        attachments
    }

    /// Starts a guest on the target of a rewind in place that did not finish. Without the target the sandbox is lost.
    async fn rewind_again(&self, survivor: Survivor<AdoptionRecord<Record>>) -> Result<()> {
        survivor.machine.kill().await;
        let AdoptionRecord { record, rewind, .. } = survivor.owner;
        let again = |UnfinishedRewind { target, how }| {
            Some(Operation::Rewind { entry: self.snapshots().get(&target)?, how })
        };
        let attachments = self.reattach_without_guest(&record).await;
        self.0.drivers.spawn(record, None, attachments, rewind.and_then(again)).map(drop)
    }

    async fn adopt(
        &self,
        survivor: Survivor<AdoptionRecord<Record>>,
        mut network: Result<Option<Uplink>>,
    ) -> Result<()> {
        let is_frozen = survivor.is_frozen;
        let (record, mut instance) =
            self.launcher().adopt(survivor, network.as_mut().ok().and_then(Option::take));
        let attachments = self.catalog().volumes.reattach(&record.id, &record.guest.drives);
        for (attachment, disk) in written(&attachments, &record.guest) {
            instance.machine.rejoin_chain(disk, attachment.chain().clone());
            attachment.adopt_guest(instance.machine.chain_position(disk)).await;
        }
        let sandbox = self.0.drivers.spawn(
            record,
            Some(instance),
            attachments,
            Some(Operation::Plain(Event::Adopt { is_frozen })),
        )?;
        if let Err(error) = network {
            // A resume gives it a new network.
            tracing::warn!(sandbox = sandbox.record().id, "pausing it: {}", describe(&error));
            let _ = sandbox.run(Operation::Plain(Event::NetworkLost)).await;
        }
        Ok(())
    }
}
