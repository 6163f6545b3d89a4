//! What sandboxes boot from: the files that the settings name, and the default ones for the rest.

use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde::Deserialize;

#[derive(Args)]
pub struct ImageSettings {
    /// The guests' kernel, an ELF file [default: that of `aenv debug images`]
    #[arg(long, env = "AENV_KERNEL", value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// The guests' initramfs, with the guest daemon as its init [default: that of `aenv debug images`]
    #[arg(long, env = "AENV_INITRAMFS", value_name = "FILE")]
    initramfs: Option<PathBuf>,
    /// The layer with the kernel's modules [default: that of `aenv debug images`, unless the kernel or the initramfs is named]
    #[arg(long, env = "AENV_MODULES", value_name = "FILE")]
    modules: Option<PathBuf>,
    /// The layer that the template `base` boots [default: that of `aenv debug images`]
    #[arg(long, env = "AENV_BASE_DISK", value_name = "FILE")]
    base_disk: Option<PathBuf>,
}

#[derive(Default, Deserialize)]
pub struct Images {
    pub kernel: PathBuf,
    pub initramfs: PathBuf,
    pub modules: Option<PathBuf>,
    pub base_disk: PathBuf,
}

impl ImageSettings {
    /// Making the defaults takes minutes the first time, so what is named is checked first.
    pub fn find(&self) -> Result<Images> {
        let named =
            [("kernel", &self.kernel), ("initramfs", &self.initramfs), ("base disk", &self.base_disk)];
        let modules = [("modules", &self.modules)];
        for (what, path) in
            named.iter().chain(&modules).filter_map(|(what, path)| Some((what, path.as_ref()?)))
        {
            std::fs::File::open(path)
                .with_context(|| format!("cannot open the {what} {}", path.display()))?;
        }
        let defaults = match named.iter().all(|(_, path)| path.is_some()) {
            true => Images::default(),
            false => defaults().context("cannot make the guests' kernel, initramfs and base disk")?,
        };
        let default_modules = defaults.modules.filter(|_| self.kernel.is_none() && self.initramfs.is_none());
        Ok(Images {
            modules: self.modules.clone().or(default_modules),
            kernel: self.kernel.clone().unwrap_or(defaults.kernel),
            initramfs: self.initramfs.clone().unwrap_or(defaults.initramfs),
            base_disk: self.base_disk.clone().unwrap_or(defaults.base_disk),
        })
    }
}

fn defaults() -> Result<Images> {
    let aenv = crate::sibling("aenv")?;
    let made = Command::new(&aenv).args(["debug", "images"]).stderr(Stdio::inherit()).output();
    let made = made.with_context(|| format!("cannot run {}", aenv.display()))?;
    ensure!(made.status.success(), "`aenv debug images` ended with {}", made.status);
    Ok(serde_json::from_slice(&made.stdout)?)
}
