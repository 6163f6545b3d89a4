//! Runs a test under a cap on memory and time, in a process of its own.
//!
//! The caps are the kernel's, so they hold for C libraries too. Those on time are far above what any test
//! needs on a busy machine: they catch a hang, or work that has exploded, and say nothing about speed.

use std::process::{Command, Output};
use std::time::Duration;

use rustix::process::{Resource, Rlimit, setrlimit};

const IS_CAPPED: &str = "AENV_TEST_IS_CAPPED";
const CPU_SECONDS: u64 = 60;
const WATCHDOG: Duration = Duration::from_secs(900);

/// Runs `test` with `mib` MiB for its heap and stacks. This must be all that the calling test does.
pub fn capped(mib: u64, test: impl FnOnce()) {
    let Some(output) = run_apart(mib, test) else { return };
    let printed = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(output.status.success() && printed.contains(" 1 passed"), "{}\n{printed}", output.status);
}

/// Has the calling test run again in a new process, where this runs `test` and gives nothing.
fn run_apart(mib: u64, test: impl FnOnce()) -> Option<Output> {
    if std::env::var_os(IS_CAPPED).is_none() {
        let mut command = Command::new(std::env::current_exe().expect("the test has a program"));
        command.args(["--exact", "--nocapture", std::thread::current().name().expect("the test has a name")]);
        return Some(command.env(IS_CAPPED, "1").output().expect("the test can be run again"));
    }
    for (resource, cap) in [(Resource::Data, mib << 20), (Resource::Cpu, CPU_SECONDS), (Resource::Core, 0)] {
        setrlimit(resource, Rlimit { current: Some(cap), maximum: Some(cap) })
            .expect("a limit can be lowered");
    }
    std::thread::spawn(|| {
        std::thread::sleep(WATCHDOG);
        eprintln!("the test still runs after {WATCHDOG:?}");
        std::process::abort();
    });
    test();
    None
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_cap_on_memory_is_in_force() {
        if let Some(output) = super::run_apart(32, || drop(std::hint::black_box(vec![1u8; 64 << 20]))) {
            assert!(String::from_utf8_lossy(&output.stderr).contains("memory allocation of"), "{output:?}");
        }
    }
}
