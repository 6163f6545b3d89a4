//! What this host can do, and how to repair what it cannot.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::path::Path;

use serde::Serialize;

use crate::Mode;
use crate::kvm::Support;
use crate::programs;

/// One thing that was looked at.
#[derive(Debug, Serialize)]
pub struct Check {
    /// Its short name.
    pub name: &'static str,
    /// What was found.
    pub found: String,
    /// What to do about it; absent when all is well.
    pub remedy: Option<String>,
}

/// All that was found.
#[derive(Debug, Serialize)]
pub struct Report {
    /// How `aenv up` would run a node here.
    pub mode: Mode,
    /// Whether the host has all that a node needs in that mode.
    pub ready: bool,
    /// The findings, one by one.
    pub checks: Vec<Check>,
}

/// Examines this host. `own_kernel` says that the user has chosen sandboxes' kernel.
pub fn examine(own_kernel: bool) -> Report {
    let kvm = Support::probe();
    let obstacle = native_obstacle(&kvm, own_kernel).or_else(privilege_obstacle);
    let mode = if obstacle.is_none() { Mode::Native } else { Mode::Emulated };
    let images = tools("image tools", programs::require_image_tools());
    let emulator = tools("emulator", programs::require(programs::EMULATOR_TOOLS));
    let ready = images.remedy.is_none() && (mode == Mode::Native || emulator.remedy.is_none());
    let checks = vec![
        linux(&linux_release()),
        virtualization(&kvm, own_kernel),
        ublk(),
        cgroups(),
        network(),
        account(),
        images,
        emulator,
    ];
    Report { mode, ready, checks }
}

/// Why a node cannot run natively here, if it cannot.
pub(crate) fn native_obstacle(kvm: &Support, own_kernel: bool) -> Option<String> {
    let release = linux_release();
    if !kvm.runs_guests(own_kernel) {
        Some(kvm.to_string())
    } else if !is_recent(&release) {
        Some(format!("Linux {release} is older than 6.8"))
    } else {
        None
    }
}

/// Why a native node would not start with its default settings, which an operator may have changed.
pub(crate) fn privilege_obstacle() -> Option<String> {
    (!rustix::process::geteuid().is_root()).then(|| "a native node's jail and network need root".to_owned())
}

fn account() -> Check {
    match privilege_obstacle() {
        None => check("account", "root", None),
        Some(obstacle) => check("account", obstacle, Some("For a native node, run `aenv up` as root.")),
    }
}

fn check(name: &'static str, found: impl ToString, remedy: Option<&str>) -> Check {
    Check { name, found: found.to_string(), remedy: remedy.map(str::to_owned) }
}

fn linux_release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

fn is_recent(release: &str) -> bool {
    aenv_common::kernel_version(release) >= (6, 8)
}

fn linux(release: &str) -> Check {
    check(
        "Linux",
        release,
        (!is_recent(release)).then_some("A native node needs Linux 6.8 or later: upgrade it."),
    )
}

fn virtualization(kvm: &Support, own_kernel: bool) -> Check {
    let remedy = match kvm {
        _ if kvm.runs_guests(own_kernel) => None,
        Support::Pvm => Some("Name a PVM guest kernel with --kernel."),
        Support::Unavailable(error) if error.kind() == ErrorKind::PermissionDenied => {
            Some("Run as root, or join the group kvm: sudo usermod -aG kvm $USER")
        }
        _ => {
            Some("For a native node, use bare metal with VT-x or AMD-V, or a VM with nested virtualization.")
        }
    };
    check("KVM", kvm, remedy)
}

fn ublk() -> Check {
    match File::options().read(true).write(true).open("/dev/ublk-control") {
        Ok(_) => check("ublk", "/dev/ublk-control opens", None),
        Err(error) if error.kind() == ErrorKind::NotFound && has_ublk_module() => {
            check("ublk", "a native node loads ublk_drv", None)
        }
        Err(error) => {
            let remedy = match error.kind() {
                ErrorKind::PermissionDenied => {
                    "Run as root. Without ublk, a native node maps layers as files."
                }
                _ => "Install your kernel's module ublk_drv. Without it, a native node maps layers as files.",
            };
            check("ublk", format_args!("/dev/ublk-control cannot be used: {error}"), Some(remedy))
        }
    }
}

fn has_ublk_module() -> bool {
    let modules = fs::read_to_string(format!("/lib/modules/{}/modules.dep", linux_release()));
    modules.is_ok_and(|modules| modules.contains("/ublk_drv.ko"))
}

fn cgroups() -> Check {
    let support = aenv_jailer::cgroup_support();
    check("cgroups", support.found, support.remedy)
}

fn network() -> Check {
    let has_nft = ["/usr/sbin/nft", "/sbin/nft", "/usr/bin/nft"].iter().any(|path| Path::new(path).exists());
    match (has_nft, Path::new("/dev/net/tun").exists()) {
        (true, true) => check("network", "nft and /dev/net/tun are there", None),
        (false, _) => {
            check("network", "nft is missing", Some("A native node needs it: sudo apt-get install nftables"))
        }
        (_, false) => {
            check("network", "/dev/net/tun is missing", Some("A native node needs it: sudo modprobe tun"))
        }
    }
}

fn tools(name: &'static str, required: crate::Result<()>) -> Check {
    match required {
        Ok(()) => check(name, "installed", None),
        Err(error) => check(name, "incomplete", Some(&error.to_string())),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn releases_compare_as_numbers() {
        for release in ["6.8.0-31-generic", "6.12.9+deb12-cloud-amd64", "7.0", "10.1-rc1"] {
            assert!(linux(release).remedy.is_none(), "{release}");
        }
        for release in ["6.1.0-18-amd64", "5.15.167.4-microsoft-standard-WSL2", "6", ""] {
            assert!(linux(release).remedy.is_some(), "{release}");
        }
    }

    #[test]
    fn pvm_runs_guests_only_with_a_chosen_kernel() {
        assert!(virtualization(&Support::Pvm, true).remedy.is_none());
        assert!(virtualization(&Support::Pvm, false).remedy.unwrap().contains("--kernel"));
        assert!(virtualization(&Support::Interpreted(1e6), true).remedy.is_some());
    }
}
