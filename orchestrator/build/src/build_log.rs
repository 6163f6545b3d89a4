//! A build's log: bounded, and kept in a file so that it outlives the server.
//!
//! The file is lines of JSON, of which the first gives the version. Each entry is appended with the line
//! break before it, so a write that was torn spoils no other entry. A log that cannot be written stays in
//! memory, and never fails its build.

use std::borrow::Cow;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;
use std::time::Duration;

use aenv_common::parse_versioned;
use aenv_sandbox::{Level, LogEntry};
use aenv_types::{Time, now};
use serde::de::IgnoredAny;
use serde::{Deserialize, Serialize};

const VERSION: u32 = 1;
/// A log of this size takes no more of what commands print.
const MAX_OUTPUT_BYTES: usize = 2 << 20;
/// A log of this size takes nothing more but the build's error.
const MAX_LOG_BYTES: usize = 4 << 20;
pub(crate) const MAX_MESSAGE_BYTES: usize = 16 << 10;

#[derive(Serialize, Deserialize)]
#[serde(remote = "Level", rename_all = "lowercase")]
enum SavedLevel {
    Debug,
    Info,
    Warn,
    Error,
}

#[derive(Serialize, Deserialize)]
struct SavedEntry {
    time: Time,
    #[serde(with = "SavedLevel")]
    level: Level,
    message: String,
}

/// Its methods block, briefly.
pub(crate) struct Log {
    path: PathBuf,
    /// While entries are being added, and for good if the file lacks some.
    entries: Option<Vec<LogEntry>>,
    bytes: usize,
    has_failed: bool,
    is_output_cut: bool,
}

impl Log {
    /// The log in a file, which need not exist. It is read only when it is needed.
    pub fn new(path: PathBuf) -> Log {
        Log { path, entries: None, bytes: 0, has_failed: false, is_output_cut: false }
    }

    /// Oldest first.
    pub fn entries(&self) -> Cow<'_, [LogEntry]> {
        self.entries.as_deref().map_or_else(|| self.read().0.into(), Cow::Borrowed)
    }

    /// The file's entries, and its size.
    fn read(&self) -> (Vec<LogEntry>, usize) {
        let file = fs::read(&self.path).unwrap_or_default();
        let mut lines = file.split(|byte| *byte == b'\n');
        if let Err(problem) = parse_versioned::<IgnoredAny>(lines.next().unwrap_or_default(), VERSION) {
            if !file.is_empty() {
                tracing::warn!("{} {problem}", self.path.display());
            }
            return (Vec::new(), file.len());
        }
        let entries = lines.filter_map(|line| serde_json::from_slice(line).ok());
        let entry = |SavedEntry { time, level, message }| LogEntry { time, level, message };
        (entries.map(entry).collect(), file.len())
    }

    /// Adds a line that a command printed.
    pub fn add_output(&mut self, line: &str) {
        if self.bytes < MAX_OUTPUT_BYTES {
            self.add(Level::Info, &format!("  {line}"));
        } else if !std::mem::replace(&mut self.is_output_cut, true) {
            self.add(Level::Warn, "the log is full: only steps are shown from here on");
        }
    }

    /// Adds a message of the builder's own.
    pub fn add(&mut self, level: Level, message: &str) {
        if self.bytes < MAX_LOG_BYTES {
            self.push(level, message);
        }
    }

    /// Adds the build's error, if it has one, and frees the memory.
    pub fn close(&mut self, error: Option<&str>) {
        if let Some(message) = error {
            self.push(Level::Error, message);
        }
        if !self.has_failed {
            self.entries = None;
        }
    }

    fn push(&mut self, level: Level, message: &str) {
        if self.entries.is_none() {
            let (entries, bytes) = self.read();
            (self.entries, self.bytes) = (Some(entries), bytes);
        }
        let entries = self.entries.get_or_insert_default();
        // Clients use the time in milliseconds as a cursor, so no two entries share one.
        let time = entries.last().map_or(now(), |last| now().max(last.time + Duration::from_millis(1)));
        let message = message[..message.floor_char_boundary(MAX_MESSAGE_BYTES)].to_owned();
        entries.push(LogEntry { time, level, message: message.clone() });

        let header = if self.bytes == 0 { format!(r#"{{"version":{VERSION}}}"#) } else { String::new() };
        let entry = serde_json::to_string(&SavedEntry { time, level, message }).unwrap_or_default();
        let text = format!("{header}\n{entry}");
        self.bytes += text.len();
        if !self.has_failed
            && let Err(error) = self.append(&text)
        {
            tracing::warn!("the rest of {} will not outlive the server: {error}", self.path.display());
            self.has_failed = true;
        }
    }

    /// Thousands of builds may be waiting, so none keeps its file open.
    fn append(&self, text: &str) -> io::Result<()> {
        File::options().append(true).create(true).mode(0o600).open(&self.path)?.write_all(text.as_bytes())
    }

    /// Deletes the file.
    pub fn remove(&self) {
        // A build that never started has none, and the next server removes what is left.
        let _ = fs::remove_file(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn messages(log: &Log) -> Vec<String> {
        log.entries().iter().map(|entry| entry.message.clone()).collect()
    }

    #[test]
    fn a_log_that_is_torn_anywhere_keeps_its_whole_entries_and_takes_more() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("log");
        let written = ["first", "twö\nlines", "third"];
        let (mut log, mut ends) = (Log::new(path.clone()), Vec::new());
        for message in written {
            log.add(Level::Info, message);
            ends.push(log.bytes);
        }
        let whole = fs::read(&path).unwrap();
        for length in r#"{"version":1}"#.len()..=whole.len() {
            fs::write(&path, &whole[..length]).unwrap();
            Log::new(path.clone()).close(Some("cut off"));
            let kept = &written[..ends.partition_point(|end| *end <= length)];
            assert_eq!(messages(&Log::new(path.clone())), [kept, &["cut off"]].concat(), "{length}");
        }
    }

    #[test]
    fn a_flood_is_bounded_and_the_steps_and_the_error_still_show() {
        let directory = tempfile::tempdir().unwrap();
        let mut log = Log::new(directory.path().join("log"));
        (0..1000).for_each(|_| log.add_output(&"\x01".repeat(4096)));
        log.add(Level::Info, "a step");
        assert_eq!(
            messages(&log).last_chunk().unwrap(),
            &["the log is full: only steps are shown from here on", "a step"]
        );
        (0..1000).for_each(|_| log.add(Level::Info, &"é".repeat(MAX_MESSAGE_BYTES)));
        log.close(Some("the error"));

        assert!(log.entries.is_none());
        assert!(fs::read(&log.path).unwrap().len() < MAX_LOG_BYTES + 2 * MAX_MESSAGE_BYTES);
        assert_eq!(messages(&log).last().unwrap(), "the error");
        assert!(log.entries().is_sorted_by(|a, b| a.time.timestamp_millis() < b.time.timestamp_millis()));
    }

    #[test]
    fn a_log_that_cannot_be_written_stays_in_memory() {
        let directory = tempfile::tempdir().unwrap();
        let mut log = Log::new(directory.path().join("missing/log"));
        log.add_output("line");
        log.close(Some("the error"));
        assert_eq!(messages(&log), ["  line", "the error"]);
    }

    #[test]
    fn version_1_is_read_and_a_newer_one_is_not() {
        let file = tempfile::NamedTempFile::new().unwrap();
        for (version, expected) in [(1, &["a"][..]), (2, &[])] {
            let entry = r#"{"time":"2026-01-01T00:00:00Z","level":"warn","message":"a"}"#;
            fs::write(&file, format!("{{\"version\":{version}}}\n{entry}")).unwrap();
            assert_eq!(messages(&Log::new(file.path().into())), expected);
        }
    }
}
