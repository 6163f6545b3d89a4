//! A guest that has taken on its identity, and what the next server finds of it.

use std::net::Ipv4Addr;
use std::time::Duration;

use aenv_common::describe;
use aenv_guest_protocol::Request;
use aenv_network::Uplink;
use aenv_store::{Scope, Snapshot};
use aenv_types::Egress;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::admission::Permit;
use crate::control;
use crate::egress::policy;
use crate::error::{Error, Result};
use crate::guest_client::{Ending, GuestClient};
use crate::hooks::Announced;
use crate::machine::{AfterCapture, Machine, RewindPlan};
use crate::record::Record;
use crate::rewind::UnfinishedRewind;
use crate::starting_volumes::StartingVolumes;
use crate::timings::Timings;

/// How long a failed exchange waits to hear that the guest has died, which explains it better.
const EXIT_GRACE: Duration = Duration::from_secs(1);

/// A guest that has taken on its identity.
pub(crate) struct Instance {
    pub machine: Machine,
    pub client: GuestClient,
    pub permit: Permit,
    pub uplink: Option<Uplink>,
    /// How many guests a rewind has replaced since the sandbox was last paused.
    pub run: u64,
    ending: watch::Sender<Option<Ending>>,
    announced: Option<Announced>,
}

impl Instance {
    pub fn new(
        mut machine: Machine,
        permit: Permit,
        mut uplink: Option<Uplink>,
        announced: Option<Announced>,
        time_limit: Duration,
    ) -> Instance {
        machine.close_console_input();
        permit.note_vmm(machine.pid(), machine.brake());
        // An extension may use the namespace's path for as long as the guest runs.
        uplink.iter_mut().filter(|_| announced.is_none()).for_each(Uplink::close_namespace);
        let (client, ending) = client_of(&machine, time_limit);
        Instance { machine, client, permit, uplink, run: 0, ending, announced }
    }

    fn adoption_record<'a>(
        &self,
        record: &'a Record,
        rewind: Option<UnfinishedRewind>,
    ) -> AdoptionRecord<&'a Record> {
        let address = self.uplink.as_ref().map(Uplink::address);
        let instance_id = self.announced.as_ref().map(|announced| announced.instance_id.clone());
        let is_trusted = self.uplink.as_ref().is_some_and(Uplink::is_trusted);
        AdoptionRecord { record, run: self.run, address, instance_id, rewind, is_trusted }
    }

    /// Has the guest outlive this server as `record`.
    pub fn make_adoptable(&mut self, record: &Record) -> Result<()> {
        Ok(self.machine.make_adoptable(&self.adoption_record(record, None))?)
    }

    /// Gives a guest that has just begun to run its volumes and its identity.
    pub async fn make_ready(&mut self, sandbox: Option<&Record>, volumes: &StartingVolumes) -> Result<()> {
        self.replace_disks(volumes).await?;
        self.ask(&control::init(sandbox)).await
    }

    /// Gives the guest the node's certificate authority, if the gateway has a use for that under `egress`.
    pub async fn offer_authority(&mut self, egress: &Egress) {
        self.offer_authority_if(|uplink| {
            policy(egress).is_ok_and(|policy| uplink.wants_trust(Some(&policy)))
        })
        .await;
    }

    /// A guest that cannot take it runs all the same, and only its TLS to the gateway fails.
    pub async fn offer_authority_if(&mut self, is_wanted: impl FnOnce(&Uplink) -> bool) {
        if self.uplink.as_ref().is_some_and(is_wanted)
            && let Err(error) = self.give_authority().await
        {
            tracing::warn!(
                "a guest has not taken the node's certificate authority: {}",
                describe(&error).escape_debug()
            );
        }
    }

    /// Fails if `egress` cannot work without the authority, and the guest cannot take it.
    pub async fn require_authority(&mut self, egress: &Egress) -> Result<()> {
        if !policy(egress)?.ends_tls() {
            return Ok(());
        }
        self.give_authority().await.map_err(|error| match error {
            Error::Guest(why) => Error::Conflict(format!(
                "rules and recordings need a guest that trusts the node's certificate authority, and this one cannot \
                 take it; if its template is from an older release, build that again ({why:.200})"
            )),
            other => other,
        })
    }

    async fn give_authority(&mut self) -> Result<()> {
        let Some(uplink) = self.uplink.as_ref().filter(|uplink| !uplink.is_trusted()) else { return Ok(()) };
        let authority = Some(uplink.authority().await?);
        self.ask(&Request::Trust { authority, roots: None }).await?;
        self.uplink.iter().for_each(|uplink| uplink.set_trusted(true));
        Ok(())
    }

    /// Takes the authority off the guest's disk, if it has it. Says whether it had.
    pub async fn take_authority_back(&mut self) -> Result<bool> {
        if !self.uplink.as_ref().is_some_and(Uplink::is_trusted) {
            return Ok(false);
        }
        self.uplink.iter().for_each(|uplink| uplink.set_trusted(false));
        self.ask(&Request::Trust { authority: None, roots: None }).await.map(|()| true)
    }

    /// Gives a plan if the guest can become `target` in place. Its network is then as a new one under the policy
    /// `next`. In any case the guest may be frozen.
    pub async fn plan_rewind(
        &mut self,
        target: &Snapshot,
        volumes: &StartingVolumes,
        present: &Egress,
        next: &Egress,
    ) -> Result<Option<RewindPlan>> {
        let plan = self.machine.plan_rewind(target, volumes.chains_at_start()).await?;
        if let Some(uplink) = self.uplink.as_mut().filter(|_| plan.is_some()) {
            uplink.reset()?;
            if next != present {
                uplink.set_policy(&policy(next)?)?;
            }
        }
        Ok(plan)
    }

    /// Carries out a plan, and waits until the guest is ready to serve as `next`. Unless that succeeds, and the
    /// guest is made adoptable, it must be stopped.
    pub async fn rewind(
        &mut self,
        plan: RewindPlan,
        (present, rewind): (&Record, UnfinishedRewind),
        next: &Record,
        volumes: &StartingVolumes,
        timings: &mut Timings,
    ) -> Result<()> {
        self.ending.send_replace(Some(Ending::Rewound));
        self.machine.rewind(plan, &self.adoption_record(present, Some(rewind))).await?;
        (self.client, self.ending) = client_of(&self.machine, self.client.time_limit);
        timings.lap("patch");
        self.make_ready(Some(next), volumes).await?;
        self.offer_authority(&next.egress).await;
        timings.lap("ready");
        Ok(())
    }

    /// Gives a restored guest the volumes that have changed since it was captured. It forgets what it knew of them.
    async fn replace_disks(&mut self, volumes: &StartingVolumes) -> Result<()> {
        let positions = Vec::from_iter(volumes.replacements().map(|(disk, ..)| disk - 1));
        if !positions.is_empty() {
            self.ask(&Request::ReleaseDrives { positions }).await?;
        }
        for (disk, stack, chain) in volumes.replacements() {
            self.machine.replace_disk(disk, stack.clone(), Some(chain.clone())).await?;
        }
        Ok(())
    }

    /// Has the guest daemon carry out a request. Safe to drop.
    pub async fn ask(&mut self, request: &Request) -> Result<()> {
        let time_limit = self.client.time_limit;
        let error = tokio::select! {
            exit = self.machine.exited() => return Err(Error::Guest(exit.to_string())),
            answer = timeout(time_limit, control::ask(&self.client.dialer, request)) => match answer {
                Ok(Ok(())) => return Ok(()),
                Ok(Err(error)) => error,
                Err(_) => return Err(Error::Unresponsive(time_limit.as_secs())),
            },
        };
        let exit = timeout(EXIT_GRACE, self.machine.exited()).await;
        Err(Error::Guest(exit.map_or_else(|_| error.to_string(), |exit| exit.to_string())))
    }

    /// Captures the guest. If only its disks are kept, it should have been asked to sync first.
    pub async fn capture(&mut self, scope: Scope, after: AfterCapture) -> Result<Snapshot> {
        Ok(match scope {
            Scope::Full => self.machine.capture(after).await?,
            Scope::DiskOnly => self.machine.capture_disks(after).await?,
        })
    }

    /// Tells open streams why they are about to break, and returns once the VMM is gone.
    pub async fn stop(self, ending: Ending) {
        self.ending.send_replace(Some(ending));
        self.machine.kill().await;
    }
}

/// What the next server finds of a running sandbox. Fields are never removed or renamed, and a new one
/// has a default.
#[derive(Serialize, Deserialize)]
pub(crate) struct AdoptionRecord<R> {
    pub record: R,
    pub run: u64,
    /// Its uplink's.
    pub address: Option<Ipv4Addr>,
    /// What the extension knows this run by.
    pub instance_id: Option<String>,
    /// Present while its guest is torn. The record is then that from before.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub rewind: Option<UnfinishedRewind>,
    /// Whether its guest has the node's certificate authority.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_trusted: bool,
}

/// The way into a machine's present guest, and the way to tell its users why that has ended.
fn client_of(machine: &Machine, time_limit: Duration) -> (GuestClient, watch::Sender<Option<Ending>>) {
    let (ending, ended) = watch::channel(None);
    (
        GuestClient { dialer: machine.dialer(), pid: machine.pid(), ending: ended, time_limit, _visit: None },
        ending,
    )
}
