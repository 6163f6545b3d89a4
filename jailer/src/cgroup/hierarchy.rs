//! Finding where this host keeps its cpu, memory and pids controllers.

use std::fs;
use std::path::{Path, PathBuf};

const MOUNT: &str = "/sys/fs/cgroup";
const CONTROLLERS: [&str; 3] = ["cpu", "memory", "pids"];

/// A cgroup under which a node may make its own, and the controllers that it offers.
pub struct Hierarchy {
    pub dir: PathBuf,
    pub v2: bool,
    pub controllers: Vec<&'static str>,
}

/// On version 2 the root, since our own cgroup cannot hold both us and children with limits.
/// On version 1 our own cgroups, so that their limits hold for the VMMs too.
pub fn find() -> Vec<Hierarchy> {
    let among = |names: &str, separator| {
        CONTROLLERS
            .into_iter()
            .filter(|wanted| names.trim().split(separator).any(|name| name == *wanted))
            .collect()
    };
    let mut found = Vec::new();
    if let Ok(names) = fs::read_to_string(Path::new(MOUNT).join("cgroup.controllers")) {
        found.push(Hierarchy { dir: MOUNT.into(), v2: true, controllers: among(&names, ' ') });
    } else {
        for line in fs::read_to_string("/proc/self/cgroup").unwrap_or_default().lines() {
            let [_, names, own] = line.splitn(3, ':').collect::<Vec<_>>()[..] else { continue };
            let mount = Path::new(MOUNT).join(names);
            // A container sees its own cgroup as the mount.
            let dir =
                Some(mount.join(own.trim_start_matches('/'))).filter(|dir| dir.exists()).unwrap_or(mount);
            found.push(Hierarchy { dir, v2: false, controllers: among(names, ',') });
        }
    }
    found.retain(|hierarchy| {
        !hierarchy.controllers.is_empty()
            && !hierarchy.is_occupied()
            && rustix::fs::access(&hierarchy.dir, rustix::fs::Access::WRITE_OK).is_ok()
    });
    found
}

/// The options with which to remount version 2 so that it favours dynamic changes, if that would help.
///
/// Before Linux 6.13, making a VM moves a kernel thread into the VMM's cgroup. Each move waits for a grace period
/// under a lock that every fork on the host needs, unless the mount has `favordynmods`.
fn options_to_favor_changes(release: &str, mounts: &str) -> Option<String> {
    let is_affected = aenv_common::kernel_version(release) < (6, 13);
    let options = mounts.lines().rev().find_map(|line| line.split_once(&format!(" {MOUNT} cgroup2 ")))?.1;
    // A remount clears the options that it does not repeat.
    let own =
        |option: &&str| ["nsdelegate", "memory_", "pids_", "favor"].iter().any(|own| option.starts_with(own));
    let options = Vec::from_iter(options.split(' ').next()?.split(',').filter(own));
    (is_affected && !options.contains(&"favordynmods"))
        .then(|| [&options[..], &["favordynmods"]].concat().join(","))
}

impl Hierarchy {
    /// Starts only take longer where this fails.
    pub fn favor_dynamic_changes(&self) {
        use rustix::mount::{MountFlags, mount_remount};
        let mounts = fs::read_to_string("/proc/self/mounts").unwrap_or_default();
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        if let Some(options) = options_to_favor_changes(&release, &mounts) {
            match mount_remount(MOUNT, MountFlags::NOSUID | MountFlags::NODEV | MountFlags::NOEXEC, &options)
            {
                Ok(()) => tracing::info!("remounted {MOUNT} with {options}"),
                Err(error) => tracing::warn!("cannot remount {MOUNT} with {options}: {error}"),
            }
        }
    }

    /// The root that a container sees is an ordinary cgroup, which limits no children while it has processes.
    fn is_occupied(&self) -> bool {
        self.dir.join("cgroup.type").exists()
            && fs::read(self.dir.join("cgroup.procs")).is_ok_and(|procs| !procs.is_empty())
    }
}

/// How far this host lets a VMM be bounded.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CgroupSupport {
    /// What the host has, and what it lacks.
    pub found: String,
    /// How to repair what it lacks, if anything.
    pub remedy: Option<&'static str>,
}

/// Looks at the host's cgroups, and changes nothing.
pub fn cgroup_support() -> CgroupSupport {
    describe(&find())
}

pub fn describe(found: &[Hierarchy]) -> CgroupSupport {
    let has = |name: &&str| found.iter().any(|hierarchy| hierarchy.controllers.contains(name));
    let missing = CONTROLLERS.into_iter().filter(|name| !has(name)).collect::<Vec<_>>().join(", ");
    let v1 = found.iter().any(|hierarchy| !hierarchy.v2);
    let (found, remedy) = match (missing.as_str(), v1) {
        ("", false) => ("v2 bounds each VMM's CPU, memory and tasks".into(), None),
        ("", true) => (
            "v1 bounds each VMM's CPU, memory and tasks, but lacks the kill of a whole cgroup, and starts more slowly".into(),
            Some("For cgroup v2, boot with systemd.unified_cgroup_hierarchy=1."),
        ),
        _ => (
            format!("nothing bounds a VMM's {missing}: no such controller in {MOUNT} is ours to use"),
            Some("Run as root on cgroup v2; in a container, with the host's cgroup namespace."),
        ),
    };
    CgroupSupport { found, remedy }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_affected_kernel_gets_favordynmods_and_keeps_its_other_options() {
        let mounts = "proc /proc proc rw 0 0\ncgroup2 /sys/fs/cgroup cgroup2 rw,nosuid,nsdelegate,memory_recursiveprot 0 0";
        let options = options_to_favor_changes("6.8.0-31-generic", mounts);
        assert_eq!(options.as_deref(), Some("nsdelegate,memory_recursiveprot,favordynmods"));
        assert_eq!(options_to_favor_changes("6.13.1", mounts), None);
        assert_eq!(options_to_favor_changes("6.8.0", &mounts.replace("nosuid", "favordynmods")), None);
    }
}
