//! Firecracker, driven through its API, at its best.
//!
//! It runs unjailed, is spawned ahead wherever ours is warm, keeps its API connection open, and
//! takes diff snapshots. For a fork it writes the diff straight onto a copy of the parent's memory
//! file that was made before the clock started. Its guests share their raw disks, uncopied. Its rewind is a restore
//! into a process spawned ahead, and the old one is ended after the clock has stopped.

use std::cell::RefCell;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::{Duration, Instant};

use aenv_baremetal::protocol::GREETING;
use aenv_baremetal::{Command, Decoder, KERNEL};
use aenv_guest_protocol::BOOTED_PORT;
use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::process::{Child, ChildStdin, ChildStdout};

use crate::http::Client;
use crate::network;
use crate::row::Setup;
use crate::vmm::{CaptureTimes, Guest, Images, SCRATCH_DISK_BYTES, Vmm};

/// Relative to each process's own directory.
const VSOCK: &str = "vsock";

pub struct Firecracker {
    binary: PathBuf,
    linux: Option<Images>,
    setup: Setup,
    spawned: RefCell<Vec<Process>>,
    dir: TempDir,
}

pub struct Process {
    child: Child,
    input: ChildStdin,
    output: ChildStdout,
    api: Client,
    dir: TempDir,
}

/// A directory with the files `state` and `memory`.
pub struct Snapshot(TempDir);

impl Firecracker {
    pub fn new(binary: &Path, parent: &Path, setup: Setup, images: Option<&Images>) -> Result<Self> {
        let binary = binary.canonicalize().with_context(|| format!("cannot find {}", binary.display()))?;
        let dir = tempfile::Builder::new().prefix("firecracker-").tempdir_in(parent)?;
        std::fs::write(dir.path().join("kernel"), KERNEL)?;
        if let Some(images) = images {
            write_raw(&images.base_disk, &File::create(dir.path().join("root"))?)?;
        }
        File::create(dir.path().join("scratch"))?.set_len(SCRATCH_DISK_BYTES)?;
        Ok(Self { binary, linux: images.cloned(), setup, spawned: RefCell::default(), dir })
    }

    fn new_snapshot(&self) -> Result<Snapshot> {
        Ok(Snapshot(tempfile::tempdir_in(&self.dir)?))
    }

    async fn spawn(&self) -> Result<Process> {
        let dir = tempfile::tempdir_in(&self.dir)?;
        let mut command = tokio::process::Command::new(&self.binary);
        command.args(["--api-sock", "api", "--log-path", "/dev/null", "--level", "Off"]).current_dir(&dir);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let stream = loop {
            if let Ok(stream) = UnixStream::connect(dir.path().join("api")).await {
                break stream;
            }
            ensure!(child.try_wait()?.is_none(), "Firecracker ended at once");
            // tokio's timer would add a millisecond to its start.
            std::thread::sleep(Duration::from_micros(20));
        };
        let (input, output) = child.stdin.take().zip(child.stdout.take()).context("no console")?;
        Ok(Process { child, input, output, api: Client::over(stream).await?, dir })
    }
}

/// Writes a layer's disk as a sparse raw file.
fn write_raw(layer: &Path, raw: &File) -> Result<()> {
    let layer = File::open(layer)?;
    let index = aenv_overlaybd::LayerIndex::read(&layer)?;
    raw.set_len(index.virtual_size())?;
    for extent in index.extents() {
        if let Some(at) = extent.data {
            let mut bytes = vec![0; extent.len as usize];
            layer.read_exact_at(&mut bytes, at).and_then(|()| raw.write_all_at(&bytes, extent.offset))?;
        }
    }
    Ok(())
}

impl Process {
    async fn call(&mut self, method: &str, path: &str, body: Value) -> Result<()> {
        self.api.call(method, path, "application/json", body.to_string().into()).await.map(drop)
    }

    async fn answer(&mut self) -> Result<u64> {
        let mut decoder = Decoder::default();
        loop {
            if let Some(answer) = decoder.push(self.output.read_u8().await.context("Firecracker ended")?) {
                return Ok(answer);
            }
        }
    }

    async fn save(&mut self, kind: &str, to: &Snapshot) -> Result<()> {
        self.call("PATCH", "/vm", json!({"state": "Paused"})).await?;
        let (state, memory) = (to.0.path().join("state"), to.0.path().join("memory"));
        let request = json!({"snapshot_type": kind, "snapshot_path": state, "mem_file_path": memory});
        self.call("PUT", "/snapshot/create", request).await
    }

    async fn save_diff_and_resume(&mut self, to: &Snapshot) -> Result<()> {
        self.save("Diff", to).await?;
        self.call("PATCH", "/vm", json!({"state": "Resumed"})).await
    }

    async fn add_devices(&mut self, setup: Setup, disks: &Path, names: &[&str]) -> Result<()> {
        for name in names {
            let drive = json!({"drive_id": name, "path_on_host": disks.join(name), "is_root_device": false});
            self.call("PUT", &format!("/drives/{name}"), drive).await?;
        }
        if setup == Setup::WithBalloon {
            let balloon = json!({"amount_mib": 0, "deflate_on_oom": true, "free_page_reporting": true});
            return self.call("PUT", "/balloon", balloon).await;
        }
        let mac = network::address(aenv_machine::GUEST_MAC);
        let interface = json!({"iface_id": "eth0", "host_dev_name": network::TAP, "guest_mac": mac});
        self.call("PUT", "/network-interfaces/eth0", interface).await
    }
}

impl Vmm for Firecracker {
    type Guest = Process;
    type Snapshot = Snapshot;
    type ForkPlan = Snapshot;

    async fn boot(&self, memory_mib: u64) -> Result<Process> {
        let mut process = self.spawn().await?;
        let machine = json!({"vcpu_count": 1, "mem_size_mib": memory_mib, "track_dirty_pages": true});
        process.call("PUT", "/machine-config", machine).await?;
        let start = json!({"action_type": "InstanceStart"});
        let Some(images) = &self.linux else {
            process
                .call("PUT", "/boot-source", json!({"kernel_image_path": self.dir.path().join("kernel")}))
                .await?;
            if self.setup == Setup::WithDevices {
                process.add_devices(self.setup, self.dir.path(), &["scratch"]).await?;
            }
            process.call("PUT", "/actions", start).await?;
            ensure!(process.answer().await? == GREETING, "the guest did not greet");
            return Ok(process);
        };
        // The last four are Firecracker's own defaults, which spare the kernel a slow probe.
        let boot_args =
            "console=ttyS0 panic=-1 pci=off quiet i8042.noaux i8042.nomux i8042.nopnp i8042.dumbkbd";
        let source = json!({"kernel_image_path": images.kernel, "initrd_path": images.initramfs, "boot_args": boot_args});
        process.call("PUT", "/boot-source", source).await?;
        process.add_devices(self.setup, self.dir.path(), &["root", "scratch"]).await?;
        process.call("PUT", "/vsock", json!({"guest_cid": 3, "uds_path": VSOCK})).await?;
        process.call("PUT", "/entropy", json!({})).await?;
        let booted = UnixListener::bind(process.dir.path().join(format!("{VSOCK}_{BOOTED_PORT}")))?;
        process.call("PUT", "/actions", start).await?;
        tokio::select! {
            accepted = booted.accept() => drop(accepted?),
            _ = process.child.wait() => bail!("Linux did not boot on Firecracker"),
        }
        Ok(process)
    }

    async fn snapshot(&self, mut guest: Process) -> Result<Snapshot> {
        // A diff of a guest that was booted holds all that it has touched, and leaves the rest a hole.
        let snapshot = self.new_snapshot()?;
        guest.save("Diff", &snapshot).await?;
        guest.stop().await?;
        Ok(snapshot)
    }

    async fn warm_up(&self, _: &Snapshot, count: usize) -> Result<()> {
        while self.spawned.borrow().len() < count {
            let process = self.spawn().await?;
            self.spawned.borrow_mut().push(process);
        }
        Ok(())
    }

    async fn start(&self, snapshot: &Snapshot) -> Result<Process> {
        let spawned = self.spawned.borrow_mut().pop();
        let mut process = if let Some(process) = spawned { process } else { self.spawn().await? };
        let request = json!({
            "snapshot_path": snapshot.0.path().join("state"),
            "mem_backend": {"backend_type": "File", "backend_path": snapshot.0.path().join("memory")},
            "track_dirty_pages": true,
            "resume_vm": true,
        });
        process.call("PUT", "/snapshot/load", request).await?;
        Ok(process)
    }

    async fn learn(&self, _: &mut Snapshot, _: &mut Process) -> Result<()> {
        Ok(())
    }

    async fn capture(&self, guest: &mut Process) -> Result<CaptureTimes> {
        let snapshot = self.new_snapshot()?;
        let began = Instant::now();
        guest.save_diff_and_resume(&snapshot).await?;
        let frozen = began.elapsed();
        // Like ours, its files stay until the guest ends: freeing them now would lend the next step warm pages.
        std::fs::rename(snapshot.0.path(), tempfile::tempdir_in(&guest.dir)?.keep())?;
        Ok(CaptureTimes { frozen, complete: frozen })
    }

    async fn mark(&self, guest: &mut Process, origin: &Snapshot) -> Result<Snapshot> {
        let copy = self.plan_fork(origin).await?;
        guest.save_diff_and_resume(&copy).await.map(|()| copy)
    }

    async fn rewind(&self, guest: &mut Process, mark: &Snapshot) -> Result<Option<Process>> {
        Ok(Some(std::mem::replace(guest, self.start(mark).await?)))
    }

    async fn plan_fork(&self, origin: &Snapshot) -> Result<Snapshot> {
        let copy = self.new_snapshot()?;
        let mut cp = tokio::process::Command::new("cp");
        let status =
            cp.arg("--sparse=always").arg(origin.0.path().join("memory")).arg(copy.0.path()).status();
        ensure!(status.await?.success(), "cannot copy Firecracker's memory file");
        Ok(copy)
    }

    async fn fork(
        &self,
        source: &mut Process,
        copy: Snapshot,
        _: usize,
    ) -> Result<impl AsyncFn() -> Result<Process> + use<'_>> {
        source.save_diff_and_resume(&copy).await?;
        Ok(async move || self.start(&copy).await)
    }
}

impl Guest for Process {
    fn pid(&self) -> u32 {
        self.child.id().unwrap_or(0)
    }

    async fn ask(&mut self, command: Command) -> Result<u64> {
        self.input.write_all(&command.encode()).await?;
        self.answer().await
    }

    async fn connect(&self, port: u32) -> Result<UnixStream> {
        let mut stream = UnixStream::connect(self.dir.path().join(VSOCK)).await?;
        stream.write_all(format!("CONNECT {port}\n").as_bytes()).await?;
        while stream.read_u8().await.context("the guest refused a connection")? != b'\n' {}
        Ok(stream)
    }

    async fn stop(mut self) -> Result<()> {
        Ok(self.child.kill().await?)
    }
}
