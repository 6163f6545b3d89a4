//! The server's half of a rewind in place, in two steps.
//!
//! [`Machine::plan_rewind`] does all that can be done without changing the guest. From the start of
//! [`Machine::rewind`] until the machine is made adoptable again, the journal says that the guest is torn, so no
//! server ever lets a mixed guest run on.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use aenv_store::{Layer, MemoryPatch, Snapshot, Stack, UpperChain, stack_size};
use aenv_vmm_protocol::{
    Changed, Descriptors, MOST_CHANGED_RUNS, Mapping, Patch, REWINDS_SINCE, Reply, Request, Rewind,
};
use serde::Serialize;

use crate::machine::Disk;
use crate::{Error, Machine, opening};

/// Unless KVM says that it has EPT or NPT. PVM says nothing.
static HAS_SHADOW_PAGING: LazyLock<bool> = LazyLock::new(|| {
    let is_on = |name| {
        std::fs::read(format!("/sys/module/{name}")).is_ok_and(|on| matches!(on[..], [b'Y' | b'1', ..]))
    };
    !["kvm_intel/parameters/ept", "kvm_amd/parameters/npt"].into_iter().any(is_on)
});

/// What it takes to rewind a machine whose guest has stood still since.
pub struct RewindPlan {
    request: Rewind,
    descriptors: Descriptors,
    memory: Stack,
    /// Those that are replaced.
    disks: Vec<Option<Disk>>,
}

impl Machine {
    /// Whether `target` is of the same boot, with the same devices.
    fn is_related_to(&self, target: &Snapshot) -> bool {
        let sizes = self.disks.iter().map(|disk| disk.lowers.virtual_size());
        target.memory.first().is_some_and(|boot| self.memory.sealed().first() == Some(boot))
            && (target.vcpus, target.memory_bytes) == (self.vmm.shape.vcpus, self.vmm.shape.memory_bytes)
            && target.modules == self.modules
            && sizes.eq(target.disks.iter().map(|stack| stack_size(stack)))
    }

    /// Gives a plan if the machine can become `target` in place. Whatever the outcome, the guest is unchanged, and
    /// may stand still until [`Self::resume`]. `chains` are as in [`crate::Attachments`].
    pub async fn plan_rewind(
        &mut self,
        target: &Snapshot,
        mut chains: BTreeMap<usize, UpperChain>,
    ) -> Result<Option<RewindPlan>, Error> {
        self.settle_memory().await?;
        if self.vmm.revision < REWINDS_SINCE || !self.is_related_to(target) {
            return Ok(None);
        }
        let request =
            Request::BeginRewind { previous_kept: self.previous_kept, has_shadow_paging: *HAS_SHADOW_PAGING };
        let (Reply::Changed(Changed { pages, drives }), _) =
            self.vmm.call(&request, Descriptors::default()).await?
        else {
            return Err(self.vmm.misbehaved("it gave the wrong answer"));
        };
        let Some(pages) = pages else { return Ok(None) };
        let changed = pages.iter().map(|run| run.offset()..run.offset() + run.bytes()).collect();
        let mut stacks = Vec::new();
        for (drive, (disk, stack)) in self.disks.iter_mut().zip(&target.disks).enumerate() {
            let chain = chains.remove(&drive);
            let stays = drives.get(drive) == Some(&false)
                && chain.is_none()
                && disk.chain.is_none()
                && disk.lowers.stack(&self.store).await? == *stack;
            stacks.push((!stays).then(|| (stack.clone(), chain)));
        }
        let (store, present, started) =
            (self.store.clone(), self.memory.sealed().to_vec(), self.started.clone());
        let (memory, state) = (target.memory.clone(), target.machine_state.to_vec());
        let is_quick =
            present.iter().chain(started.iter().flatten()).chain(target.layers()).all(Layer::is_at_hand);
        opening(is_quick, move || {
            let MemoryPatch { sources, parts, .. } =
                MemoryPatch::new(&present, changed, started.as_deref(), &memory)?;
            if parts.len() > MOST_CHANGED_RUNS {
                return Ok(None);
            }
            let mut descriptors = Descriptors::default();
            let mut add = |file| descriptors.add(file);
            let layers =
                sources.into_iter().map(|(file, checksums)| (add(file), checksums.map(&mut add))).collect();
            let patch = |(part, is_as_started): (aenv_store::Mapping, _)| {
                Patch(Mapping(part.offset, part.len, part.source), is_as_started)
            };
            let (mut disks, mut drives) = (Vec::new(), Vec::new());
            for stack in stacks {
                let opened = stack.map(|(stack, chain)| Disk::open(&store, stack, chain, &mut descriptors));
                let (disk, drive) = opened.transpose()?.unzip();
                disks.push(disk);
                drives.push(drive);
            }
            let (patches, has_shadow_paging) = (parts.into_iter().map(patch).collect(), *HAS_SHADOW_PAGING);
            let request = Rewind { layers, patches, drives, state, has_shadow_paging };
            Ok(Some(RewindPlan { request, descriptors, memory, disks }))
        })
        .await
    }

    /// Carries out a plan, and returns once the guest runs. Its streams are closed, and so are its [`Dialer`]s. After
    /// an error the machine must be killed.
    ///
    /// Until [`Self::make_adoptable`], the next server finds it [torn](crate::Survivor::is_torn), with `owner`.
    ///
    /// [`Dialer`]: crate::Dialer
    pub async fn rewind(&mut self, plan: RewindPlan, owner: &impl Serialize) -> Result<(), Error> {
        let RewindPlan { request, descriptors, memory, disks } = plan;
        self.journal_as_torn(owner)?;
        aenv_common::failpoint::reach("rewind.journaled");
        self.vmm.dialer.renew();
        self.vmm.call(&Request::Rewind(request), descriptors).await?;
        aenv_common::failpoint::reach("rewind.running");
        self.memory.replace(memory);
        self.previous_kept = true;
        for (old, new) in self.disks.iter_mut().zip(disks).filter_map(|(old, new)| Some((old, new?))) {
            old.lowers.replace(new.lowers.sealed().to_vec());
            (old.upper, old.chain) = (new.upper, new.chain);
        }
        Ok(())
    }
}
