//! One system call allow-list for each kind of VMM thread.
//!
//! Any other call, and any other `ioctl` request, kills the whole process. No list lets a thread
//! open a file, make a socket or an io_uring, run a program or map executable memory. The lists
//! apply from before the VMM sees its first guest-controlled byte.

mod lists;

use std::collections::BTreeMap;

use seccompiler::{BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition};
use seccompiler::{SeccompFilter, SeccompRule};

/// A kind of VMM thread.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Answers the server, and captures and restores. It alone may fork.
    Control,
    /// Runs guest code and answers its register accesses.
    Vcpu,
    /// Serves the virtio queues.
    Devices,
    /// The forked copier of memory. It inherits the control thread's list, and adds this one.
    Writer,
}

/// A filter that cannot be built or installed.
#[derive(Debug, thiserror::Error)]
#[error("cannot confine a thread with seccomp: {0}")]
pub struct Error(#[from] seccompiler::Error);

/// A compiled allow-list.
#[derive(Clone, Debug)]
pub struct Filter(BpfProgram);

/// One way in which a call is allowed: always, or where an argument's low 32 bits, masked, have a value.
#[derive(Clone, Copy)]
struct Allow {
    call: libc::c_long,
    argument: Option<(u8, u32, u32)>,
}

impl Filter {
    /// Compiles the list of `role`.
    pub fn new(role: Role) -> Result<Self, Error> {
        Self::compile(role).map_err(|error| Error(error.into()))
    }

    fn compile(role: Role) -> Result<Self, seccompiler::BackendError> {
        let mut rules: BTreeMap<i64, Vec<SeccompRule>> = BTreeMap::new();
        for allow in lists::of(role) {
            let alternatives = rules.entry(allow.call).or_default();
            if let Some((index, mask, value)) = allow.argument {
                let test = SeccompCmpOp::MaskedEq(mask.into());
                let condition = SeccompCondition::new(index, SeccompCmpArgLen::Dword, test, value.into())?;
                alternatives.push(SeccompRule::new(vec![condition])?);
            }
        }
        let arch = std::env::consts::ARCH.try_into()?;
        let filter = SeccompFilter::new(rules, SeccompAction::KillProcess, SeccompAction::Allow, arch)?;
        Ok(Self(filter.try_into()?))
    }

    /// Confines the calling thread for good. Does not allocate.
    pub fn apply(&self) -> Result<(), Error> {
        Ok(seccompiler::apply_filter(&self.0)?)
    }
}
