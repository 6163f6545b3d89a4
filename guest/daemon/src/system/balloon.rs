//! Keeps the balloon's driver off its device until the guest has used memory that is worth giving back.
//!
//! The driver reports every free page once, used or not, and is far from done when a template is captured.
//! Each restored guest would spend its first half minute on that, and make the pages' descriptors its own.

use std::cell::Cell;
use std::fs;

const DRIVER: &str = "/sys/bus/virtio/drivers/virtio_balloon";
/// More than a shell and an interpreter take.
pub const MUCH_BYTES: u64 = 64 << 20;

#[derive(Default)]
pub struct Balloon {
    /// The device's name, while it has no driver.
    waiting: Cell<Option<String>>,
    free_at_boot: u64,
}

impl Balloon {
    pub fn hold_back() -> Self {
        let device = (fs::read_dir(DRIVER).into_iter().flatten().flatten())
            .filter_map(|entry| entry.file_name().into_string().ok())
            .find(|name| name.starts_with("virtio") && fs::write(format!("{DRIVER}/unbind"), name).is_ok());
        Self { waiting: Cell::new(device), free_at_boot: free_bytes() }
    }

    /// From now on, free pages are reported.
    pub fn start(&self) {
        if let Some(device) = self.waiting.take()
            && let Err(error) = fs::write(format!("{DRIVER}/bind"), device)
        {
            eprintln!("aenv-guest: free pages are not given back: {error}");
        }
    }

    pub fn start_if_much_is_used(&self) {
        if free_bytes() + MUCH_BYTES < self.free_at_boot {
            self.start();
        }
    }
}

fn free_bytes() -> u64 {
    let memory = rustix::system::sysinfo();
    memory.freeram * u64::from(memory.mem_unit)
}
