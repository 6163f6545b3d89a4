//! Carrying out a plan.
//!
//! A step that changes files is cached under a hash of the disk's layers and of all else that it is given.
//! A guest is booted at the first step that is not cached, and serves the following ones.

mod compose;
mod files;

use std::collections::BTreeMap;
use std::sync::Arc;

use aenv_image::{DiskSize, Hasher};
use aenv_sandbox::{GuestSetup, Kind, Level, NewTemplate, Startup, Workbench, check_variables};
use aenv_store::Stack;
use http_body_util::{BodyExt, Empty, Limited};
use hyper::body::Incoming;

use crate::build::{Build, Failure};
use crate::images::{DEFAULT_SPARE_BYTES, setup_of, size_of};
use crate::plan::{Action, Base, Command, Dialect, Origin, Plan, Step, in_login_shell, label};
use crate::word::{Budget, Word};
use crate::{Builder, Result, invalid};

const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// A stage, as far as it has come.
#[derive(Clone, Default)]
struct State {
    disk: Stack,
    setup: GuestSetup,
    arguments: BTreeMap<String, String>,
    shell: Option<Vec<String>>,
    entrypoint: Vec<String>,
    cmd: Vec<String>,
    startup: Startup,
    /// The present step's.
    budget: Arc<Budget>,
}

impl State {
    fn expand(&self, word: &Word) -> Result<String> {
        let value_of = |name: &str| {
            let set = self.setup.env.get(name).or(self.arguments.get(name)).cloned();
            set.or_else(|| (name == "PATH").then(|| DEFAULT_PATH.into()))
        };
        word.expand(&value_of, &self.budget).map_err(invalid)
    }

    fn argv(&self, dialect: Dialect, command: &Command) -> Vec<String> {
        match (command, dialect) {
            (Command::Argv(argv), _) => argv.clone(),
            (Command::Line(line), Dialect::E2b) => in_login_shell(line),
            (Command::Line(line), Dialect::Docker) => [
                self.shell.clone().unwrap_or_else(|| vec!["/bin/sh".into(), "-c".into()]),
                vec![line.clone()],
            ]
            .concat(),
        }
    }

    /// An image's own CMD is not started: it is mostly a shell or a prompt.
    fn start_by_command(&mut self) {
        self.startup.command =
            Some([&self.entrypoint[..], &self.cmd].concat()).filter(|argv| !argv.is_empty());
    }

    fn user(&self) -> &str {
        self.setup.default_user.as_deref().unwrap_or_default()
    }

    fn hasher(&self) -> Hasher {
        let mut hasher = Hasher::default();
        hasher.add("step 1").add(self.disk.iter().map(|layer| layer.id().to_string()).collect::<String>());
        hasher
    }
}

fn target(route: &str, query: &[(&str, &str)]) -> String {
    let query = query.iter().filter(|(_, value)| !value.is_empty());
    format!("{route}?{}", form_urlencoded::Serializer::new(String::new()).extend_pairs(query).finish())
}

async fn call(bench: &Workbench, method: &str, target: &str) -> Result<Incoming> {
    bench.call(method, target, Empty::new()).await.map_err(invalid)
}

pub(crate) struct Run<'a> {
    builder: &'a Builder,
    build: &'a Build,
    plan: &'a Plan,
    /// What each earlier stage came to; nothing, if the last does not need it.
    stages: Vec<State>,
    state: State,
    /// Its disk is `state`'s.
    bench: Option<Workbench>,
    is_forced: bool,
}

/// A step that is not cached, and that no other build is running.
struct Due {
    key: String,
    bench: Workbench,
    _turn: tokio::sync::OwnedMutexGuard<()>,
}

impl<'a> Run<'a> {
    pub async fn all(builder: &'a Builder, build: &'a Build, plan: &'a Plan) -> Result<(), Failure> {
        let (stages, state) = Default::default();
        let mut run = Run { builder, build, plan, stages, state, bench: None, is_forced: plan.is_forced };
        let needed = needed_stages(plan);
        let steps = || {
            plan.stages
                .iter()
                .zip(&needed)
                .filter(|(_, is_needed)| **is_needed)
                .flat_map(|(stage, _)| &stage.steps)
        };
        let (total, mut number) = (steps().count(), 0);
        for (stage, is_needed) in plan.stages.iter().zip(&needed) {
            if *is_needed {
                build.log(Level::Info, &stage.label);
                run.begin(&stage.base).await.map_err(|error| Failure::new("base", &stage.label, &error))?;
                for step in &stage.steps {
                    number += 1;
                    build.log(Level::Info, &format!("[{number}/{total}] {}", step.label));
                    let place = format!("step {number}, {}", step.label);
                    run.step(step)
                        .await
                        .map_err(|error| Failure::new(&number.to_string(), &place, &error))?;
                }
            }
            run.stages.push(run.state.clone());
        }
        if let Some(project) = &plan.compose {
            run.compose(project).await?;
        }
        run.finalize().await.map_err(|error| Failure::new("finalize", "starting the template", &error))
    }

    async fn load(&self, base: &Base, size: DiskSize) -> Result<State> {
        let node = &self.builder.0.node;
        match base {
            Base::Stage(place) => Ok(State { arguments: BTreeMap::new(), ..self.stages[*place].clone() }),
            Base::Template(name) => {
                let entry = node.catalog().find(name).await?;
                let GuestSetup { env, default_user, default_workdir, init, .. } = entry.record.guest.clone();
                let mut setup = GuestSetup { env, default_user, default_workdir, init, ..Default::default() };
                if self.plan.dialect == Dialect::Docker && setup.default_user.is_none() {
                    (setup.default_user, setup.default_workdir) = (Some("root".into()), Some("/".into()));
                }
                let startup = if let Kind::Template { startup, .. } = &entry.record.kind {
                    startup.clone()
                } else {
                    Startup::default()
                };
                Ok(State { disk: node.disk_of(&entry).await?, setup, startup, ..Default::default() })
            }
            Base::Image(name) => {
                let account = self
                    .plan
                    .account
                    .clone()
                    .filter(|_| self.stages.is_empty() && self.plan.stages[0].base == *base);
                let image = self.builder.pull(name, account, size, &|line| self.build.output(line)).await?;
                let (setup, entrypoint) =
                    (setup_of(&image.config), image.config.entrypoint.unwrap_or_default());
                Ok(State {
                    disk: image.disk,
                    setup,
                    entrypoint,
                    shell: image.config.shell,
                    ..Default::default()
                })
            }
        }
    }

    async fn begin(&mut self, base: &Base) -> Result<()> {
        let wanted = &self.build.wanted;
        let spare = DEFAULT_SPARE_BYTES.min(self.builder.0.config.max_disk_bytes).max(wanted.min_free_bytes);
        self.bench = None;
        self.state =
            self.load(base, wanted.disk_bytes.map_or(DiskSize::Spare(spare), DiskSize::Exactly)).await?;
        if let Some(bytes) = wanted.disk_bytes {
            self.enlarge(bytes).await?;
        }
        if self.plan.dialect == Dialect::E2b && matches!(base, Base::Image(_)) {
            (self.state.setup.default_user, self.state.setup.default_workdir) = (Some("user".into()), None);
            self.ask(&target("/build/account", &[("name", "user"), ("open", "1")])).await?;
        }
        if matches!(base, Base::Image(_)) { Ok(()) } else { self.ensure_free().await }
    }

    /// Cached, since the keys of the following steps name its layer.
    async fn enlarge(&mut self, bytes: u64) -> Result<()> {
        if bytes != size_of(&self.state.disk) {
            let (key, disk) =
                (self.state.hasher().add(format!("grow {bytes}")).hex(), self.state.disk.clone());
            self.state.disk = self
                .builder
                .make_once(&key, GuestSetup::default(), move |builder| builder.enlarged(disk, bytes))
                .await?;
            self.bench = None;
        }
        Ok(())
    }

    async fn ensure_free(&mut self) -> Result<()> {
        let wanted = self.build.wanted.min_free_bytes;
        if wanted == 0 {
            return Ok(());
        }
        let bench = self.take_bench().await?;
        let metrics = Limited::new(call(&bench, "GET", "/metrics").await?, 1 << 16).collect().await;
        let metrics = metrics.ok().and_then(|json| serde_json::from_slice(&json.to_bytes()).ok());
        let metrics: serde_json::Value =
            metrics.ok_or_else(|| invalid("the guest does not say how full its disk is"))?;
        let [total, used] = ["disk_total", "disk_used"].map(|name| metrics[name].as_u64().unwrap_or(0));
        self.bench = Some(bench);
        // The file system's own tables take some of what is added.
        let lacking = wanted.saturating_sub(total.saturating_sub(used));
        self.enlarge(size_of(&self.state.disk) + (lacking + lacking / 16).next_multiple_of(128 << 20)).await
    }

    async fn take_bench(&mut self) -> Result<Workbench> {
        match self.bench.take() {
            Some(bench) => Ok(bench),
            None => Ok(self.builder.0.node.workbench(self.state.disk.clone(), self.build.size).await?),
        }
    }

    /// Takes a step from the cache, or else gives what it takes to run it.
    async fn due(&mut self, key: String) -> Result<Option<Due>> {
        let _turn = self.builder.turn(&key).await;
        if !self.is_forced
            && let Some(disk) = self.builder.cached(&key).await
        {
            self.build.log(Level::Info, "cached");
            (self.state.disk, self.bench) = (disk, None);
            return Ok(None);
        }
        Ok(Some(Due { key, bench: self.take_bench().await?, _turn }))
    }

    /// What a step left running is ended, or the next would depend on whether this one was cached.
    async fn done(&mut self, mut due: Due) -> Result<()> {
        drop(call(&due.bench, "POST", "/build/settle").await?);
        self.state.disk = due.bench.disk().await?;
        self.builder.0.node.cache_disk(due.key, self.state.disk.clone(), GuestSetup::default()).await?;
        self.bench = Some(due.bench);
        Ok(())
    }

    /// A step that is one request to the daemon.
    async fn ask(&mut self, target: &str) -> Result<()> {
        let Some(due) = self.due(self.state.hasher().add(target).hex()).await? else { return Ok(()) };
        drop(call(&due.bench, "POST", target).await?);
        self.done(due).await
    }

    async fn step(&mut self, step: &Step) -> Result<()> {
        // Many steps wait for nothing, and must not keep the thread or outrun the build's timeout.
        tokio::task::yield_now().await;
        self.is_forced |= step.is_forced;
        self.state.budget = Arc::default();
        let (state, dialect) = (&mut self.state, self.plan.dialect);
        match &step.action {
            Action::Run { command, user } => return self.run(command, user.clone()).await,
            Action::Copy(copy) => return self.copy(copy).await,
            Action::Env(pairs) => {
                let values = pairs.iter().map(|(name, value)| Ok((name.clone(), state.expand(value)?)));
                let values = values.collect::<Result<Vec<_>>>()?;
                state.setup.env.extend(values);
                check_variables(&state.setup.env).map_err(invalid)?;
            }
            Action::Arg(pairs) => {
                for (name, value) in pairs {
                    state.arguments.insert(name.clone(), state.expand(value)?);
                }
                check_variables(&state.arguments).map_err(invalid)?;
            }
            Action::Workdir(path) => {
                let path = std::path::Path::new(state.setup.default_workdir.as_deref().unwrap_or("/"))
                    .join(state.expand(path)?);
                let path = format!(
                    "/{}",
                    String::from_utf8_lossy(&aenv_image::clean_path(path.as_os_str().as_encoded_bytes()))
                );
                // No files are sent, so only the directory is made.
                let make =
                    target("/build/copy", &[("path", &path), ("username", state.user()), ("owner", "-")]);
                state.setup.default_workdir = Some(path);
                self.ask(&make).await?;
            }
            Action::User(name) => {
                state.setup.default_user = Some(state.expand(name)?);
                let make = target("/build/account", &[("name", state.user())]);
                if dialect == Dialect::E2b && state.user() != "root" {
                    self.ask(&make).await?;
                }
            }
            Action::Shell(shell) => state.shell = Some(shell.clone()),
            Action::Cmd(command) => {
                state.cmd = state.argv(dialect, command);
                state.start_by_command();
            }
            Action::Entrypoint(command) => {
                state.entrypoint = state.argv(dialect, command);
                state.start_by_command();
            }
            Action::Ignore => {}
        }
        Ok(())
    }

    async fn run(&mut self, command: &Command, user: Option<String>) -> Result<()> {
        let (argv, mut setup) = (self.state.argv(self.plan.dialect, command), self.state.setup.clone());
        setup.env = self.state.arguments.clone().into_iter().chain(setup.env).collect();
        setup.default_user = user.or(setup.default_user);
        let given = serde_json::json!([argv, setup.env, setup.default_user, setup.default_workdir]);
        let Some(due) = self.due(self.state.hasher().add(given.to_string()).hex()).await? else {
            return Ok(());
        };
        due.bench.run(&argv, &setup, &|line| self.build.output(line)).await.map_err(|error| {
            let shown = if let Command::Line(line) = command { label(line) } else { label(&argv.join(" ")) };
            invalid(format!("failed to run command '{shown}': command failed: {error}"))
        })?;
        self.done(due).await
    }

    /// The template is booted afresh, so that its memory holds nothing of the build's.
    async fn finalize(mut self) -> Result<()> {
        self.ensure_free().await?;
        let Run { builder, build, plan, state: State { disk, mut setup, startup, .. }, bench, .. } = self;
        drop(bench);
        build.log(Level::Info, "starting the template, and capturing it");
        let own = plan.startup.clone();
        let mut startup = if own == Startup::default() {
            startup
        } else {
            Startup { command: own.command.or(startup.command), ..own }
        };
        plan.init.apply(&mut setup, &mut startup);
        let startup = if plan.compose.is_some() { crate::compose::after_services(startup) } else { startup };
        let kind = Kind::Template { build_id: build.id.clone(), started_at: build.created_at, startup };
        let new = NewTemplate { kind, names: build.names(), disk, size: build.size, guest: setup };
        Ok(builder.0.node.make_template(new, &|line| build.output(line)).await?)
    }
}

fn needed_stages(plan: &Plan) -> Vec<bool> {
    let mut needed = vec![false; plan.stages.len()];
    for (place, stage) in plan.stages.iter().enumerate().rev() {
        needed[place] |= place + 1 == plan.stages.len();
        let copied = stage.steps.iter().filter_map(|step| match &step.action {
            Action::Copy(copy) if let Origin::Disk(base) = &copy.origin => Some(base),
            _ => None,
        });
        for base in copied.chain([&stage.base]) {
            if let Base::Stage(earlier) = base {
                needed[*earlier] |= needed[place];
            }
        }
    }
    needed
}
