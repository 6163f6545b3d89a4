//! What a snapshot hands on, what a name means, and what is left of a sandbox that is lost.

use super::*;

impl Rig {
    async fn of(&self, entry: &Entry, egress: Egress) -> Sandbox {
        self.create(NewSandbox { template: entry.record.id.clone(), egress, ..new_sandbox() }).await.unwrap()
    }

    async fn named(&self, sandbox: &Sandbox, name: &str) -> String {
        let taken = self.node.snapshot(sandbox, Name::parse(name).ok(), Scope::Full).await;
        taken.unwrap().0.record.id.clone()
    }

    /// A sandbox that was paused with this value, and has been resumed.
    async fn resumed(&self, value: u8) -> (Sandbox, String) {
        let sandbox = self.holding(value).await;
        let id = sandbox.pause(Scope::Full, false).await.unwrap().record.id.clone();
        self.node.catalog().paused.sync(&id).await.unwrap();
        sandbox.connect(CONNECT).await.unwrap();
        lock(&self.guest(&sandbox)).value = 0;
        (sandbox, id)
    }
}

#[tokio::test]
async fn descendants_have_a_snapshots_policy_unless_they_state_another() {
    let rig = Rig::new().await;
    let closed = NewSandbox { egress: Egress::closed(), is_public: Some(false), ..new_sandbox() };
    let (snapshot, _) = rig.create(closed).await.unwrap().snapshot(None, Scope::Full).await.unwrap();
    let child = rig.of(&snapshot, Egress::default()).await.record();
    assert!(child.egress == Egress::closed() && child.ingress.traffic_token.is_some());
    let open = Egress { allow_internet: Some(true), ..Egress::default() };
    assert_eq!(rig.of(&snapshot, open.clone()).await.record().egress, open);
    let rewound = rig.holding(1).await.rewind(snapshot, Rewind::default()).await.unwrap();
    assert_eq!(rewound.record.egress, Egress::closed());
}

#[tokio::test]
async fn the_variables_of_a_create_never_become_a_templates() {
    let rig = Rig::new().await;
    let env = [("KEY".to_owned(), "secret".to_owned())].into();
    let sandbox = rig.create(NewSandbox { env, ..new_sandbox() }).await.unwrap();
    let (first, _) = sandbox.snapshot(None, Scope::Full).await.unwrap();
    let (second, _) = rig.of(&first, Egress::default()).await.snapshot(None, Scope::Full).await.unwrap();
    let mut of_version_1 = second.record.clone();
    of_version_1.guest.template_env = None;
    for record in [&first.record, &second.record, &of_version_1] {
        assert!(record.guest.env.contains_key("KEY") && rig.node.snapshots().template_env(record).is_empty());
    }
}

#[tokio::test]
async fn a_name_never_goes_back_to_an_older_snapshot() {
    let mut rig = Rig::new().await;
    let sandbox = rig.holding(1).await;
    let (first, second) = (rig.named(&sandbox, "step").await, rig.named(&sandbox, "step").await);
    let is_lost = |rig: &Rig, id| matches!(rig.node.snapshots().resolve("step"), Err(CatalogError::NameLost { older, .. }) if older == id);
    // As a power cut leaves a record that had not reached the disk.
    fs::write(rig.config.data_dir.join(format!("catalog/snapshots/{second}.record")), "").unwrap();
    rig.restart().await;
    assert!(is_lost(&rig, first.clone()));

    let sandbox = rig.holding(2).await;
    let third = rig.named(&sandbox, "step").await;
    assert_eq!(rig.node.snapshots().resolve("step").unwrap().record.id, third);
    rig.node.delete_snapshot(&third).await.unwrap();
    assert!(is_lost(&rig, first));
}

#[tokio::test]
async fn a_snapshot_outlives_its_name() {
    let mut rig = Rig::new().await;
    let id = rig.named(&rig.holding(4).await, "red/task:one").await;
    assert!(
        rig.node.snapshots().resolve("blue/task:one").is_err()
            && rig.node.snapshots().resolve("task:one").is_err()
    );
    rig.node.unname(vec![rig.node.snapshots().resolve("red/task:one").unwrap()]).await.unwrap();
    rig.restart().await;
    assert!(rig.node.snapshots().resolve("red/task:one").is_err());
    assert_eq!(rig.value(&rig.of(&rig.node.snapshots().resolve(&id).unwrap(), Egress::default()).await), 4);
}

#[tokio::test]
async fn pruning_a_long_line_keeps_its_ends_joined() {
    let mut rig = Rig::new().await;
    let (sandbox, mut line) = (rig.holding(1).await, Vec::new());
    for _ in 0..80 {
        line.push(sandbox.snapshot(None, Scope::Full).await.unwrap().0.record.id.clone());
    }
    let last = line.pop().unwrap();
    for id in line[1..40].iter().chain(line[40..].iter().rev()) {
        rig.node.delete_snapshot(id).await.unwrap();
    }
    rig.restart().await;
    let parent = rig.node.descent_of_snapshot(&rig.node.snapshots().get(&last).unwrap().record).parent;
    assert_eq!(parent.as_ref(), line.first());
    rig.node.delete_snapshot(&last).await.unwrap();
    let sandbox = rig.node.sandbox(&sandbox.record().id).unwrap();
    assert_eq!(rig.node.descent_of_sandbox(&sandbox.record()).parent.as_ref(), line.first());
}

#[tokio::test]
async fn a_resumed_sandbox_that_is_lost_leaves_its_last_pause_as_a_snapshot() {
    let rig = Rig::new().await;
    let (sandbox, id) = rig.resumed(7).await;
    assert!(rig.node.snapshots().find(&id).await.is_err() && rig.node.snapshots().entries().len() == 1);
    // A server that finds no guest.
    let after = Node::open(rig.config.clone(), rig.store.clone(), Host::default()).await.unwrap();
    assert!(
        after.find_sandbox(&id).await.is_err()
            && after.catalog().paused.recovery_snapshot(&id).await.is_some()
    );

    lock(&rig.guest(&sandbox)).death.send_replace(true);
    eventually(|| rig.node.sandbox(&id).is_err()).await;
    let restored = rig.of(&rig.node.snapshots().resolve(&id).unwrap(), Egress::default()).await;
    assert_eq!(rig.value(&restored), 7);
    restored.kill().await.unwrap();
    rig.node.kill(&id).await.unwrap();
    rig.assert_only_base_is_left().await;
}

#[tokio::test]
async fn the_last_pause_goes_with_a_later_one_or_with_its_sandbox() {
    let rig = Rig::new().await;
    let (sandbox, id) = rig.resumed(7).await;
    assert_eq!(rig.records().len(), 2);
    sandbox.pause(Scope::Full, false).await.unwrap();
    rig.node.catalog().paused.sync(&id).await.unwrap();
    assert!(!rig.records().contains(&format!("snapshots/{id}")));
    sandbox.connect(CONNECT).await.unwrap();
    sandbox.kill().await.unwrap();
    rig.assert_only_base_is_left().await;
}
