//! Rewinds in place: when they are taken, and what comes of one that fails or is cut off.

use super::*;
use crate::machine::Attachments;

impl Rig {
    async fn rewinding_in_place() -> Rig {
        let rig = Rig::new().await;
        lock(&rig.host.0).rewinds_in_place = Some(0);
        rig
    }

    fn rewinds_in_place(&self) -> usize {
        lock(&self.host.0).rewinds_in_place.unwrap()
    }

    /// A sandbox that holds 2, and its checkpoint that holds 1.
    async fn after_a_checkpoint(&self) -> (Sandbox, Arc<Entry>) {
        let sandbox = self.holding(1).await;
        let (checkpoint, _) = sandbox.checkpoint().await.unwrap();
        lock(&self.guest(&sandbox)).value = 2;
        (sandbox, checkpoint)
    }
}

#[tokio::test]
async fn only_its_own_history_is_reached_in_place() {
    let rig = Rig::rewinding_in_place().await;
    let ((sandbox, first), (_stranger, foreign)) =
        (rig.after_a_checkpoint().await, rig.after_a_checkpoint().await);
    let (second, _) = sandbox.checkpoint().await.unwrap();
    let child = rig.node.fork(&sandbox, 1, 0, 600).await.unwrap().0.remove(0).unwrap();
    let base = rig.node.snapshots().resolve("base").unwrap();
    for (sandbox, target, value, is_in_place) in [
        (&sandbox, &first, 1, true),
        (&sandbox, &second, 2, true),
        (&sandbox, &base, 0, true),
        (&child, &first, 1, true),
        (&child, &second, 2, false),
        (&sandbox, &foreign, 1, false),
    ] {
        let (before, client) = (rig.rewinds_in_place(), sandbox.client(false).await.unwrap());
        sandbox.rewind(target.clone(), Rewind::default()).await.unwrap();
        assert_eq!((rig.value(sandbox), rig.rewinds_in_place() - before), (value, is_in_place.into()));
        assert_eq!(client.ending().await, Some(Ending::Rewound));
        assert!(!sandbox.client(false).await.unwrap().has_ended() && !lock(&rig.guest(sandbox)).is_torn);
    }
}

#[tokio::test]
async fn a_failure_midway_ends_in_a_fresh_start_on_the_target() {
    let rig = Rig::rewinding_in_place().await;
    let (sandbox, checkpoint) = rig.after_a_checkpoint().await;
    let torn = Arc::downgrade(&rig.guest(&sandbox));
    rig.inject(Fault::Rewind);
    sandbox.rewind(checkpoint, Rewind::default()).await.unwrap();
    assert_eq!((rig.value(&sandbox), torn.strong_count(), rig.node.counts().guests), (1, 0, 1));
}

#[tokio::test]
async fn if_no_guest_starts_either_the_target_stays_as_a_snapshot() {
    let rig = Rig::rewinding_in_place().await;
    let (sandbox, checkpoint) = rig.after_a_checkpoint().await;
    rig.inject(Fault::Refusal);
    assert!(sandbox.rewind(checkpoint.clone(), Rewind::default()).await.is_err());
    eventually(|| rig.node.sandboxes().is_empty() && rig.node.counts().guests == 0).await;
    rig.inject(None);
    let again =
        rig.create(NewSandbox { template: checkpoint.record.id.clone(), ..new_sandbox() }).await.unwrap();
    assert_eq!(rig.value(&again), 1);
}

#[tokio::test]
async fn the_next_server_finishes_a_rewind_that_left_a_guest_torn() {
    let mut rig = Rig::rewinding_in_place().await;
    let sandbox = rig.holding(1).await;
    let ((snapshot, _), record) = (sandbox.snapshot(None, Scope::Full).await.unwrap(), sandbox.record());
    sandbox.kill().await.unwrap();
    let mixed = aenv_store::Snapshot {
        machine_state: [99].into(),
        ..aenv_store::Snapshot::of_disks(1, 0, Vec::new())
    };
    let mut machine = rig.host.fork(&mixed.into(), Attachments::default()).await.unwrap();
    let rewind =
        serde_json::json!({ "target": snapshot.record.id, "how": { "ttl": 9000, "volumes": false } });
    machine.make_adoptable(&serde_json::json!({ "record": *record, "run": 0, "rewind": rewind })).unwrap();
    lock(&rig.host.guests()[0]).is_torn = true;
    lock(&rig.host.0).survivors.push(machine);
    rig.restart().await;

    let sandbox = rig.node.sandbox(&record.id).unwrap();
    sandbox.client(false).await.unwrap();
    assert_eq!((rig.value(&sandbox), rig.host.guests().len()), (1, 1));
    assert!(sandbox.record().lifecycle.deadline() > record.lifecycle.deadline());
}
