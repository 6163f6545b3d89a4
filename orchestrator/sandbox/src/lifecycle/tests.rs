//! Random histories, with failing steps, checked against a model of what the driver holds.

use proptest::prelude::*;

use super::*;

fn scope() -> impl Strategy<Value = Scope> {
    prop_oneof![Just(Scope::Full), Just(Scope::DiskOnly)]
}

fn seconds() -> impl Strategy<Value = Seconds> {
    prop_oneof![10 => 0..200u32, 1 => Just(Seconds::MAX)]
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        8 => scope().prop_map(Event::Pause),
        8 => (seconds(), any::<bool>()).prop_map(|(ttl, reboot)| Event::Connect { ttl, reboot, auto_pause: None }),
        4 => Just(Event::Wake),
        4 => seconds().prop_map(Event::SetTimeout),
        4 => seconds().prop_map(Event::Extend),
        2 => prop::option::of(seconds()).prop_map(Event::SetRetention),
        4 => prop::sample::select(vec![
            Event::SetEgress, Event::PatchParams, Event::Reparent, Event::ReadConsole, Event::SaveVolumes { flush: true },
            Event::VolumeLost, Event::Adopt { is_frozen: true }, Event::NetworkLost, Event::Transfer, Event::VerifyOwner,
        ]),
        3 => prop_oneof![Just(Event::Migrate), Just(Event::Arrive)],
        4 => scope().prop_map(Event::Capture),
        4 => prop::option::of(seconds()).prop_map(|ttl| Event::Rewind { ttl }),
        8 => Just(Event::Alarm),
        4 => Just(Event::Idle),
        4 => prop::sample::select(vec![Event::PageOut { is_urgent: true }, Event::MemoryShort, Event::MemoryFree]),
        2 => Just(Event::Shutdown),
        1 => prop_oneof![Just(Event::Kill), Just(Event::Moved), Just(Event::Crash("panic".into()))],
    ]
}

fn lifecycle() -> impl Strategy<Value = Lifecycle> {
    let on_timeout = prop_oneof![Just(OnTimeout::Kill), scope().prop_map(OnTimeout::Pause)];
    (seconds(), on_timeout, any::<bool>(), prop::option::of(seconds())).prop_map(
        |(ttl, on_timeout, auto_resume, retention)| {
            Lifecycle::new(
                Time::UNIX_EPOCH,
                ttl,
                on_timeout,
                auto_resume,
                retention,
                auto_resume.then_some(1),
            )
        },
    )
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Resources {
    Machine,
    Saved(Scope),
    Nothing,
}

impl Resources {
    /// Panics where the driver would lack what the action needs.
    fn perform(self, action: &Action) -> Resources {
        match (self, action) {
            (Resources::Machine, Action::Suspend(scope)) => Resources::Saved(*scope),
            (Resources::Saved(Scope::Full), Action::Resume { .. })
            | (Resources::Saved(Scope::DiskOnly), Action::Resume { reboot: true })
            | (Resources::Machine | Resources::Saved(_), Action::Replace) => Resources::Machine,
            (
                Resources::Machine,
                Action::Capture(_)
                | Action::PatchParams
                | Action::ReadConsole
                | Action::PageOut { .. }
                | Action::SaveVolumes { .. }
                | Action::Adopt { .. },
            )
            | (Resources::Saved(_), Action::ShareSaved | Action::Transfer | Action::VerifyOwner)
            | (
                Resources::Machine | Resources::Saved(_),
                Action::Update | Action::ApplyEgress | Action::Reparent | Action::DetachVolumes,
            ) => self,
            (Resources::Machine | Resources::Saved(_), Action::Destroy(_)) => Resources::Nothing,
            _ => panic!("{action:?} while holding {self:?}"),
        }
    }
}

fn check_step(before: Lifecycle, event: &Event, action: &Action, next: Lifecycle, now: Time) {
    // State is thrown away only on request, or when its time has come.
    match (event, action) {
        (Event::Kill | Event::Crash(_), _) => {}
        (Event::Moved, _) => assert!(matches!(before.state, State::Paused { .. })),
        (Event::Alarm, Action::Destroy(_)) => match before.deadline() {
            Some(deadline) => assert!(deadline <= now && before.on_timeout == OnTimeout::Kill),
            None => assert!(before.expires_at().unwrap() <= now),
        },
        (Event::Connect { .. }, Action::Resume { reboot: true }) => assert!(!before.is_dormant()),
        (_, Action::Destroy(_)) => panic!("{event:?} destroyed the sandbox"),
        (Event::Wake, Action::Resume { reboot }) => {
            assert!((before.auto_resume || before.is_dormant()) && !reboot)
        }
        (Event::MemoryFree, Action::Resume { .. }) => assert!(before.waits_for_memory()),
        (Event::MemoryShort, Action::Suspend(_)) => assert!(next.wakes_on_traffic()),
        (Event::Shutdown, Action::Suspend(scope)) => assert_eq!(*scope, Scope::Full),
        _ => {}
    }
    let is_running = matches!(next.state, State::Running { .. });
    match (event, before.deadline(), next.deadline()) {
        (Event::SetTimeout(ttl) | Event::Rewind { ttl: Some(ttl) }, _, new) => {
            assert_eq!(new, Some(after(now, *ttl)))
        }
        (Event::Connect { ttl, .. } | Event::Extend(ttl), old, new) => {
            assert!(new >= Some(after(now, *ttl)) && new >= old)
        }
        (Event::Pause(_), _, new) => assert_eq!(new, None),
        (Event::Idle | Event::MemoryShort | Event::Migrate, old, new) | (_, old @ Some(_), new @ Some(_)) => {
            assert_eq!(new, old)
        }
        (_, None, Some(new)) => assert!(is_running && new >= after(now, MIN_IMPLIED_TTL)),
        _ => {}
    }
    match event {
        Event::Connect { .. } | Event::Rewind { .. } | Event::Wake => assert!(is_running),
        Event::Pause(_)
        | Event::Idle
        | Event::MemoryShort
        | Event::Migrate
        | Event::Shutdown
        | Event::NetworkLost => {
            assert!(!is_running)
        }
        Event::Alarm => assert!(next.deadline().is_none_or(|deadline| deadline > now)),
        _ => {}
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(2000))]

    #[test]
    fn histories_agree_with_the_model(
        mut lifecycle in lifecycle(),
        history in prop::collection::vec((event(), 0..60u32, prop::bool::weighted(0.8)), 1..80),
    ) {
        let (mut now, mut resources) = (Time::UNIX_EPOCH, Resources::Machine);
        for (event, wait, succeeds) in history {
            now = after(now, wait);
            let was_due = lifecycle.alarm().is_some_and(|due| due <= now);
            let step = match lifecycle.plan(event.clone(), now) {
                Ok(step) => step,
                Err(refusal) => {
                    prop_assert_eq!(refusal == Refusal::Running, resources == Resources::Machine);
                    prop_assert_eq!(refusal == Refusal::Gone, resources == Resources::Nothing);
                    continue;
                }
            };
            let is_alarm = matches!(event, Event::Alarm);
            prop_assert!(!is_alarm || was_due || step.action == Action::Update);
            let next_resources = resources.perform(&step.action);
            if succeeds {
                let next = step.finish(now);
                if is_alarm && !was_due {
                    prop_assert_eq!(next, lifecycle);
                    continue;
                }
                check_step(lifecycle, &event, &step.action, next, now);
                (lifecycle, resources) = (next, next_resources);
            } else if is_alarm {
                lifecycle.snooze(now);
                prop_assert!(lifecycle.alarm().is_none_or(|due| due > now), "a hot retry loop");
            }
            let expected = match lifecycle.state {
                State::Running { .. } => Resources::Machine,
                State::Paused { scope, .. } => Resources::Saved(scope),
                State::Gone => Resources::Nothing,
            };
            prop_assert_eq!(resources, expected);
            // Without an idle timeout, a record cannot tell idleness from a migration.
            if lifecycle.idle_timeout.is_some() || !lifecycle.is_dormant() || lifecycle.is_migrating() || lifecycle.waits_for_memory() {
                let stored: Lifecycle = serde_json::from_value(serde_json::json!(lifecycle)).unwrap();
                prop_assert_eq!(stored, Lifecycle { retry_at: None, ..lifecycle });
            }
            prop_assert!(resources != Resources::Machine || lifecycle.alarm().is_some(), "it would run for ever");
        }
    }
}

#[test]
fn a_paused_sandbox_remembers_the_time_that_it_had_left() {
    let at = |seconds| after(Time::UNIX_EPOCH, seconds);
    let next = |from: Lifecycle, event, seconds| from.plan(event, at(seconds)).unwrap().finish(at(seconds));
    let created = Lifecycle::new(at(0), 600, OnTimeout::Pause(Scope::Full), false, None, None);
    let extended = next(created, Event::SetTimeout(5000), 100);
    assert_eq!(extended.time_left(), None);
    assert_eq!(next(extended, Event::Pause(Scope::Full), 1100).time_left(), Some(4000));
    assert_eq!(next(extended, Event::Alarm, 5100).time_left(), Some(600));
}
