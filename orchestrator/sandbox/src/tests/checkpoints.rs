//! Checkpoints: their order with traffic, and how long they are kept.

use super::*;

fn keeping(keep: u32) -> NewSandbox {
    NewSandbox { checkpoints: CheckpointPolicy { after_command: true, keep }, ..new_sandbox() }
}

impl Rig {
    async fn take_steps(&self, sandbox: &Sandbox, values: impl IntoIterator<Item = u8>) -> Vec<Arc<Entry>> {
        for value in values {
            let guest = sandbox.client(false).await.unwrap();
            lock(&self.guest(sandbox)).value = value;
            sandbox.checkpoint_after(&guest, format!("set {value}"), Some(0));
        }
        self.node.checkpoints(sandbox).await.unwrap()
    }

    fn steps_of(&self, sandbox: &Sandbox) -> Vec<u64> {
        let entries = self.node.snapshots().checkpoints_of(&sandbox.record().id);
        entries.iter().map(|entry| entry.record.step.as_ref().unwrap().number).collect()
    }

    fn checkpoint_files(&self) -> Vec<std::path::PathBuf> {
        let files = fs::read_dir(self.config.data_dir.join("catalog/checkpoints")).unwrap();
        files.map(|file| file.unwrap().path()).collect()
    }
}

#[tokio::test]
async fn nothing_later_gets_into_one_and_a_rewind_branches() {
    let rig = Rig::new().await;
    let sandbox = rig.create(keeping(10)).await.unwrap();
    let taken = rig.take_steps(&sandbox, 1..=3).await;
    for (value, entry) in (1..).zip(&taken) {
        sandbox.rewind(entry.clone(), Rewind::default()).await.unwrap();
        assert_eq!(rig.value(&sandbox), value);
    }
    let before_the_rewind = sandbox.client(false).await.unwrap();
    sandbox.rewind(taken[0].clone(), Rewind::default()).await.unwrap();
    sandbox.checkpoint_after(&before_the_rewind, "too late".into(), Some(0));
    let all = rig.take_steps(&sandbox, [4]).await;
    let parents = all.iter().map(|entry| rig.node.descent_of_snapshot(&entry.record).parent.unwrap());
    let ids = [&rig.node.snapshots().resolve("base").unwrap(), &taken[0], &taken[1], &taken[0]]
        .map(|entry| entry.record.id.clone());
    assert_eq!((rig.steps_of(&sandbox), parents.collect()), (vec![1, 2, 3, 4], ids.to_vec()));
    assert_eq!((rig.records().len(), rig.node.catalog().backlog().0), (1, 0));
}

#[tokio::test]
async fn beyond_keep_only_those_stay_that_are_promoted_or_have_descendants() {
    let rig = Rig::new().await;
    let sandbox = rig.create(keeping(3)).await.unwrap();
    let taken = rig.take_steps(&sandbox, 1..=3).await;
    let id = |step: usize| taken[step - 1].record.id.clone();
    rig.node.promote(&id(1), Some(Name::parse("best").unwrap())).await.unwrap();
    let started = rig.create(NewSandbox { template: id(2), ..new_sandbox() }).await.unwrap();
    let (snapshot, _) = sandbox.snapshot(None, Scope::Full).await.unwrap();
    rig.take_steps(&sandbox, [4]).await;
    let child = rig.node.fork(&sandbox, 1, 0, 600).await.unwrap().0.remove(0).unwrap();
    rig.take_steps(&child, [40]).await;
    rig.take_steps(&sandbox, 5..=9).await;
    assert_eq!((rig.steps_of(&sandbox), rig.steps_of(&child)), (vec![1, 2, 3, 4, 7, 8, 9], vec![1]));
    assert_eq!(child.record().checkpoints, sandbox.record().checkpoints);

    sandbox.set_checkpoint_policy(keeping(1).checkpoints).await.unwrap();
    assert_eq!(rig.steps_of(&sandbox), [1, 2, 3, 4, 9]);
    for (ending, left) in [(&sandbox, &[1, 2, 3, 4][..]), (&started, &[1, 3, 4]), (&child, &[1, 3])] {
        ending.kill().await.unwrap();
        assert_eq!(rig.steps_of(&sandbox), left);
    }
    rig.node.delete_snapshot(&snapshot.record.id).await.unwrap();
    assert_eq!((rig.steps_of(&sandbox), rig.checkpoint_files().len()), (vec![1], 0));
    let best = rig.create(NewSandbox { template: "best".into(), ..new_sandbox() }).await.unwrap();
    assert_eq!((rig.value(&best), best.record().template_id.clone()), (1, id(1)));
}

#[tokio::test]
async fn they_outlast_a_restart_unless_a_power_cut_has_damaged_them() {
    let mut rig = Rig::new().await;
    let sandbox = rig.create(keeping(3)).await.unwrap();
    let taken = rig.take_steps(&sandbox, 1..=4).await;
    let file =
        |entry: &Entry| rig.config.data_dir.join(format!("catalog/checkpoints/{}.record", entry.record.id));
    fs::write(file(&taken[2]), []).unwrap();
    // As if the server had died in the middle of a promotion.
    let (path, bytes) = (file(&taken[1]), fs::read(file(&taken[1])).unwrap());
    rig.node.promote(&taken[1].record.id, None).await.unwrap();
    fs::write(path, bytes).unwrap();
    rig.restart().await;

    let sandbox = rig.node.sandbox(&sandbox.record().id).unwrap();
    assert_eq!((rig.steps_of(&sandbox), rig.checkpoint_files().len()), (vec![2, 3], 1));
    sandbox.rewind(taken[0].clone(), Rewind::default()).await.unwrap();
    assert_eq!(rig.value(&sandbox), 2);
    rig.take_steps(&sandbox, [5]).await;
    assert_eq!(rig.steps_of(&sandbox), [2, 3, 5]);
    sandbox.kill().await.unwrap();
    // The promoted one descends from the first.
    assert_eq!(rig.steps_of(&sandbox), [2, 3]);
    rig.node.delete_snapshot(&taken[1].record.id).await.unwrap();
    assert_eq!((rig.steps_of(&sandbox), rig.checkpoint_files().len()), (vec![], 0));
}

#[tokio::test]
async fn one_that_fails_leaves_a_gap_and_holds_nothing_up() {
    let rig = Rig::new().await;
    let sandbox = rig.create(keeping(3)).await.unwrap();
    rig.inject(Fault::Capture);
    rig.take_steps(&sandbox, [1]).await;
    rig.inject(None);
    rig.without_dir("catalog/checkpoints", rig.take_steps(&sandbox, [2])).await;
    rig.take_steps(&sandbox, [3]).await;
    assert_eq!((rig.steps_of(&sandbox), rig.value(&sandbox)), (vec![3], 3));
}
