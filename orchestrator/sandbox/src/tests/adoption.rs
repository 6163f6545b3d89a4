//! Which state of a sandbox counts, when a dead server has left two.

use super::*;
use crate::machine::{AfterCapture, Attachments};

impl Rig {
    /// Leaves a guest for the next node, as if it had been `sandbox`'s since `run` rewinds.
    async fn leave(&self, sandbox: &Record, value: u8, run: u64, is_frozen: bool) {
        let snapshot = aenv_store::Snapshot {
            machine_state: [value].into(),
            ..aenv_store::Snapshot::of_disks(1, 0, Vec::new())
        };
        let mut machine = self.host.fork(&snapshot.into(), Attachments::default()).await.unwrap();
        machine.make_adoptable(&serde_json::json!({ "record": sandbox, "run": run })).unwrap();
        lock(self.host.guests().last().unwrap()).identity.sandbox_id = sandbox.id.clone();
        if is_frozen {
            machine.capture(AfterCapture::StayFrozen).await.unwrap();
        }
        lock(&self.host.0).survivors.push(machine);
    }
}

#[tokio::test]
async fn the_later_state_counts() {
    let mut rig = Rig::new().await;
    let mut records = Vec::new();
    for _ in 0..4 {
        records.push(rig.holding(1).await.record());
    }
    let [saved, resumed, unsaved, rewound] = &records[..] else { unreachable!() };
    for record in [unsaved, rewound] {
        rig.node.sandbox(&record.id).unwrap().kill().await.unwrap();
    }
    for (record, value, run, is_frozen) in [
        (saved, 2, 0, true),
        (resumed, 2, 0, false),
        (unsaved, 2, 0, true),
        (rewound, 2, 1, false),
        (rewound, 3, 0, false),
    ] {
        rig.leave(record, value, run, is_frozen).await;
    }
    // This pauses the first two.
    rig.restart().await;

    assert_eq!((rig.host.guests().len(), rig.node.counts().guests), (3, 3));
    for record in [resumed, unsaved, rewound] {
        let sandbox = rig.node.sandbox(&record.id).unwrap();
        assert_eq!((rig.value(&sandbox), sandbox.record().lifecycle), (2, record.lifecycle));
        sandbox.kill().await.unwrap();
    }
    let sandbox = rig.node.sandbox(&saved.id).unwrap();
    assert!(sandbox.connect(CONNECT).await.unwrap().resumed);
    assert_eq!(rig.value(&sandbox), 1);
    sandbox.kill().await.unwrap();
    rig.assert_only_base_is_left().await;
}

#[tokio::test]
async fn without_a_journal_nothing_starts_and_no_policy_changes_but_a_deadline_does() {
    let rig = Rig::new().await;
    let (running, paused) = (rig.holding(1).await, rig.holding(2).await);
    paused.pause(Scope::Full, false).await.unwrap();
    let before = running.record();
    rig.inject(Fault::Journal);
    assert!(rig.create(new_sandbox()).await.is_err() && paused.connect(CONNECT).await.is_err());
    assert!(running.set_egress(Egress { allow_internet: Some(false), ..Egress::default() }).await.is_err());
    let after = running.set_timeout(9000).await.unwrap().record;
    assert!(after.egress == before.egress && after.lifecycle.deadline() > before.lifecycle.deadline());
    rig.inject(None);
    paused.connect(CONNECT).await.unwrap();
    assert_eq!((rig.value(&paused), rig.host.guests().len()), (2, 2));
}
