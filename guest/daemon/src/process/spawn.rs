//! Starts a command as its account, in a session of its own, on pipes or a terminal.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::rc::Rc;

use aenv_guest_protocol::boot::Mode;
use rustix::fs::OFlags;
use rustix::process::{Gid, Pid, Uid};
use rustix::pty::OpenptFlags;
use rustix::termios::{InputModes, OptionalActions, Winsize};
use tokio::io::unix::AsyncFd;

use super::messages::{Size, Start};
use crate::accounts::Account;
use crate::error::{Code, Result};
use crate::identity::Caller;
use crate::image::DEFAULT_PATH;
use crate::image::{GIVEN_PATH, PATH_SCRIPT};
use crate::system::{Cgroup, HOSTNAME, watch_readiness};

/// Our end of a pipe or a terminal.
pub type Channel = Rc<AsyncFd<OwnedFd>>;

pub struct Child {
    pub pid: Pid,
    pub input: Option<Channel>,
    /// Each with its name in the protocol.
    pub outputs: Vec<(&'static str, Channel)>,
}

pub fn spawn(start: &Start, caller: &Caller, cgroup: Option<&Cgroup>, mode: &Mode) -> Result<Child> {
    let (config, account) = (&start.process, &caller.account);
    // The SDKs always ask for bash, which images such as Alpine lack.
    let lacks_bash = config.cmd == "/bin/bash" && !Path::new(&config.cmd).exists();
    let mut command = Command::new(if lacks_bash { "/bin/sh" } else { &config.cmd });
    command
        .args(&config.args)
        .current_dir(working_directory(config.cwd.as_deref().unwrap_or_default(), caller)?);
    command.env_clear().env("PATH", DEFAULT_PATH).env("HOME", &account.home);
    command.env("USER", &account.name).env("LOGNAME", &account.name);
    // Docker gives a build's steps none of these.
    if *mode != Mode::Build {
        command.env("SHELL", &account.shell).env("LANG", "C.UTF-8").env("HOSTNAME", HOSTNAME);
    }
    if start.pty.is_some() {
        command.env("TERM", "xterm");
    }
    if let Mode::Init(_) = mode {
        allow_oom_kill(&mut command);
    }
    command.envs(crate::trust::variables()).envs(&caller.identity.variables).envs(&config.envs);
    if let Some(path) = config.envs.get("PATH").or(caller.identity.variables.get("PATH"))
        && config.args.iter().any(|argument| argument == "-l")
        && Path::new(PATH_SCRIPT).exists()
    {
        command.env(GIVEN_PATH, path);
    }
    launch(command, start, account, cgroup).map_err(|error| {
        let code = match error.kind() {
            ErrorKind::WouldBlock | ErrorKind::OutOfMemory => Code::ResourceExhausted,
            _ => Code::InvalidArgument,
        };
        code.because(format_args!("cannot start '{}': {error}", config.cmd))
    })
}

fn working_directory(requested: &str, caller: &Caller) -> Result<PathBuf> {
    match caller.resolve(requested) {
        directory if directory.is_dir() => Ok(directory),
        // System accounts have homes that do not exist.
        _ if requested.is_empty() => Ok("/".into()),
        directory => {
            Err(Code::InvalidArgument.because(format_args!("cwd '{}' does not exist", directory.display())))
        }
    }
}

fn launch(
    mut command: Command,
    start: &Start,
    account: &Account,
    cgroup: Option<&Cgroup>,
) -> io::Result<Child> {
    let (input, outputs) = match &start.pty {
        Some(pty) => {
            let terminal = attach_terminal(&mut command, pty.size, account)?;
            (Some(terminal.clone()), vec![("pty", terminal)])
        }
        None => {
            let (stdout, stderr) = (pipe(account)?, pipe(account)?);
            command.stdin(Stdio::null()).stdout(stdout.1).stderr(stderr.1);
            let mut input = None;
            if start.stdin.unwrap_or(true) {
                let stdin = pipe(account)?;
                command.stdin(stdin.0);
                input = Some(channel(stdin.1)?);
            }
            (input, vec![("stdout", channel(stdout.0)?), ("stderr", channel(stderr.0)?)])
        }
    };
    let members = cgroup.map(|cgroup| cgroup.members().try_clone_to_owned()).transpose()?;
    become_account(&mut command, account, members, start.pty.is_some());
    // The table's reaper collects the child, so its handle is of no use.
    Ok(Child { pid: Pid::from_child(&command.spawn()?), input, outputs })
}

/// A daemon that is not PID 1 has asked to be spared, and its children would inherit that.
#[allow(unsafe_code)]
fn allow_oom_kill(command: &mut Command) {
    let reset = || {
        // Root in the sandbox may have unmounted /proc; its commands must still start.
        let score = rustix::fs::open(c"/proc/self/oom_score_adj", OFlags::WRONLY, rustix::fs::Mode::empty());
        let _ = score.and_then(|score| rustix::io::write(score, b"0"));
        Ok(())
    };
    // SAFETY: `reset` makes only system calls; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(reset) };
}

#[allow(unsafe_code)]
fn become_account(
    command: &mut Command,
    account: &Account,
    cgroup_members: Option<OwnedFd>,
    has_terminal: bool,
) {
    let (uid, gid) = (Uid::from_raw(account.uid), Gid::from_raw(account.gid));
    let groups: Vec<_> = account.groups.iter().map(|group| Gid::from_raw_unchecked(*group)).collect();
    // A hosted daemon may be an ordinary user's.
    let is_ourselves = !uid.is_root() && uid == rustix::process::geteuid();
    let prepare = move || {
        if let Some(members) = &cgroup_members {
            // Root in the sandbox may have rearranged the cgroups; its commands must still start.
            let _ = rustix::io::write(members, b"0");
        }
        // A hosted daemon that a shell put in the background ignores these, and commands would inherit that.
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT] {
            // SAFETY: the default action runs no code of ours.
            unsafe { libc::signal(signal, libc::SIG_DFL) };
        }
        rustix::process::setsid()?;
        if has_terminal {
            rustix::process::ioctl_tiocsctty(rustix::stdio::stdin())?;
        }
        if !is_ourselves {
            rustix::thread::set_thread_groups(&groups)?;
            rustix::thread::set_thread_gid(gid)?;
            rustix::thread::set_thread_uid(uid)?;
        }
        Ok(())
    };
    // SAFETY: `prepare` makes only system calls; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(prepare) };
}

fn channel(descriptor: OwnedFd) -> io::Result<Channel> {
    rustix::io::ioctl_fionbio(&descriptor, true)?;
    watch_readiness(descriptor).map(Rc::new)
}

/// The account owns it, or the command could not open `/dev/stdout`.
fn pipe(account: &Account) -> io::Result<(OwnedFd, OwnedFd)> {
    let (reader, writer) = rustix::pipe::pipe_with(rustix::pipe::PipeFlags::CLOEXEC)?;
    std::os::unix::fs::fchown(&reader, Some(account.uid), None)?;
    Ok((reader, writer))
}

fn attach_terminal(command: &mut Command, size: Size, account: &Account) -> io::Result<Channel> {
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let ours = rustix::pty::openpt(flags)?;
    rustix::pty::unlockpt(&ours)?;
    let theirs = rustix::pty::ioctl_tiocgptpeer(&ours, flags)?;
    std::os::unix::fs::fchown(&theirs, Some(account.uid), None)?;
    let mut settings = rustix::termios::tcgetattr(&theirs)?;
    settings.input_modes |= InputModes::IUTF8;
    rustix::termios::tcsetattr(&theirs, OptionalActions::Now, &settings)?;
    resize(&ours, size)?;
    command.stdin(theirs.try_clone()?).stdout(theirs.try_clone()?).stderr(theirs);
    channel(ours)
}

pub fn resize(terminal: &OwnedFd, size: Size) -> io::Result<()> {
    let size = Winsize { ws_row: size.rows, ws_col: size.cols, ws_xpixel: 0, ws_ypixel: 0 };
    Ok(rustix::termios::tcsetwinsize(terminal, size)?)
}
