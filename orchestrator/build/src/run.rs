//! Carrying out a plan.
//!
//! A step that changes files is cached under a hash of the disk's layers and of all else that it is given.
//! A guest is booted at the first step that is not cached, and serves the following ones.

mod compose;
mod downloads;
mod exec;
mod files;
mod state;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use aenv_catalog::Kind;
use aenv_image::{DiskSize, RunConfig};
use aenv_sandbox::{BuildVm, Level, NewTemplate};
use aenv_store::{Stack, stack_size};
use aenv_types::{Egress, GuestSetup, RecordingMode, Startup};
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Incoming;
use tokio::sync::OwnedMutexGuard;

use self::state::{State, layer_ids};
use crate::build::{Build, Failure};
use crate::images::{DEFAULT_SPARE_BYTES, setup_of};
use crate::plan::{Action, Base, Dialect, MAX_STEPS, Plan, Stage, Step};
use crate::{Builder, Result, invalid};

/// Of all the ONBUILD triggers that one build runs.
const MAX_TRIGGER_BYTES: usize = 1 << 20;

/// A value for `target`, which leaves out those that are empty.
fn flag(is_set: bool) -> &'static str {
    if is_set { "1" } else { "" }
}

fn target(route: &str, query: &[(&str, &str)]) -> String {
    let query = query.iter().filter(|(_, value)| !value.is_empty());
    format!("{route}?{}", form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish())
}

async fn call(vm: &BuildVm, method: &str, target: &str) -> Result<Incoming> {
    vm.call(method, target, Empty::new()).await.map_err(invalid)
}

pub(crate) struct Run<'a> {
    builder: &'a Builder,
    build: &'a Build,
    plan: &'a Plan,
    /// What each earlier stage came to; nothing, if the last does not need it.
    stages: Vec<State>,
    state: State,
    /// Its disk is `state`'s.
    vm: Option<BuildVm>,
    /// By its key, the layers of each cache as this build last left it.
    caches: BTreeMap<String, String>,
    is_forced: bool,
    /// Of all its guests, since files pass between stages.
    egress: Egress,
}

/// A stage that the last one needs.
struct Needed {
    /// With the steps that its base's triggers add.
    stage: Stage,
    /// How it starts, unless that is as an earlier stage ends.
    start: Option<State>,
}

/// A step that is not cached, and that no other build is running.
struct Due {
    key: String,
    vm: BuildVm,
    _turn: OwnedMutexGuard<()>,
}

impl<'a> Run<'a> {
    pub async fn all(builder: &'a Builder, build: &'a Build, plan: &'a Plan) -> Result<(), Failure> {
        let (stages, state, caches, egress) = Default::default();
        // A step from the cache would record nothing.
        let is_recorded =
            plan.recording.as_ref().is_some_and(|recording| recording.mode == RecordingMode::Record);
        let is_forced = plan.is_forced || is_recorded;
        let mut run = Run { builder, build, plan, stages, state, vm: None, caches, is_forced, egress };
        let mut needed = run.needed_stages().await?;
        run.egress =
            Egress::strictest(needed.values().filter_map(|needed| Some(&needed.start.as_ref()?.egress)));
        let (total, mut number) = (needed.values().map(|needed| needed.stage.steps.len()).sum::<usize>(), 0);
        for place in 0..plan.stages.len() {
            let Some(Needed { stage, start }) = needed.remove(&place) else {
                run.stages.push(State::default());
                continue;
            };
            build.log(Level::Info, &stage.label);
            run.begin(&stage.base, start)
                .await
                .map_err(|error| Failure::new("base", &stage.label, &error))?;
            for step in &stage.steps {
                number += 1;
                build.log(Level::Info, &format!("[{number}/{total}] {}", step.label));
                let place = format!("step {number}, {}", step.label);
                run.step(step).await.map_err(|error| Failure::new(&number.to_string(), &place, &error))?;
            }
            run.stages.push(run.state.clone());
        }
        if let Some(project) = &plan.compose {
            run.compose(project).await?;
        }
        run.finalize().await.map_err(|error| Failure::new("finalize", "starting the template", &error))
    }

    /// By their places. Their images are pulled first, since an image's triggers may name more stages.
    async fn needed_stages(&self) -> Result<BTreeMap<usize, Needed>, Failure> {
        let (mut needed, mut pending) = (BTreeMap::new(), BTreeSet::from([self.plan.stages.len() - 1]));
        let mut all_triggers = Vec::new();
        while let Some(place) = pending.pop_last() {
            let found = self.look_up(place, &mut all_triggers).await;
            let found =
                found.map_err(|error| Failure::new("base", &self.plan.stages[place].label, &error))?;
            pending.extend(found.stage.earlier_stages());
            needed.insert(place, found);
        }
        Ok(needed)
    }

    async fn look_up(&self, place: usize, all_triggers: &mut Vec<String>) -> Result<Needed> {
        let mut stage = self.plan.stages[place].clone();
        let (start, triggers) = match &stage.base {
            Base::Stage(earlier) => {
                let actions = self.plan.stages[*earlier].steps.iter().map(|step| &step.action);
                let trigger = |action: &Action| {
                    if let Action::OnBuild(text) = action { Some(text.clone()) } else { None }
                };
                (None, Vec::from_iter(actions.filter_map(trigger)))
            }
            base => {
                self.build.log(Level::Info, &format!("loading the base of {}", stage.label));
                let start = self.load(base, self.disk_size()).await?;
                let triggers = start.config.on_build.clone();
                (Some(start), triggers)
            }
        };
        if let Some(scope) = &self.plan.scope {
            all_triggers.extend_from_slice(&triggers);
            if all_triggers.len() > MAX_STEPS
                || all_triggers.iter().map(String::len).sum::<usize>() > MAX_TRIGGER_BYTES
            {
                let mebibytes = MAX_TRIGGER_BYTES >> 20;
                return Err(invalid(format!(
                    "a build runs at most {MAX_STEPS} ONBUILD triggers, of {mebibytes} MiB in all"
                )));
            }
            stage.steps.splice(..0, scope.triggered(&triggers, place).map_err(invalid)?);
        }
        Ok(Needed { stage, start })
    }

    /// The policy of its guests.
    fn egress(&self) -> Egress {
        Egress {
            recording: self.plan.recording.clone().or(self.egress.recording.clone()),
            ..self.egress.clone()
        }
    }

    fn disk_size(&self) -> DiskSize {
        let wanted = &self.build.wanted;
        let spare = DEFAULT_SPARE_BYTES.min(self.builder.0.config.max_disk_bytes).max(wanted.min_free_bytes);
        wanted.disk_bytes.map_or(DiskSize::Spare(spare), DiskSize::Exactly)
    }

    /// Takes a line that a command printed.
    fn output(&self, line: &str) {
        self.build.output(&self.plan.secrets.masked(line));
    }

    async fn load(&self, base: &Base, size: DiskSize) -> Result<State> {
        let node = &self.builder.0.node;
        match base {
            Base::Stage(place) => Ok(self.stages[*place].child()),
            Base::Template(name) => {
                let entry = node.snapshots().find(name).await?;
                let GuestSetup { default_user, default_workdir, init, .. } = entry.record.guest.clone();
                let env = node.snapshots().template_env(&entry.record);
                let mut setup = GuestSetup { env, default_user, default_workdir, init, ..Default::default() };
                let (startup, config) = match entry.record.kind.clone() {
                    Kind::Template { startup, config, .. } => (startup, config.map(|config| *config)),
                    _ => Default::default(),
                };
                let (user, working_dir) = (setup.default_user.clone(), setup.default_workdir.clone());
                let config = config.unwrap_or(RunConfig { user, working_dir, ..Default::default() });
                if self.plan.dialect == Dialect::Docker && setup.default_user.is_none() {
                    (setup.default_user, setup.default_workdir) = (Some("root".into()), Some("/".into()));
                }
                let mut state = State::new(node.disk_of(&entry).await?, setup, config);
                (state.startup, state.egress) = (startup, entry.record.egress.clone());
                Ok(state)
            }
            Base::Image(name) => {
                let account = self.plan.account.clone().filter(|_| self.plan.stages[0].base == *base);
                let image = self.builder.pull(name, account, size, &|line| self.build.output(line)).await?;
                let mut state = State::new(image.disk, setup_of(&image.config), image.config);
                state.is_from_scratch = name == "scratch";
                Ok(state)
            }
        }
    }

    async fn begin(&mut self, base: &Base, start: Option<State>) -> Result<()> {
        let wanted = &self.build.wanted;
        self.state = match start {
            Some(start) => start,
            None => self.load(base, self.disk_size()).await?,
        };
        // The guest of the stage before serves this one too, if it goes on from there.
        if self.stages.last().is_none_or(|last| layer_ids(&last.disk) != layer_ids(&self.state.disk)) {
            self.vm = None;
        }
        if self.plan.scope.is_some() {
            self.state.config.on_build.clear();
        }
        if let Some(bytes) = wanted.disk_bytes {
            self.enlarge(bytes).await?;
        }
        if self.plan.dialect == Dialect::E2b && matches!(base, Base::Image(_)) {
            (self.state.setup.default_user, self.state.setup.default_workdir) = (Some("user".into()), None);
            (self.state.config.user, self.state.config.working_dir) = (Some("user".into()), None);
            self.ask(&[target("/build/account", &[("name", "user"), ("open", "1")])]).await?;
        }
        if matches!(base, Base::Image(_)) { Ok(()) } else { self.ensure_free().await }
    }

    /// Cached, since the keys of the following steps name its layer.
    async fn enlarge(&mut self, bytes: u64) -> Result<()> {
        if bytes != stack_size(&self.state.disk) {
            let (key, disk) =
                (self.state.hasher().add(format!("grow {bytes}")).hex(), self.state.disk.clone());
            self.state.disk = self
                .builder
                .make_once(&key, GuestSetup::default(), move |builder| builder.enlarged(disk, bytes))
                .await?;
            self.vm = None;
        }
        Ok(())
    }

    async fn ensure_free(&mut self) -> Result<()> {
        let wanted = self.build.wanted.min_free_bytes;
        if wanted == 0 {
            return Ok(());
        }
        let vm = self.take_bench().await?;
        let metrics = Limited::new(call(&vm, "GET", "/metrics").await?, 1 << 16).collect().await;
        let metrics = metrics.ok().and_then(|json| serde_json::from_slice(&json.to_bytes()).ok());
        let metrics: serde_json::Value =
            metrics.ok_or_else(|| invalid("the guest does not say how full its disk is"))?;
        let [total, used] = ["disk_total", "disk_used"].map(|name| metrics[name].as_u64().unwrap_or(0));
        self.vm = Some(vm);
        // The file system's own tables take some of what is added.
        let lacking = wanted.saturating_sub(total.saturating_sub(used));
        self.enlarge(stack_size(&self.state.disk) + (lacking + lacking / 16).next_multiple_of(128 << 20))
            .await
    }

    async fn take_bench(&mut self) -> Result<BuildVm> {
        self.take_bench_with(Vec::new()).await
    }

    /// A guest is booted anew if it lacks a drive with one of these names.
    async fn take_bench_with(&mut self, drives: Vec<(String, Stack)>) -> Result<BuildVm> {
        match self.vm.take().filter(|vm| drives.iter().all(|(name, _)| vm.path_of(name).is_ok())) {
            Some(vm) => Ok(vm),
            None => Ok(self
                .builder
                .0
                .node
                .build_vm(self.state.disk.clone(), drives, self.build.size, &self.egress())
                .await?),
        }
    }

    /// Takes a step from the cache, or else waits until no other build is running it.
    async fn turn_unless_cached(&mut self, key: &str) -> Option<OwnedMutexGuard<()>> {
        let turn = self.builder.turn(key).await;
        if !self.is_forced
            && let Some(disk) = self.builder.cached(key).await
        {
            self.build.log(Level::Info, "cached");
            (self.state.disk, self.vm) = (disk, None);
            return None;
        }
        Some(turn)
    }

    /// Takes a step from the cache, or else gives what it takes to run it.
    async fn due(&mut self, key: String) -> Result<Option<Due>> {
        self.due_with(key, Vec::new()).await
    }

    async fn due_with(&mut self, key: String, drives: Vec<(String, Stack)>) -> Result<Option<Due>> {
        let Some(_turn) = self.turn_unless_cached(&key).await else { return Ok(None) };
        Ok(Some(Due { key, vm: self.take_bench_with(drives).await?, _turn }))
    }

    /// What a step left running is ended, or the next would depend on whether this one was cached.
    async fn done(&mut self, mut due: Due) -> Result<()> {
        drop(call(&due.vm, "POST", "/build/settle").await?);
        self.state.disk = due.vm.disk().await?;
        self.builder.0.node.cache_disk(due.key, self.state.disk.clone(), GuestSetup::default()).await?;
        self.vm = Some(due.vm);
        Ok(())
    }

    /// A step that is only requests to the daemon.
    async fn ask(&mut self, targets: &[String]) -> Result<()> {
        let key = self.state.hasher().add(targets.join(" ")).hex();
        let Some(due) = self.due(key).await? else { return Ok(()) };
        for target in targets {
            drop(call(&due.vm, "POST", target).await?);
        }
        self.done(due).await
    }

    async fn step(&mut self, step: &Step) -> Result<()> {
        // Many steps wait for nothing, and must not keep the thread or outrun the build's timeout.
        tokio::task::yield_now().await;
        self.is_forced |= step.is_forced;
        self.state.budget = Arc::default();
        self.state.configure(self.plan.dialect, &step.action)?;
        let (state, is_e2b) = (&self.state, self.plan.dialect == Dialect::E2b);
        // With no files to copy, only the directory is made.
        let make = |path: &str, owner| {
            target("/build/copy", &[("path", path), ("owner", owner), ("e2b", flag(is_e2b))])
        };
        let requests = match &step.action {
            Action::Run(exec) => return self.run(exec).await,
            Action::Copy(copy) => return self.copy(copy).await,
            Action::Workdir(_) => {
                let owner = if state.user().is_empty() { "-" } else { state.user() };
                vec![make(&state.absolute("."), owner)]
            }
            Action::Volume(paths) => {
                state.expand_all(paths)?.iter().map(|path| make(&format!("/{path}"), "")).collect()
            }
            Action::User(_) if is_e2b && state.user() != "root" => {
                vec![target("/build/account", &[("name", state.user())])]
            }
            _ => return Ok(()),
        };
        self.ask(&requests).await
    }

    /// The template is booted afresh, so that its memory holds nothing of the build's.
    async fn finalize(mut self) -> Result<()> {
        self.ensure_free().await?;
        let config = Some(Box::new(self.state.final_config()));
        let Run { builder, build, plan, state: State { disk, mut setup, startup, .. }, vm, egress, .. } =
            self;
        drop(vm);
        build.log(Level::Info, "starting the template, and capturing it");
        let (own, startup) =
            (plan.startup.clone(), if plan.starts_cmd { startup } else { Startup::default() });
        let mut startup = if own == Startup::default() {
            startup
        } else {
            Startup { command: own.command.or(startup.command), ..own }
        };
        plan.init.apply(&mut setup, &mut startup);
        // E2B's sandboxes run systemd, and templates that install Docker count on that to start it.
        startup.starts_docker = (startup.starts_docker || plan.dialect == Dialect::E2b)
            && startup.command.is_none()
            && setup.init.is_none()
            && plan.compose.is_none();
        let startup = if plan.compose.is_some() { crate::compose::after_services(startup) } else { startup };
        let kind =
            Kind::Template { build_id: build.id.clone(), started_at: build.created_at, startup, config };
        let (names, recording) = (build.names(), plan.recording.clone());
        let new = NewTemplate { kind, names, disk, size: build.size, guest: setup, egress, recording };
        Ok(builder.0.node.make_template(new, &|line| build.output(&plan.secrets.masked(line))).await?)
    }
}
