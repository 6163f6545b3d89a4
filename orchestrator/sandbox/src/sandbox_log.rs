//! A sandbox's log: what happened to it, and what its guest wrote to the console. It is bounded, and
//! kept in memory only.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use aenv_common::lock;
use aenv_network::NetworkLog;
use chrono::TimeDelta;

use aenv_types::{Time, now};

const MAX_ENTRIES: usize = 1000;
const MAX_MESSAGE_BYTES: usize = 4096;

/// How much an entry matters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    /// A line of the console.
    Debug,
    /// A change of state.
    Info,
    /// A failed operation.
    Warn,
    /// The sandbox died.
    Error,
}

/// One entry of a sandbox's log.
#[derive(Clone, Debug)]
pub struct LogEntry {
    /// When it was added. No two entries share a millisecond, so that one can serve as a cursor.
    pub time: Time,
    /// How much it matters.
    pub level: Level,
    /// The text, which may come from the guest.
    pub message: String,
}

/// A sandbox's log.
#[derive(Default)]
pub struct SandboxLog {
    entries: Mutex<VecDeque<LogEntry>>,
    console_seen: Mutex<String>,
    /// What it has contacted.
    pub network: Arc<NetworkLog>,
}

impl SandboxLog {
    pub(crate) fn with(network: Arc<NetworkLog>) -> SandboxLog {
        SandboxLog { entries: Mutex::default(), console_seen: Mutex::default(), network }
    }

    /// The entries, oldest first.
    pub fn entries(&self) -> Vec<LogEntry> {
        lock(&self.entries).iter().cloned().collect()
    }

    pub(crate) fn add(&self, level: Level, message: &str) {
        let mut entries = lock(&self.entries);
        let time = entries.back().map_or(now(), |last| now().max(last.time + TimeDelta::milliseconds(1)));
        if entries.len() == MAX_ENTRIES {
            entries.pop_front();
        }
        let message = message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned();
        entries.push_back(LogEntry { time, level, message });
    }

    /// Adds the whole lines at the end of the console that an earlier call has not added.
    pub(crate) fn add_console(&self, tail: &str) {
        let mut seen = lock(&self.console_seen);
        let whole = tail.rfind('\n').map_or("", |end| &tail[..end]);
        let (old, new): (Vec<_>, Vec<_>) = (seen.lines().collect(), whole.lines().collect());
        // No more would be kept, and comparing takes the square of their number.
        let [old, new] = [&old, &new].map(|lines| &lines[lines.len().saturating_sub(MAX_ENTRIES)..]);
        // A tail that has scrolled may begin in the middle of a line.
        let overlaps = |&count: &usize| {
            let old = &old[old.len() - count..];
            old[0].ends_with(new[0]) && old[1..] == new[1..count]
        };
        let overlap = (1..=old.len().min(new.len())).rev().find(overlaps).unwrap_or(0);
        for line in new[overlap..].iter().map(|line| line.trim_end()).filter(|line| !line.is_empty()) {
            self.add(Level::Debug, line);
        }
        *seen = whole.to_owned();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_scrolling_console_is_logged_once() {
        let journal = SandboxLog::default();
        for tail in ["one\ntwo\nthr", "one\ntwo\nthree\n", "wo\nthree\nfour\n", "wo\nthree\nfour\n", "nine\n"]
        {
            journal.add_console(tail);
        }
        let lines: Vec<_> = journal.entries().into_iter().map(|entry| entry.message).collect();
        assert_eq!(lines, ["one", "two", "three", "four", "nine"]);
    }

    #[test]
    fn a_flood_is_bounded_and_keeps_its_order() {
        let journal = SandboxLog::default();
        (0..3 * MAX_ENTRIES).for_each(|_| journal.add(Level::Info, &"é".repeat(MAX_MESSAGE_BYTES)));
        let entries = journal.entries();
        assert_eq!((entries.len(), entries[0].message.len()), (MAX_ENTRIES, MAX_MESSAGE_BYTES));
        assert!(entries.is_sorted_by(|a, b| a.time.timestamp_millis() < b.time.timestamp_millis()));
    }

    #[test]
    fn a_console_full_of_short_lines_does_not_hold_up_its_sandbox() {
        aenv_test_support::cap::capped(32, || {
            let journal = SandboxLog::default();
            (0..300).for_each(|round| journal.add_console(&format!("{}{round}\n", "y\n".repeat(16_000))));
            assert_eq!(journal.entries()[MAX_ENTRIES - 1].message, "299");
        });
    }
}
