//! Loading the driver, which no distribution does by itself.

use std::fs;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Once;

const LIMIT: &str = "/sys/module/ublk_drv/parameters/ublks_max";
/// Some kernels allow 64 unless they are told otherwise, and a node needs one for each memory layer in use.
const DEVICES: u32 = 65_536;

/// Loads `ublk_drv` if need be, and raises its limit. Whether that worked, [`crate::probe`] tells.
pub fn load_driver() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        if !Path::new(LIMIT).exists() {
            // Services and `sudo` often leave the `sbin` directories off the path.
            let mut modprobe = Command::new("modprobe");
            modprobe.env("PATH", "/usr/sbin:/sbin:/usr/bin:/bin").stderr(Stdio::null());
            let _ = modprobe.args(["ublk_drv", &format!("ublks_max={DEVICES}")]).status();
        }
        if fs::read_to_string(LIMIT)
            .is_ok_and(|limit| limit.trim().parse().is_ok_and(|limit: u32| limit < DEVICES))
            && let Err(error) = fs::write(LIMIT, DEVICES.to_string())
        {
            tracing::warn!("cannot raise {LIMIT}, so layers beyond it are mapped from files: {error}");
        }
    });
}
