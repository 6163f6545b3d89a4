//! How a machine ended, in words for its user.

use std::fmt;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use aenv_vmm_protocol::StopReason;

const CONSOLE_LINES: usize = 12;
const PANIC_MARK: &str = "Kernel panic - not syncing";
/// How a panic goes on when PID 1 has ended. Its wait status follows, in hexadecimal.
const INIT_MARK: &str = "Attempted to kill init! exitcode=0x";

/// How a machine ended.
#[derive(Clone, Debug)]
pub struct Exit {
    /// Why.
    pub cause: Cause,
    /// The last lines of the console, which also holds the VMM's own complaints.
    pub console: String,
}

/// Why a machine ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The guest turned itself off.
    PowerOff,
    /// The guest rebooted, or crashed without a word.
    Reset,
    /// The guest's kernel panicked, with this line.
    Panic(String),
    /// The guest's first process ended, which Linux does not outlive.
    InitEnded(ExitStatus),
    /// KVM could not go on, for this reason.
    Fault(String),
    /// The VMM made a system call that its seccomp lists forbid.
    ForbiddenCall,
    /// The server ended it, for this reason.
    Ended(String),
    /// The VMM process ended otherwise.
    Died(Option<ExitStatus>),
}

impl Cause {
    fn of_panic(line: &str) -> Self {
        let status =
            line.split_once(INIT_MARK).and_then(|(_, status)| i32::from_str_radix(status.trim(), 16).ok());
        status
            .map_or_else(|| Self::Panic(line.into()), |status| Self::InitEnded(ExitStatus::from_raw(status)))
    }
}

impl Exit {
    pub(crate) fn new(
        stop: Option<StopReason>,
        ended: Option<String>,
        status: Option<ExitStatus>,
        console: &str,
    ) -> Self {
        let (before_panic, panic) = console.split_at(console.rfind(PANIC_MARK).unwrap_or(console.len()));
        let cause = match (stop, ended, status.and_then(|status| status.signal())) {
            (Some(StopReason::PowerOff), ..) => Cause::PowerOff,
            (Some(StopReason::Reset), ..) => panic.lines().next().map_or(Cause::Reset, Cause::of_panic),
            (Some(StopReason::Fault(why)), ..) => Cause::Fault(printable(&why)),
            (None, _, Some(libc::SIGSYS)) => Cause::ForbiddenCall,
            (None, _, Some(libc::SIGBUS)) => {
                Cause::Fault("a page of its memory could not be read from its layer".into())
            }
            (None, Some(why), _) => Cause::Ended(why),
            (None, None, _) => Cause::Died(status),
        };
        // What the init said last tells more than the kernel's stack.
        let console = match cause {
            Cause::InitEnded(_) => before_panic.trim_end_matches(|c| c != '\n'),
            _ => console,
        };
        let lines: Vec<&str> = console.lines().filter(|line| !line.trim().is_empty()).collect();
        Self { cause, console: lines[lines.len().saturating_sub(CONSOLE_LINES)..].join("\n") }
    }
}

/// Text from a VMM, cut short and made safe to show.
pub(crate) fn printable(text: &str) -> String {
    text.chars().filter(|c| !c.is_control()).take(1000).collect()
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match &self.cause {
            Cause::PowerOff => write!(f, "the guest powered off"),
            Cause::Reset => write!(f, "the guest rebooted or crashed"),
            Cause::Panic(line) => write!(f, "guest panic: {line}"),
            Cause::InitEnded(status) => write!(f, "the guest's init ended ({status})"),
            Cause::Fault(why) => write!(f, "the guest could not go on: {why}"),
            Cause::ForbiddenCall => write!(f, "the VMM was killed for a forbidden system call"),
            Cause::Ended(why) => write!(f, "the VMM was ended: {why}"),
            Cause::Died(Some(status)) => write!(f, "the VMM died ({status})"),
            Cause::Died(None) => write!(f, "the VMM died"),
        }?;
        if self.console.is_empty() {
            Ok(())
        } else {
            write!(f, "; its last console lines:\n{}", self.console)
        }
    }
}
