//! The processes that clients started, and those that ended lately.
//!
//! This is the only place that waits for children, orphans included. A process is entered before the
//! thread can next reap, so no exit is missed.

use std::cell::RefCell;
use std::collections::{BTreeMap, VecDeque};
use std::rc::Rc;
use std::time::Duration;

use aenv_guest_protocol::boot::Mode;
use rustix::process::{WaitOptions, WaitStatus};
use serde_json::{Value, json};
use tokio::time::Instant;

use super::messages::{Selector, Start};
use super::run::{Exit, Process};
use super::spawn::spawn;
use crate::error::{Code, Result};
use crate::identity::Caller;
use crate::system::Cgroup;

const REMEMBER_FOR: Duration = Duration::from_secs(15 * 60);
const REMEMBER_PROCESSES: usize = 256;
const REMEMBER_OUTPUT_BYTES: usize = 8 << 20;

pub struct Table {
    cgroup: Option<Cgroup>,
    mode: Mode,
    running: RefCell<BTreeMap<i32, Rc<Process>>>,
    /// Newest first.
    ended: RefCell<VecDeque<Rc<Process>>>,
}

impl Selector {
    fn find<'a>(&self, mut among: impl Iterator<Item = &'a Rc<Process>>) -> Result<Rc<Process>> {
        let found = among.find(|process| match self {
            Self::Pid(pid) => process.pid.as_raw_pid().cast_unsigned() == *pid,
            Self::Tag(tag) => process.tag.as_ref() == Some(tag),
        });
        found.cloned().ok_or_else(|| Code::NotFound.because(format_args!("process with {self} not found")))
    }
}

impl Table {
    pub fn new(cgroup: Option<Cgroup>, mode: Mode) -> Self {
        Self { cgroup, mode, running: RefCell::default(), ended: RefCell::default() }
    }

    pub(super) fn start(
        &self,
        start: Start,
        caller: &Caller,
        deadline: Option<Instant>,
    ) -> Result<Rc<Process>> {
        let child = spawn(&start, caller, self.cgroup.as_ref(), &self.mode)?;
        let process = Process::run(start, child, deadline);
        self.running.borrow_mut().insert(process.pid.as_raw_pid(), process.clone());
        Ok(process)
    }

    pub(super) fn running(&self, selector: &Selector) -> Result<Rc<Process>> {
        selector.find(self.running.borrow().values())
    }

    pub(super) fn running_or_recent(&self, selector: &Selector) -> Result<Rc<Process>> {
        self.forget_old();
        selector.find(self.running.borrow().values().chain(self.ended.borrow().iter()))
    }

    pub(super) fn list(&self) -> Vec<Value> {
        let describe = |(pid, process): (&i32, &Rc<Process>)| {
            let mut description = json!({ "pid": pid, "config": process.config });
            if let Some(tag) = &process.tag {
                description["tag"] = tag.as_str().into();
            }
            description
        };
        self.running.borrow().iter().map(describe).collect()
    }

    /// Collects every child that ends.
    pub async fn reap(&self, mut children: tokio::signal::unix::Signal) {
        loop {
            while let Ok(Some((pid, status))) = rustix::process::wait(WaitOptions::NOHANG) {
                let process = self.running.borrow_mut().remove(&pid.as_raw_pid());
                if let Some(process) = process {
                    process.set_exit(Exit {
                        status,
                        was_out_of_memory: self.was_out_of_memory(status),
                        at: Instant::now(),
                    });
                    self.ended.borrow_mut().push_front(process);
                    self.forget_old();
                }
                // A fork bomb's orphans can keep this loop fed.
                tokio::task::coop::consume_budget().await;
            }
            if children.recv().await.is_none() {
                return;
            }
        }
    }

    /// A shell whose child was killed exits with 128 plus the signal.
    fn was_out_of_memory(&self, status: WaitStatus) -> bool {
        let was_killed = status.terminating_signal().or(status.exit_status().map(|code| code - 128))
            == Some(libc::SIGKILL);
        was_killed && self.cgroup.as_ref().is_some_and(Cgroup::has_new_oom_kill)
    }

    /// Done on the way, so that it takes no timer.
    fn forget_old(&self) {
        let mut ended = self.ended.borrow_mut();
        let (now, mut bytes) = (Instant::now(), 0);
        let worth_keeping = ended.iter().take(REMEMBER_PROCESSES).take_while(|process| {
            bytes += process.output.held_bytes();
            bytes <= REMEMBER_OUTPUT_BYTES && process.exit().is_some_and(|exit| now < exit.at + REMEMBER_FOR)
        });
        let count = worth_keeping.count();
        ended.truncate(count);
    }
}
