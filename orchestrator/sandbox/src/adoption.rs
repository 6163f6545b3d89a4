//! Taking up the sandboxes that an earlier server left, running or paused.
//!
//! That server may have died in the middle of an operation, and left two states of one sandbox. Then the
//! later one counts: the guest that a resume or a rewind had made ready, or the record that a pause had
//! saved, beside which the guest is still frozen.

use std::collections::HashMap;
use std::sync::Arc;

use aenv_common::describe;

use crate::driver::{self, Operation};
use crate::error::Result;
use crate::launcher::Legacy;
use crate::lifecycle::Event;
use crate::machine::Survivor;
use crate::node::Services;
use crate::record::Record;
use crate::volume::written;

pub(crate) async fn take_up(services: &Arc<Services>, paused: Vec<Record>) -> Result<()> {
    let mut paused: HashMap<_, _> = paused.into_iter().map(|record| (record.id.clone(), record)).collect();
    let mut survivors = services.launcher.host.adopt::<Legacy<Record>>().await?;
    survivors.sort_by_key(|survivor| std::cmp::Reverse(survivor.owner.run));
    for survivor in survivors {
        let id = survivor.owner.record.id.clone();
        if services.registry.get(&id).is_ok() || survivor.is_frozen && paused.contains_key(&id) {
            survivor.machine.kill().await;
            continue;
        }
        if paused.remove(&id).is_some()
            && let Err(error) = services.paused.remove(&id).await.and(services.paused.sync(&id).await)
        {
            tracing::warn!(
                sandbox = id,
                "it runs, but its record as a paused one stays: {}",
                describe(&error)
            );
        }
        adopt(services, survivor).await?;
    }
    for record in paused.into_values() {
        services.paused.let_be(&record.id);
        let holds = services.volumes.hold_again(&record);
        for hold in holds.iter().filter(|hold| hold.writes()) {
            hold.rejoin(None).await;
        }
        driver::spawn(services, record, None, holds)?;
    }
    Ok(())
}

async fn adopt(services: &Arc<Services>, mut survivor: Survivor<Legacy<Record>>) -> Result<()> {
    if survivor.is_frozen {
        // Only a guest that has ended fails to resume, and that is the first thing that its driver sees.
        let _ = survivor.machine.resume().await;
    }
    let (record, mut instance, network) = services.launcher.adopt(survivor);
    let holds = services.volumes.hold_again(&record);
    for (hold, disk) in written(&holds, &record.guest) {
        instance.machine.rejoin_chain(disk, hold.chain().clone());
        hold.rejoin(instance.machine.chain_position(disk)).await;
    }
    let sandbox = driver::spawn(services, record, Some(instance), holds)?;
    if let Err(error) = network {
        // Its policy could not be enforced. A resume gives it a new network.
        tracing::warn!(sandbox = sandbox.record().id, "pausing it: {}", describe(&error));
        let _ = sandbox.run(Operation::Plain(Event::Shutdown)).await;
    }
    Ok(())
}
