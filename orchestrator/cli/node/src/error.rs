//! Why a node could not be started, reached or stopped. Each message says what to do next.

use std::io;
use std::path::PathBuf;

/// The result of managing a node.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure to manage a node.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "each message describes its variant")]
pub enum Error {
    #[error("cannot {action}: {cause}")]
    Io { action: String, cause: io::Error },
    #[error("no node is running in {}; start one with `aenv up`", .0.display())]
    NotRunning(PathBuf),
    #[error("a node is already running in {} with other settings; stop it with `aenv down`", .0.display())]
    RunningDifferently(PathBuf),
    #[error("port {port} is not available ({cause}); a node needs two in a row: choose others with --port")]
    Port { port: u16, cause: io::Error },
    #[error("some programs are missing; install them with `sudo apt-get install {}`", .0.join(" "))]
    MissingPackages(Vec<&'static str>),
    #[error("{} is missing; build it with `cargo build --release`", .0.display())]
    MissingProgram(PathBuf),
    #[error("{program} failed: {output}")]
    Tool { program: String, output: String },
    #[error("making {what} failed; {} ends with:\n{tail}", log.display())]
    Recipe { what: &'static str, log: PathBuf, tail: String },
    #[error("cannot turn the base disk into a layer: {0}")]
    BaseLayer(#[from] aenv_overlaybd::Error),
    #[error("this host cannot run sandboxes natively: {0}; see `aenv doctor`")]
    NotNative(String),
    #[error(
        "{} holds the sandboxes of a node that ran {how}; choose another --data-dir, or keep that mode",
        directory.display()
    )]
    OtherMode { how: &'static str, directory: PathBuf },
    #[error("the node did not start; {} ends with:\n{tail}", log.display())]
    Start { log: PathBuf, tail: String },
    #[error("{0} ended unexpectedly ({1})")]
    Ended(&'static str, String),
    #[error("neither {0} nor HOME is set")]
    NoHome(&'static str),
}

/// Names what was being done when an I/O error came.
pub(crate) trait Context<T> {
    /// `action` completes the sentence "cannot ...".
    fn context(self, action: impl ToString) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: impl ToString) -> Result<T> {
        self.map_err(|cause| Error::Io { action: action.to_string(), cause: cause.into() })
    }
}

/// The last lines of a log, for an error's message.
pub(crate) fn log_tail(log: &std::path::Path) -> String {
    let text = std::fs::read(log).unwrap_or_default();
    let text = String::from_utf8_lossy(&text);
    let lines: Vec<_> = text.lines().collect();
    lines[lines.len().saturating_sub(20)..].join("\n")
}
