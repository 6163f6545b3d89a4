//! Handing PID 1 to the image's own init.
//!
//! The daemon goes on as an ordinary process, in a cgroup of its own that the init does not manage. Its
//! commands are no services either, so stopping or restarting units never ends one.
#![allow(unsafe_code)]

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use aenv_guest_protocol::boot::{InitProgram, SYSTEMD_PATHS};
use anyhow::{Context, Result};

use crate::image::DEFAULT_PATH;

const CGROUP: &str = "/sys/fs/cgroup/daemon";
const MASKED: [&str; 10] = [
    // Nobody is at the console.
    "/run/systemd/system/getty.target",
    "/run/systemd/system/serial-getty@ttyS0.service",
    "/run/systemd/system/systemd-firstboot.service",
    // The daemon has done their work.
    "/run/systemd/system/kmod-static-nodes.service",
    "/run/systemd/system/systemd-networkd-wait-online.service",
    "/run/systemd/system/NetworkManager-wait-online.service",
    "/run/systemd/system/systemd-timesyncd.service",
    // These would hide or delete the files in /tmp, which are the user's like any others.
    "/run/systemd/system/tmp.mount",
    "/run/systemd/system/systemd-tmpfiles-clean.timer",
    "/run/tmpfiles.d/tmp.conf",
];
/// How long an init that is not systemd must live to count as started.
const FIRST_MOMENTS: Duration = Duration::from_secs(2);
const REPORT_INTERVAL: Duration = Duration::from_secs(30);

/// Makes this process the init, and returns in its child once the init has started the system. There must be
/// no other thread.
pub fn hand_over(init: &InitProgram) -> Result<()> {
    let program = find(init)?;
    let is_systemd = program.canonicalize().is_ok_and(|file| file.ends_with("systemd"));
    if is_systemd {
        MASKED.iter().try_for_each(|path| mask(Path::new(path))).context("masking systemd's units")?;
    }
    // SAFETY: the process has one thread, so its child may do anything.
    match unsafe { libc::fork() } {
        ..0 => return Err(io::Error::last_os_error()).context("forking"),
        0 => {}
        daemon => {
            // systemd takes what is in the root cgroup for its own.
            let _ =
                fs::create_dir(CGROUP).and(fs::write(format!("{CGROUP}/cgroup.procs"), daemon.to_string()));
            let error = Command::new(&program).env_clear().env("PATH", DEFAULT_PATH).exec();
            return Err(error).with_context(|| format!("cannot run the init {}", program.display()));
        }
    }
    rustix::process::setsid()?;
    // Only PID 1 is spared by default when memory runs out.
    fs::write("/proc/self/oom_score_adj", "-1000")?;
    if is_systemd {
        wait_for_systemd()
    } else {
        std::thread::sleep(FIRST_MOMENTS)
    }
    Ok(())
}

fn find(init: &InitProgram) -> Result<PathBuf> {
    let candidates = init.path().map_or(SYSTEMD_PATHS.to_vec(), |path| vec![path]);
    let found = candidates.iter().map(PathBuf::from).find(|path| path.is_file());
    found.with_context(|| format!("the image has no init at {}", candidates.join(" or ")))
}

fn mask(path: &Path) -> io::Result<()> {
    path.parent().map(fs::create_dir_all).transpose()?;
    if path.symlink_metadata().is_ok() { Ok(()) } else { symlink("/dev/null", path) }
}

/// The server bounds the wait, and then shows the console, which says what systemd is waiting for.
fn wait_for_systemd() {
    let mut reported = Instant::now();
    while !Path::new("/run/systemd/private").exists() {
        std::thread::sleep(Duration::from_millis(20));
    }
    loop {
        let asked = Instant::now();
        let Ok(state) = systemctl(&["is-system-running"]) else { return };
        if !matches!(state.trim_ascii(), b"" | b"offline" | b"unknown" | b"initializing" | b"starting") {
            return;
        }
        // On a slow host, asking must not take the processor from the boot.
        std::thread::sleep(4 * asked.elapsed());
        if reported.elapsed() > REPORT_INTERVAL {
            reported = Instant::now();
            let jobs = systemctl(&["list-jobs", "--no-legend", "--state=running"]).unwrap_or_default();
            let _ =
                io::stderr().write_all(&[b"aenv-guest: systemd is still starting:\n", &jobs[..]].concat());
        }
    }
}

fn systemctl(arguments: &[&str]) -> io::Result<Vec<u8>> {
    let mut command = Command::new("systemctl");
    Ok(command.args(arguments).env("PATH", DEFAULT_PATH).stdin(Stdio::null()).output()?.stdout)
}
