//! What a guest's daemon is told, and what runs in a template.

use std::collections::BTreeMap;

use aenv_guest_protocol::boot::{self, InitProgram};
use aenv_vmm_protocol::Cpu;
use serde::{Deserialize, Serialize};

use crate::{Drive, MAX_MOUNTS};
use crate::{Invalid, Result};

/// What the guest daemon mounts, and how it runs commands. A snapshot hands it on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct GuestSetup {
    /// The variables of every command.
    pub env: BTreeMap<String, String>,
    /// Those that its template has, without what any create has added. Older records do not say.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub template_env: Option<BTreeMap<String, String>>,
    /// The account for requests that name none.
    pub default_user: Option<String>,
    /// The directory for requests that name none.
    pub default_workdir: Option<String>,
    /// One for each disk after the root.
    pub drives: Vec<Drive>,
    /// The image's own init, if that is to be PID 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub init: Option<InitProgram>,
    /// The processor that the guest was booted on, which its saved memory needs.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu: Option<Cpu>,
    /// The protocol version of the daemon in its memory; 0 in older records.
    pub daemon_version: u32,
}

impl GuestSetup {
    /// What its kernel is told to run as PID 1.
    pub fn boot_mode(&self) -> boot::Mode {
        self.init.clone().map_or(boot::Mode::Sandbox, boot::Mode::Init)
    }

    /// Adds drives on top of those that there are, and gives their disks in the same order.
    pub fn add_drives<D>(&mut self, mut added: Vec<(Drive, D)>) -> Result<Vec<D>> {
        // One that is mounted inside another comes after it.
        added.sort_by(|(one, _), (other, _)| one.path.cmp(&other.path));
        if let Some(pair) = added.windows(2).find(|pair| pair[0].0.path == pair[1].0.path) {
            return Err(Invalid(format!("two disks are to be mounted on {}", pair[0].0.path)));
        }
        let inherited = self.drives.len();
        if inherited + added.len() > MAX_MOUNTS {
            return Err(Invalid(format!(
                "a sandbox has at most {MAX_MOUNTS} volumes and drives; this one would have {} and its snapshot's {inherited}",
                added.len()
            )));
        }
        let (drives, disks): (Vec<_>, _) = added.into_iter().unzip();
        self.drives.extend(drives);
        Ok(disks)
    }

    /// The positions and IDs of the volumes that are written to.
    pub fn written_volumes(&self) -> Vec<(usize, String)> {
        let drives = self.drives.iter().enumerate().filter(|(_, drive)| !drive.read_only);
        drives.filter_map(|(at, drive)| Some((at, drive.volume.as_ref()?.id.clone()))).collect()
    }

    /// Which of the drives is the volume with this ID.
    pub fn position_of(&self, volume: &str) -> Option<usize> {
        self.drives.iter().position(|drive| drive.volume.as_ref().is_some_and(|own| own.id == volume))
    }
}

/// A template's start command, and how to tell that it is ready.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Startup {
    /// The program and its arguments. It may end, if it succeeds.
    pub command: Option<Vec<String>>,
    /// Is run again and again until it succeeds.
    pub ready_command: Option<Vec<String>>,
    /// Is dialled again and again until it answers.
    pub ready_port: Option<u16>,
    /// Whether the command's failure is only logged, unless there is a ready check.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub may_fail: bool,
    /// Whether Docker is started, if the disk has it enabled as a service.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub starts_docker: bool,
}
