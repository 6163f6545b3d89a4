//! Calls fired at one sandbox at once, some by clients that leave: a serial order must explain all answers.

use std::time::Instant;

use aenv_common::describe;
use proptest::prelude::*;

use super::*;

#[derive(Clone, Copy, Debug)]
enum Call {
    Pause,
    Resume,
    Fork,
    Snapshot,
    Rewind(u8),
    Timeout(Seconds),
    Visit,
    Kill,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Answer {
    Done,
    Resumed,
    /// The value in a fork, or in a sandbox from a snapshot.
    Copied(u8),
    IsPaused,
    IsGone,
}

#[derive(Clone, Copy, Debug)]
struct Attempt {
    call: Call,
    began: Instant,
    /// Absent if the client left. The call may then take effect or not.
    answer: Option<(Answer, Instant)>,
}

/// A sandbox that takes one call at a time.
#[derive(Clone, Copy)]
enum Model {
    Running { value: u8, is_due: bool },
    Paused { value: u8 },
    Gone,
}

impl Model {
    const FIRST: Model = Model::Running { value: 0, is_due: false };

    fn after(self, call: Call) -> (Model, Answer) {
        use Model::{Gone, Paused, Running};
        match (self, call) {
            (Gone, _) => (Gone, Answer::IsGone),
            (_, Call::Kill) => (Gone, Answer::Done),
            (Running { value, .. } | Paused { value }, Call::Fork | Call::Snapshot) => {
                (self, Answer::Copied(value))
            }
            (Running { value, .. }, Call::Pause) => (Paused { value }, Answer::Done),
            (Running { value, .. }, Call::Resume) => (Running { value, is_due: false }, Answer::Done),
            (Running { value, .. }, Call::Timeout(ttl)) => {
                (Running { value, is_due: ttl == 0 }, Answer::Done)
            }
            (Running { is_due, .. }, Call::Rewind(value)) => (Running { value, is_due }, Answer::Done),
            (Running { .. }, Call::Visit) => (self, Answer::Done),
            (Paused { value }, Call::Resume) => (Running { value, is_due: false }, Answer::Resumed),
            (Paused { .. }, Call::Rewind(value)) => (Running { value, is_due: false }, Answer::Done),
            (Paused { .. }, Call::Pause | Call::Timeout(_) | Call::Visit) => (self, Answer::IsPaused),
        }
    }

    /// Whether some order of `attempts` gives their answers. One that was answered before another began
    /// comes before it, and a deadline that is due may bring `expiry` between any two.
    fn explains(self, attempts: &[Attempt], expiry: Call) -> bool {
        let Some(first_end) = attempts.iter().filter_map(|attempt| Some(attempt.answer?.1)).min() else {
            return true;
        };
        let may_be_next = |(at, attempt): (usize, &Attempt)| {
            let (next, expected) = self.after(attempt.call);
            attempt.began <= first_end
                && attempt.answer.is_none_or(|(answer, _)| answer == expected)
                && next.explains(&[&attempts[..at], &attempts[at + 1..]].concat(), expiry)
        };
        attempts.iter().enumerate().any(may_be_next)
            || matches!(self, Model::Running { is_due: true, .. })
                && self.after(expiry).0.explains(attempts, expiry)
    }
}

impl Rig {
    async fn answer(&self, sandbox: &Sandbox, call: Call) -> Answer {
        let done = |_| Answer::Done;
        let answer = async {
            match call {
                Call::Pause => sandbox.pause(Scope::Full, false).await.map(done),
                Call::Resume => {
                    Ok(if sandbox.connect(CONNECT).await?.resumed { Answer::Resumed } else { Answer::Done })
                }
                Call::Timeout(ttl) => sandbox.set_timeout(ttl).await.map(done),
                Call::Visit => sandbox.client(false).await.map(|_| Answer::Done),
                Call::Kill => sandbox.kill().await.map(done),
                Call::Rewind(value) => sandbox
                    .rewind(self.node.snapshots().resolve(&format!("holds-{value}"))?, Rewind::default())
                    .await
                    .map(done),
                Call::Fork => {
                    Ok(Answer::Copied(self.value(&self.node.fork(sandbox, 1, 0, 600).await?.0.remove(0)?)))
                }
                Call::Snapshot => {
                    let template = sandbox.snapshot(None, Scope::Full).await?.0.record.id.clone();
                    Ok(Answer::Copied(
                        self.value(&self.create(NewSandbox { template, ..new_sandbox() }).await?),
                    ))
                }
            }
        };
        match answer.await {
            Ok(answer) => answer,
            Err(Error::Paused(_)) => Answer::IsPaused,
            Err(Error::NoSandbox { .. }) => Answer::IsGone,
            Err(error) => panic!("{call:?}: {}", describe(&error)),
        }
    }
}

/// A call, how many turns of the scheduler its client waits before it, and after how many it leaves.
type Client = (Call, u32, Option<u32>);

async fn race(clients: Vec<Client>, expiry: Call) -> Vec<Attempt> {
    let turns = async |count| {
        for _ in 0..count {
            tokio::task::yield_now().await;
        }
    };
    let (rig, mut tasks) = (Arc::new(Rig::new().await), JoinSet::new());
    for value in [1, 2] {
        let (source, name) = (rig.holding(value).await, Name::parse(&format!("holds-{value}")).unwrap());
        source.snapshot(Some(name), Scope::Full).await.unwrap();
        source.kill().await.unwrap();
    }
    let on_timeout = if let Call::Kill = expiry { OnTimeout::Kill } else { OnTimeout::Pause(Scope::Full) };
    let sandbox = rig.create(NewSandbox { on_timeout, ..new_sandbox() }).await.unwrap();
    let attempt = move |(call, delay, time_limit): Client| {
        let (rig, sandbox) = (rig.clone(), sandbox.clone());
        async move {
            turns(delay).await;
            let began = Instant::now();
            let answer = tokio::select! {
                biased;
                answer = rig.answer(&sandbox, call) => Some((answer, Instant::now())),
                () = turns(time_limit.unwrap_or(0)), if time_limit.is_some() => None,
            };
            (Attempt { call, began, answer }, rig)
        }
    };
    for client in clients {
        tasks.spawn(attempt(client));
    }
    let mut attempts: Vec<_> = tasks.join_all().await.into_iter().map(|(attempt, _)| attempt).collect();
    let (last, rig) = attempt((Call::Fork, 0, None)).await;
    attempts.push(last);

    // What a client that left had asked for may still appear.
    while !rig.host.guests().is_empty() || rig.records().len() > 1 {
        for sandbox in rig.node.sandboxes() {
            let _ = sandbox.kill().await;
        }
        for entry in rig.node.snapshots().entries() {
            let _ = rig.node.delete_snapshot(&entry.record.id).await;
        }
        sleep(Duration::from_millis(1)).await;
    }
    rig.assert_only_base_is_left().await;
    attempts
}

fn client() -> impl Strategy<Value = Client> {
    use Call::*;
    let calls = [
        Pause,
        Pause,
        Resume,
        Resume,
        Fork,
        Snapshot,
        Rewind(1),
        Rewind(2),
        Timeout(0),
        Timeout(600),
        Visit,
        Kill,
    ];
    let turns = || prop_oneof![0..4u32, 0..2000u32];
    (prop::sample::select(calls.to_vec()), turns(), prop::option::weighted(0.2, turns()))
}

proptest! {
    #![proptest_config(ProptestConfig { failure_persistence: None, max_shrink_iters: 0, ..ProptestConfig::default() })]

    #[test]
    fn some_serial_order_explains_every_answer_and_nothing_is_left(
        // With the last fork, each copy has a permit.
        clients in prop::collection::vec(client(), 6),
        expiry in prop::sample::select(vec![Call::Kill, Call::Pause]),
    ) {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(4).enable_all().build().unwrap();
        let attempts = runtime.block_on(async { timeout(Duration::from_secs(120), race(clients, expiry)).await });
        let attempts = attempts.expect("something hangs or leaks");
        prop_assert!(Model::FIRST.explains(&attempts, expiry), "{attempts:#?}");
    }
}

#[test]
fn the_model_minds_which_call_was_answered_first() {
    let start = Instant::now();
    let attempt = |call, answer, began, ended| {
        let at = |seconds| start + Duration::from_secs(seconds);
        Attempt { call, began: at(began), answer: Some((answer, at(ended))) }
    };
    let rewind = attempt(Call::Rewind(1), Answer::Done, 0, 2);
    assert!(Model::FIRST.explains(&[rewind, attempt(Call::Fork, Answer::Copied(0), 1, 3)], Call::Kill));
    assert!(!Model::FIRST.explains(&[rewind, attempt(Call::Fork, Answer::Copied(0), 3, 4)], Call::Kill));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn operations_fired_at_once_all_end_and_lose_nothing() {
    let rig = Rig::new().await;
    for round in 0..20 {
        let sandbox = rig.holding(9).await;
        let (snapshot, _) = sandbox.snapshot(None, Scope::Full).await.unwrap();
        let mut calls = JoinSet::new();
        for call in 0..30 {
            let (node, sandbox, snapshot) = (rig.node.clone(), sandbox.clone(), snapshot.clone());
            calls.spawn(async move {
                match (call * 7 + round) % 6 {
                    0 => sandbox.pause(Scope::Full, false).await.map(drop),
                    1 => sandbox.connect(CONNECT).await.map(drop),
                    2 => node.fork(&sandbox, 1, 0, 600).await.map(drop),
                    3 => sandbox.rewind(snapshot, Rewind::default()).await.map(drop),
                    4 => sandbox.client(true).await.map(drop),
                    _ => sandbox.set_timeout(600).await.map(drop),
                }
            });
        }
        for result in calls.join_all().await {
            assert!(matches!(result, Ok(()) | Err(Error::Paused(_))), "{result:?}");
        }
        for sandbox in rig.node.sandboxes() {
            sandbox.connect(CONNECT).await.unwrap();
            assert_eq!(rig.value(&sandbox), 9);
            let (first, second) = tokio::join!(sandbox.kill(), sandbox.kill());
            assert!(first.is_ok() != second.is_ok());
        }
        rig.node.delete_snapshot(&snapshot.record.id).await.unwrap();
    }
    rig.assert_only_base_is_left().await;
}
