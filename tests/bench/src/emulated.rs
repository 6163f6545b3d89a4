//! Running the Linux rows in an emulated node, where this host's KVM cannot boot Linux.

use std::fs::File;
use std::path::Path;
use std::process::{Command, Stdio};

use aenv_baremetal::built_binary;
use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::Options;
use crate::row::Row;
use crate::vmm::Images;

/// What Linux guests boot from, unless they cannot on this host.
pub fn images_if_linux_runs_here(options: &Options) -> Result<Option<Images>> {
    let images = if options.emulated {
        let [kernel, initramfs, modules, base_disk] =
            ["images/vmlinux", "initramfs", "images/modules.layer", "images/base.layer"]
                .map(|name| Path::new("/opt/aenv").join(name));
        Images { kernel, initramfs, modules, base_disk }
    } else if aenv_node::doctor::examine(options.kernel.is_some()).mode == aenv_node::Mode::Native {
        default_images()?
    } else {
        return Ok(None);
    };
    Ok(Some(Images { kernel: options.kernel.clone().unwrap_or(images.kernel), ..images }))
}

pub fn default_images() -> Result<Images> {
    let listing =
        Command::new(built_binary("aenv")?).args(["debug", "images"]).stderr(Stdio::inherit()).output()?;
    let listing: Value = serde_json::from_slice(&listing.stdout).context("cannot make the guest's images")?;
    let [kernel, initramfs, modules, base_disk] = ["kernel", "initramfs", "modules", "base_disk"]
        .map(|name| listing[name].as_str().unwrap_or_default().into());
    Ok(Images { kernel, initramfs, modules, base_disk })
}

pub fn measure_in_node(rows: &[&Row], options: &Options) -> Result<()> {
    let (aenv, data_dir) = (built_binary("aenv")?, tempfile::tempdir()?);
    let run = |args: &[&str], input: Stdio, output: Stdio| -> Result<()> {
        let status = Command::new(&aenv)
            .env("AENV_DATA_DIR", data_dir.path())
            .args(args)
            .stdin(input)
            .stdout(output)
            .status();
        ensure!(status?.success(), "aenv {} failed", args.join(" "));
        Ok(())
    };
    let measure = || {
        let mut command =
            vec!["debug", "shell", "--", "aenv-bench", "--emulated", "--disk-dir=/var/lib/aenv"];
        let project = Some(options.project.clone()).filter(|project| project.exists());
        let files = [
            (&options.firecracker, "--firecracker", "/tmp/firecracker"),
            (&options.kernel, "--kernel", "/tmp/kernel"),
            (&project, "--project", "/tmp/project"),
        ];
        for (path, flag, inside) in files {
            if let Some(path) = path {
                let file = File::open(path).with_context(|| format!("cannot open {}", path.display()))?;
                let copy = ["debug", "shell", "--", "install", "/dev/stdin", inside];
                run(&copy, file.into(), Stdio::null())?;
                command.extend([flag, inside]);
            }
        }
        let samples = options.samples.map(|count| format!("--samples={count}"));
        command.extend(samples.as_deref().into_iter().chain(options.json.then_some("--json")));
        command.extend(rows.iter().map(|row| row.name));
        run(&command, Stdio::null(), Stdio::inherit())
    };
    run(&["up", "--port", "0", "--offline", "--no-server"], Stdio::null(), Stdio::null())?;
    measure().and(run(&["down"], Stdio::null(), Stdio::null()))
}
