//! A build's life: it is registered, started, perhaps cancelled, and at last forgotten.
//!
//! A build has succeeded exactly when the catalog has the name with its ID. So whatever stops a build, be
//! it a client, its timeout or a restart, the catalog is asked before the build is called failed.

use std::sync::Arc;

use aenv_catalog::Kind;
use aenv_common::{describe, lock};
use aenv_sandbox::{Error, Level};
use aenv_types::Name;

use crate::build::{Build, Failure, NewBuild, Status};
use crate::run::Run;
use crate::{Builder, Plan, Result, invalid};

/// How many builds that are not running are remembered.
const REMEMBERED: usize = 1000;
/// How many may run or wait to.
pub(crate) const MAX_STARTED: usize = 4096;
const CANCELLED: &str = "the build was cancelled";

/// A failure that is no step's.
fn stopped(message: impl Into<String>) -> Failure {
    Failure { step: "finalize".into(), message: message.into() }
}

impl Builder {
    /// Takes note of a build, to which files can then be uploaded.
    pub fn register(&self, wanted: NewBuild) -> Result<Arc<Build>> {
        let name = Name::parse(&wanted.name)?;
        self.0.node.snapshots().check_name(&name)?;
        if wanted.disk_bytes.unwrap_or(0).max(wanted.min_free_bytes) > self.0.config.max_disk_bytes {
            return Err(invalid(format!(
                "a disk has at most {} MiB on this node",
                self.0.config.max_disk_bytes >> 20
            )));
        }
        let mut tags = crate::templates::tags_of(&name, &wanted.tags)?;
        if wanted.name.contains(':') || tags.is_empty() {
            tags.retain(|tag| tag != name.tag());
            tags.insert(0, name.tag().into());
        }
        let size = self.0.node.size_for(wanted.size)?;
        let build = Arc::new(Build::new(&self.0.build_dir, name.stem, tags, size, wanted));
        lock(&self.0.builds).insert(build.id.clone(), build.clone());
        self.forget_oldest();
        Ok(build)
    }

    fn forget_oldest(&self) {
        let mut idle = Vec::from_iter(lock(&self.0.builds).values().filter_map(|build| {
            let (status, updated_at) = build.status();
            (status != Status::Building).then(|| (updated_at, build.clone()))
        }));
        idle.sort_by_key(|(updated_at, _)| std::cmp::Reverse(*updated_at));
        idle.iter().skip(REMEMBERED).for_each(|(_, build)| self.forget(build));
    }

    fn forget(&self, build: &Build) {
        // It must not be started once nobody can follow it.
        build.refuse("the build was never started");
        if build.ended.is_cancelled() {
            lock(&self.0.builds).remove(&build.id);
            build.remove_files();
        }
    }

    /// Forgets the ended builds of a template that has been deleted. A reference with a tag deletes none.
    pub fn forget_builds_of(&self, reference: &str) {
        let Some(name) = Name::parse(reference).ok().filter(|_| !reference.contains(':')) else { return };
        let mut builds = Vec::from_iter(lock(&self.0.builds).values().cloned());
        builds.retain(|build| build.template == name.stem && build.ended.is_cancelled());
        builds.iter().for_each(|build| self.forget(build));
    }

    /// A build that this node has been asked for, while it remembers.
    pub fn build(&self, template: &str, id: &str) -> Option<Arc<Build>> {
        let stem = Name::parse(template).ok()?.stem;
        lock(&self.0.builds).get(&id.to_ascii_lowercase()).filter(|build| build.template == stem).cloned()
    }

    /// Runs a build in the background. If too many are under way it goes on waiting, since clients try again.
    pub fn start(&self, build: Arc<Build>, plan: Plan) -> Result<()> {
        self.0.node.check_disk()?;
        let too_many = |_| Error::Busy(format!("the node has its limit of {MAX_STARTED} builds under way"));
        let place = self.0.started.clone().try_acquire_owned().map_err(too_many)?;
        if !build.begin() {
            let state = if build.ended.is_cancelled() { "ended" } else { "been started" };
            return Err(Error::Conflict(format!("build {} has {state} already", build.id)).into());
        }
        let (this, running) = (self.clone(), build.clone());
        // Dropping the run ends its guests.
        let work = tokio::spawn(async move {
            let outcome = running.cancelled.run_until_cancelled(this.run_in_turn(&running, &plan)).await;
            outcome.unwrap_or_else(|| Err(stopped(CANCELLED)))
        });
        let this = self.clone();
        tokio::spawn(async move {
            let outcome = work.await.unwrap_or_else(|_| Err(stopped("the build: the server failed")));
            this.conclude(&build, outcome.err()).await;
            this.forget_oldest();
            drop(place);
        });
        Ok(())
    }

    async fn run_in_turn(&self, build: &Build, plan: &Plan) -> Result<(), Failure> {
        if self.0.running.available_permits() == 0 {
            build.log(Level::Info, "waiting for other builds to end");
        }
        let (_permit, timeout) = (self.0.running.acquire().await, self.0.config.timeout);
        let outcome = tokio::time::timeout(timeout, Run::all(self, build, plan)).await;
        outcome.unwrap_or_else(|_| Err(stopped(format!("the build: it took over {} s", timeout.as_secs()))))
    }

    /// Stops a build, and returns once it has ended. One that has failed already stays as it is.
    pub async fn cancel(&self, build: &Build) -> Result<()> {
        build.refuse(CANCELLED);
        build.cancelled.cancel();
        build.ended.cancelled().await;
        match build.status() {
            (Status::Ready, _) => {
                Err(Error::Conflict(format!("build {} has succeeded already", build.id)).into())
            }
            _ => Ok(()),
        }
    }

    /// Ends a build whose run is over.
    async fn conclude(&self, build: &Build, failure: Option<Failure>) {
        let has_succeeded = failure.is_none() || self.complete_names(build).await;
        build.end(Status::Building, failure.filter(|_| !has_succeeded));
    }

    /// Whether a build that was stopped had got its template into the catalog. If so, it gets the tags that
    /// a crash kept from it.
    async fn complete_names(&self, build: &Build) -> bool {
        let (node, mut names) = (&self.0.node, build.names());
        node.wait_until_named(&names).await;
        let entry_of = |name: &Name| {
            node.snapshots().matching(name).into_iter().find(
                |entry| matches!(&entry.record.kind, Kind::Template { build_id, .. } if *build_id == build.id),
            )
        };
        let Some(entry) = names.first().and_then(entry_of) else { return false };
        names.retain(|name| entry_of(name).is_none());
        if !names.is_empty()
            && let Err(error) = node.name_template(&entry, names).await
        {
            build.log(Level::Warn, &format!("some of its tags are missing: {}", describe(&error)));
        }
        true
    }

    /// Takes up the builds of an earlier server, and ends those that it was running.
    pub(crate) async fn recover(&self, builds: Vec<Build>) {
        for build in builds {
            if build.status().0 == Status::Building {
                let cause =
                    "the build was interrupted by a restart of the server; its finished steps are cached";
                self.conclude(&build, Some(stopped(cause))).await;
            }
            lock(&self.0.builds).insert(build.id.clone(), Arc::new(build));
        }
        self.forget_oldest();
    }
}
