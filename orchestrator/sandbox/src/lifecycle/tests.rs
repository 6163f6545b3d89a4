//! Random histories, with failing steps, checked against a model of what the driver holds.

use proptest::prelude::*;

use super::*;

fn kept() -> impl Strategy<Value = Kept> {
    prop_oneof![Just(Kept::Everything), Just(Kept::Disks)]
}

fn seconds() -> impl Strategy<Value = Seconds> {
    prop_oneof![10 => 0..200u32, 1 => Just(Seconds::MAX)]
}

fn event() -> impl Strategy<Value = Event> {
    prop_oneof![
        8 => kept().prop_map(Event::Pause),
        8 => (seconds(), any::<bool>()).prop_map(|(ttl, reboot)| Event::Connect { ttl, reboot }),
        4 => Just(Event::Wake),
        4 => seconds().prop_map(Event::SetTimeout),
        4 => seconds().prop_map(Event::Extend),
        2 => prop::option::of(seconds()).prop_map(Event::SetRetention),
        2 => Just(Event::Amend),
        4 => kept().prop_map(Event::Capture),
        4 => prop::option::of(seconds()).prop_map(|ttl| Event::Rewind { ttl }),
        8 => Just(Event::Alarm),
        4 => Just(Event::Idle),
        2 => Just(Event::Shutdown),
        1 => prop_oneof![Just(Event::Kill), Just(Event::Crash("panic".into()))],
    ]
}

fn lifecycle() -> impl Strategy<Value = Lifecycle> {
    let on_timeout = prop_oneof![Just(OnTimeout::Kill), kept().prop_map(OnTimeout::Pause)];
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
enum Holds {
    Machine,
    Saved(Kept),
    Nothing,
}

impl Holds {
    /// Panics where the driver would lack what the action needs.
    fn perform(self, action: &Action) -> Holds {
        match (self, action) {
            (Holds::Machine, Action::Suspend(kept)) => Holds::Saved(*kept),
            (Holds::Saved(Kept::Everything), Action::Resume { .. })
            | (Holds::Saved(Kept::Disks), Action::Resume { reboot: true })
            | (Holds::Machine | Holds::Saved(_), Action::Replace) => Holds::Machine,
            (Holds::Machine, Action::Capture(_) | Action::Note)
            | (Holds::Saved(_), Action::ShareSaved | Action::Note) => self,
            (Holds::Machine | Holds::Saved(_), Action::Destroy(_)) => Holds::Nothing,
            _ => panic!("{action:?} while holding {self:?}"),
        }
    }
}

fn check_step(before: Lifecycle, event: &Event, action: &Action, next: Lifecycle, now: Time) {
    // State is thrown away only on request, or when its time has come.
    match (event, action) {
        (Event::Kill | Event::Crash(_), _) => {}
        (Event::Alarm, Action::Destroy(_)) => match before.deadline() {
            Some(deadline) => assert!(deadline <= now && before.on_timeout == OnTimeout::Kill),
            None => assert!(before.expires_at().unwrap() <= now),
        },
        (Event::Connect { .. }, Action::Resume { reboot: true }) => assert_eq!(before.idle_deadline, None),
        (_, Action::Destroy(_)) => panic!("{event:?} destroyed the sandbox"),
        (Event::Wake, Action::Resume { reboot }) => {
            assert!((before.auto_resume || before.idle_deadline.is_some()) && !reboot)
        }
        (Event::Shutdown, Action::Suspend(kept)) => assert_eq!(*kept, Kept::Everything),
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
        (Event::Idle, old, new) | (_, old @ Some(_), new @ Some(_)) => assert_eq!(new, old),
        (_, None, Some(new)) => assert!(is_running && new >= after(now, MIN_IMPLIED_TTL)),
        _ => {}
    }
    match event {
        Event::Connect { .. } | Event::Rewind { .. } | Event::Wake => assert!(is_running),
        Event::Pause(_) | Event::Idle | Event::Shutdown => assert!(!is_running),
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
        let (mut now, mut holds) = (Time::UNIX_EPOCH, Holds::Machine);
        for (event, wait, succeeds) in history {
            now = after(now, wait);
            let was_due = lifecycle.alarm().is_some_and(|due| due <= now);
            let step = match lifecycle.plan(event.clone(), now) {
                Ok(step) => step,
                Err(refusal) => {
                    prop_assert_ne!(holds, Holds::Machine);
                    prop_assert_eq!(refusal == Refusal::Gone, holds == Holds::Nothing);
                    continue;
                }
            };
            let is_alarm = matches!(event, Event::Alarm);
            prop_assert!(!is_alarm || was_due || step.action == Action::Note);
            let would_hold = holds.perform(&step.action);
            if succeeds {
                let next = step.finish(now);
                if is_alarm && !was_due {
                    prop_assert_eq!(next, lifecycle);
                    continue;
                }
                check_step(lifecycle, &event, &step.action, next, now);
                (lifecycle, holds) = (next, would_hold);
            } else if is_alarm {
                lifecycle.snooze(now);
                prop_assert!(lifecycle.alarm().is_none_or(|due| due > now), "a hot retry loop");
            }
            let expected = match lifecycle.state {
                State::Running { .. } => Holds::Machine,
                State::Paused { kept, .. } => Holds::Saved(kept),
                State::Gone => Holds::Nothing,
            };
            prop_assert_eq!(holds, expected);
            prop_assert!(holds != Holds::Machine || lifecycle.alarm().is_some(), "it would run for ever");
        }
    }
}
