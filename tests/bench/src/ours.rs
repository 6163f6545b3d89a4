//! aenv's VMM, driven through the code that the server uses.

use std::path::Path;
use std::time::Instant;

use aenv_baremetal::{Command, Rig};
use aenv_machine::{AfterCapture, Attachments, BootSpec, Shape};
use aenv_store::{Layer, MemoryBacking, Snapshot, Stack};
use anyhow::{Result, ensure};
use tokio::net::UnixStream;

use crate::network;
use crate::row::Setup;
use crate::vmm::{CaptureTimes, Guest, Images, SCRATCH_DISK_BYTES, Vmm};

pub struct Ours {
    rig: Rig,
    linux: Option<(Images, Vec<Stack>)>,
    modules: Option<Layer>,
    /// Of a bare-metal guest that has a disk and a network.
    scratch: Option<Stack>,
    setup: Setup,
}

impl Ours {
    pub fn new(dir: &Path, setup: Setup, images: Option<&Images>) -> Result<Self> {
        let backing = if setup == Setup::Ublk { MemoryBacking::Ublk } else { MemoryBacking::Files };
        let rig = Rig::new(dir, backing, setup != Setup::Unjailed)?;
        let with_disks = |images: &Images| -> Result<_> {
            let root = vec![rig.store.import_layer(&images.base_disk)?];
            Ok((images.clone(), vec![root, rig.empty_disk(SCRATCH_DISK_BYTES / 4096)?]))
        };
        let modules = match (setup, images) {
            (Setup::WithModules, None) => Some(crate::emulated::default_images()?.modules),
            (Setup::WithoutModules, _) | (_, None) => None,
            (_, Some(images)) => Some(images.modules.clone()),
        };
        let modules = modules.map(|path| rig.store.import_layer(&path)).transpose()?;
        let scratch =
            (setup == Setup::WithDevices).then(|| rig.empty_disk(SCRATCH_DISK_BYTES / 4096)).transpose()?;
        Ok(Self { linux: images.map(with_disks).transpose()?, modules, scratch, setup, rig })
    }

    /// Nothing spawns Firecracker's next processes during a sample, so nothing may spawn ours.
    async fn stop_refilling(&self, shape: Shape) -> Result<()> {
        Ok(self.rig.host.keep_warm(shape, 0).await?)
    }

    fn attachments(&self) -> Result<Attachments> {
        Ok(Attachments {
            tap: (self.linux.is_some() || self.scratch.is_some()).then(network::open_tap).transpose()?,
            ..Attachments::default()
        })
    }
}

/// A snapshot, and its memory map, which the server too keeps open for a template.
pub struct Template(Snapshot, #[expect(dead_code)] std::sync::Arc<aenv_store::MemoryMap>);

impl Template {
    fn shape(&self) -> Shape {
        Shape { vcpus: self.0.vcpus, memory_bytes: self.0.memory_bytes, drives: self.0.disks.len() as u8 }
    }
}

impl Vmm for Ours {
    type Guest = aenv_baremetal::Guest;
    type Snapshot = Template;
    type ForkPlan = Shape;

    async fn boot(&self, memory_mib: u64) -> Result<Self::Guest> {
        let spec = BootSpec { modules: self.modules.clone(), ..self.rig.spec(memory_mib) };
        let Some((images, disks)) = self.linux.clone() else {
            let spec = BootSpec { disks: Vec::from_iter(self.scratch.clone()), ..spec };
            return self.rig.boot_with(spec, self.attachments()?).await;
        };
        let (kernel, initramfs) = (images.kernel, Some(images.initramfs));
        let spec = BootSpec { kernel, initramfs, disks, extra_cmdline: "quiet".into(), ..spec };
        let mut machine = self.rig.host.boot(spec, self.attachments()?).await?;
        machine.wait_for_guest().await?;
        Ok(Self::Guest::new(machine))
    }

    async fn snapshot(&self, mut guest: Self::Guest) -> Result<Template> {
        let snapshot = guest.machine.capture(AfterCapture::StayFrozen).await?;
        guest.stop().await?;
        let map = self.rig.store.memory_map(&snapshot.memory)?;
        Ok(Template(snapshot, if self.setup == Setup::FirstStart { Default::default() } else { map }))
    }

    async fn warm_up(&self, template: &Template, count: usize) -> Result<()> {
        // Removing an earlier sample's files must not run into this one.
        self.rig.store.sync()?;
        Ok(self.rig.host.keep_warm(template.shape(), count).await?)
    }

    async fn start(&self, template: &Template) -> Result<Self::Guest> {
        let machine = self.rig.host.restore(&template.0, self.attachments()?).await?;
        self.stop_refilling(template.shape()).await?;
        Ok(Self::Guest::new(machine))
    }

    async fn learn(&self, template: &mut Template, trial: &mut Self::Guest) -> Result<()> {
        let mut set = trial.machine.working_set().await?;
        // As in the server, only the first look counts for the pages written.
        if !template.0.working_set.written.is_empty() {
            set.written.clone_from(&template.0.working_set.written);
        }
        template.0.working_set = set.into();
        Ok(())
    }

    async fn capture(&self, guest: &mut Self::Guest) -> Result<CaptureTimes> {
        let began = Instant::now();
        let point = guest.machine.begin_capture().await?;
        let frozen = began.elapsed();
        point.snapshot().await?;
        Ok(CaptureTimes { frozen, complete: began.elapsed() })
    }

    async fn mark(&self, guest: &mut Self::Guest, _: &Template) -> Result<Template> {
        Ok(Template(guest.machine.capture(AfterCapture::Resume).await?, Default::default()))
    }

    async fn rewind(&self, guest: &mut Self::Guest, mark: &Template) -> Result<Option<Self::Guest>> {
        ensure!(guest.rewind(&mark.0).await?, "it cannot be rewound in place");
        Ok(None)
    }

    async fn plan_fork(&self, origin: &Template) -> Result<Shape> {
        Ok(origin.shape())
    }

    async fn fork(
        &self,
        source: &mut Self::Guest,
        shape: Shape,
        children: usize,
    ) -> Result<impl AsyncFn() -> Result<Self::Guest> + use<'_>> {
        let point = source.machine.fork_point(children).await?;
        Ok(async move || {
            let child = self.rig.fork(&point).await?;
            self.stop_refilling(shape).await.map(|()| child)
        })
    }
}

impl Guest for aenv_baremetal::Guest {
    fn pid(&self) -> u32 {
        self.machine.pid()
    }

    async fn ask(&mut self, command: Command) -> Result<u64> {
        Self::ask(self, command).await
    }

    async fn connect(&self, port: u32) -> Result<UnixStream> {
        Ok(self.machine.dialer().connect(port).await?)
    }

    async fn stop(self) -> Result<()> {
        self.machine.kill().await;
        Ok(())
    }
}
