//! Named steps at which a test can stop or kill a process.
//!
//! Nothing happens unless `AENV_FAILPOINTS` names a directory. A test arms a step by writing a file of
//! the step's name there, and the first thread that reaches the step renames the file to `NAME.held`.
//! If the file says `kill`, the process then dies by SIGKILL. Otherwise the thread waits until the test
//! removes the file. With `kill N`, the step is first passed N times.

use std::fs;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rustix::process::{Signal, getpid, kill_process};

static DIRECTORY: LazyLock<Option<PathBuf>> =
    LazyLock::new(|| std::env::var_os("AENV_FAILPOINTS").map(PathBuf::from));

static PASSED: AtomicUsize = AtomicUsize::new(0);

/// Marks a step.
pub fn reach(name: &str) {
    let Some(directory) = &*DIRECTORY else { return };
    let (armed, held) = (directory.join(name), directory.join(format!("{name}.held")));
    // An empty file is still being written.
    let Some(action) = fs::read_to_string(&armed).ok().filter(|action| !action.is_empty()) else { return };
    let passes = action.trim().strip_prefix("kill ").and_then(|count| count.parse().ok());
    if passes.is_some_and(|passes| PASSED.fetch_add(1, Ordering::SeqCst) < passes)
        || fs::rename(&armed, &held).is_err()
    {
        return;
    }
    if action.starts_with("kill") {
        let _ = kill_process(getpid(), Signal::KILL);
    }
    while held.exists() {
        std::thread::sleep(Duration::from_millis(5));
    }
}
