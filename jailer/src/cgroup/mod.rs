//! A cgroup for each VMM, `aenv-NODE/vmm-N`, in every hierarchy that has a controller we need.

mod hierarchy;

use std::collections::{HashMap, HashSet};
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

pub use hierarchy::{CgroupSupport, cgroup_support};
use rustix::process::{Pid, Signal, kill_process};

use self::hierarchy::Hierarchy;
use crate::{Error, failed};

/// The kernel's default.
const CPU_PERIOD_US: u64 = 100_000;

/// What one VMM may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    /// Processor time, in whole CPUs.
    pub cpus: u64,
    /// Memory, with page tables and the page cache that it fills.
    pub memory_bytes: u64,
    /// Threads and processes.
    pub tasks: u64,
}

impl Limits {
    /// Bounds that no guest of this size reaches through a sound VMM.
    pub fn for_guest(vcpus: u8, memory_bytes: u64) -> Self {
        Self {
            // One more for the devices, or a capture.
            cpus: u64::from(vcpus) + 1,
            // A capture holds up to two more copies of the guest's memory: the writer's, and the layer.
            memory_bytes: memory_bytes.saturating_mul(3).saturating_add(256 << 20),
            // io_uring's workers count too.
            tasks: u64::from(vcpus) + 512,
        }
    }
}

/// The node's own cgroups, which go with the last VMM and the launcher.
pub struct Parents {
    hierarchies: Vec<Hierarchy>,
    next: AtomicU64,
    /// The numbers of the cgroups that a predecessor's processes are in, by PID.
    spared: HashMap<u32, u64>,
}

impl Parents {
    /// Does what the host allows, and warns of the rest.
    pub fn create(node: &str, to_spare: &[u32]) -> Self {
        let (mut spared, to_spare) = (HashMap::new(), &HashSet::from_iter(to_spare.iter().copied()));
        let mut hierarchies = hierarchy::find();
        hierarchies.retain_mut(|hierarchy| {
            let dir = hierarchy.dir.join(format!("aenv-{node}"));
            let prepared = prepare(hierarchy, &dir, to_spare, &mut spared);
            hierarchy.dir = dir;
            prepared
                .inspect_err(|error| tracing::warn!("cannot use {}: {error}", hierarchy.dir.display()))
                .is_ok()
        });
        let support = hierarchy::describe(&hierarchies);
        if let Some(remedy) = support.remedy {
            tracing::warn!("cgroups: {}. {remedy}", support.found);
        }
        Self { hierarchies, next: spared.values().max().map_or(0, |last| last + 1).into(), spared }
    }

    fn numbered(self: &Arc<Self>, number: u64) -> Cgroup {
        Cgroup { parents: self.clone(), name: format!("vmm-{number}") }
    }

    pub fn spared(self: &Arc<Self>, pid: u32) -> Option<Cgroup> {
        self.spared.get(&pid).map(|number| self.numbered(*number))
    }

    pub fn child(self: &Arc<Self>, limits: &Limits) -> Result<Cgroup, Error> {
        let cgroup = self.numbered(self.next.fetch_add(1, Ordering::Relaxed));
        for (hierarchy, dir) in cgroup.dirs() {
            fs::create_dir(&dir).map_err(failed(format_args!("create {}", dir.display())))?;
            if hierarchy.v2 && hierarchy.controllers.contains(&"memory") {
                write(&dir, "memory.oom.group", 1)?;
            }
        }
        cgroup.set(limits)?;
        Ok(cgroup)
    }
}

impl Drop for Parents {
    fn drop(&mut self) {
        self.hierarchies.iter().for_each(|hierarchy| drop(fs::remove_dir(&hierarchy.dir)));
    }
}

fn prepare(
    hierarchy: &Hierarchy,
    dir: &Path,
    to_spare: &HashSet<u32>,
    spared: &mut HashMap<u32, u64>,
) -> io::Result<()> {
    fs::create_dir_all(dir)?;
    for entry in fs::read_dir(dir)? {
        let path = entry?.path();
        if path.is_dir() {
            let number = path.file_name().and_then(|name| name.to_str()?.strip_prefix("vmm-")?.parse().ok());
            let members = fs::read_to_string(path.join("cgroup.procs"))?;
            match members.lines().flat_map(str::parse).find(|pid| to_spare.contains(pid)).zip(number) {
                Some((pid, number)) => drop(spared.insert(pid, number)),
                None => remove_orphan(&path)?,
            }
        }
    }
    if hierarchy.v2 {
        hierarchy.favor_dynamic_changes();
        let enable: String = hierarchy.controllers.iter().map(|name| format!("+{name} ")).collect();
        fs::write(hierarchy.dir.join("cgroup.subtree_control"), &enable)?;
        fs::write(dir.join("cgroup.subtree_control"), &enable)?;
    }
    Ok(())
}

/// Kills what a crashed server left in a VMM's cgroup, and removes it.
fn remove_orphan(dir: &Path) -> io::Result<()> {
    let deadline = Instant::now() + Duration::from_secs(30);
    loop {
        match fs::remove_dir(dir) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy && Instant::now() < deadline => {}
            other => return other,
        }
        if fs::write(dir.join("cgroup.kill"), "1").is_err() {
            let procs = fs::read_to_string(dir.join("cgroup.procs"))?;
            for pid in procs.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)) {
                let _ = kill_process(pid, Signal::KILL);
            }
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// One VMM's cgroup. It is removed when dropped, by when it must be empty.
pub struct Cgroup {
    parents: Arc<Parents>,
    name: String,
}

/// How a new process gets in: version 2's directory to be cloned into, or version 1's `tasks` files.
#[derive(Default)]
pub struct Entrance {
    pub v2: Option<File>,
    pub v1: Vec<File>,
}

impl Cgroup {
    fn dirs(&self) -> impl Iterator<Item = (&Hierarchy, PathBuf)> {
        self.parents.hierarchies.iter().map(|hierarchy| (hierarchy, hierarchy.dir.join(&self.name)))
    }

    pub fn entrance(&self) -> Result<Entrance, Error> {
        let mut entrance = Entrance::default();
        for (hierarchy, dir) in self.dirs() {
            let opened = match hierarchy.v2 {
                true => File::open(&dir).map(|dir| entrance.v2 = Some(dir)),
                false => {
                    File::options().write(true).open(dir.join("tasks")).map(|tasks| entrance.v1.push(tasks))
                }
            };
            opened.map_err(failed(format_args!("open {}", dir.display())))?;
        }
        Ok(entrance)
    }

    pub fn set(&self, limits: &Limits) -> Result<(), Error> {
        let quota = limits.cpus * CPU_PERIOD_US;
        for (hierarchy, dir) in self.dirs() {
            for &controller in &hierarchy.controllers {
                match (controller, hierarchy.v2) {
                    ("cpu", true) => write(&dir, "cpu.max", quota)?,
                    ("cpu", false) => match write(&dir, "cpu.cfs_quota_us", quota) {
                        // Version 1 refuses a quota above an ancestor's, which then bounds it anyway.
                        Err(error) if error.cause.kind() == io::ErrorKind::InvalidInput => {}
                        other => other?,
                    },
                    ("memory", true) => write(&dir, "memory.max", limits.memory_bytes)?,
                    ("memory", false) => write(&dir, "memory.limit_in_bytes", limits.memory_bytes)?,
                    _ => write(&dir, "pids.max", limits.tasks)?,
                }
            }
        }
        Ok(())
    }

    pub fn memory_limit(&self) -> Option<u64> {
        let (hierarchy, dir) =
            self.dirs().find(|(hierarchy, _)| hierarchy.controllers.contains(&"memory"))?;
        let file = if hierarchy.v2 { "memory.max" } else { "memory.limit_in_bytes" };
        fs::read_to_string(dir.join(file)).ok()?.trim().parse().ok()
    }

    pub fn ran_out_of_memory(&self) -> bool {
        self.dirs().filter(|(hierarchy, _)| hierarchy.controllers.contains(&"memory")).any(
            |(hierarchy, dir)| {
                let file = if hierarchy.v2 { "memory.events" } else { "memory.oom_control" };
                let counters = fs::read_to_string(dir.join(file)).unwrap_or_default();
                counters.lines().any(|line| line.strip_prefix("oom_kill ").is_some_and(|count| count != "0"))
            },
        )
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        for (_, dir) in self.dirs() {
            if let Err(error) = fs::remove_dir(&dir)
                && error.kind() != io::ErrorKind::NotFound
            {
                tracing::warn!("cannot remove {}: {error}", dir.display());
            }
        }
    }
}

fn write(dir: &Path, file: &str, value: u64) -> Result<(), Error> {
    let path = dir.join(file);
    fs::write(&path, value.to_string()).map_err(failed(format_args!("write {}", path.display())))
}
