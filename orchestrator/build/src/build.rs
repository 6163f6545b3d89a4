//! One build: its state and its log, from when it is asked for until a while after it has ended.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use aenv_common::{describe, lock};
use aenv_sandbox::{Error, Level, LogEntry, Name, Size, SizeRequest, Time, new_id, now};

use crate::run::Run;
use crate::templates::{BuildInfo, uuid_of};
use crate::{Builder, Plan, Result, invalid};

/// How many builds that are not running are remembered.
const REMEMBERED: usize = 1000;
/// How many may run or wait to.
pub(crate) const MAX_STARTED: usize = 4096;
/// What commands print beyond this is left out of a log.
const MAX_OUTPUT_BYTES: usize = 2 << 20;
const QUOTED_LINES: usize = 10;
const LOG_PAGE: usize = 500;

/// How far a build has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    /// It has no plan yet.
    Waiting,
    /// It runs, or is queued.
    Building,
    /// Sandboxes can start from it.
    Ready,
    /// It has failed, and left nothing under its names.
    Error,
}

/// Why a build failed.
#[derive(Clone, Debug)]
pub struct Failure {
    /// `base`, `finalize`, or a step's number from 1.
    pub step: String,
    /// The step in words, the cause, and the last that was printed.
    pub message: String,
}

impl Failure {
    pub(crate) fn new(step: &str, place: &str, error: &crate::Error) -> Failure {
        Failure { step: step.into(), message: format!("{place}: {}", describe(error)) }
    }
}

/// What a client asks of a build before it says what to build.
#[derive(Clone, Default)]
pub struct NewBuild {
    /// The template's name, perhaps with a tag.
    pub name: String,
    /// More tags.
    pub tags: Vec<String>,
    /// Its sandboxes' size.
    pub size: SizeRequest,
    /// Their disk's.
    pub disk_bytes: Option<u64>,
    /// What the disk has to spare at least, before the steps and after them.
    pub min_free_bytes: u64,
}

struct Progress {
    status: Status,
    updated_at: Time,
    failure: Option<Failure>,
    log: Vec<LogEntry>,
    output_bytes: usize,
    /// The last lines that the present step printed.
    tail: VecDeque<String>,
}

/// One build.
pub struct Build {
    /// A UUID.
    pub id: String,
    /// Its template's name, which is also that template's ID.
    pub template: String,
    /// The tags that it gets if it succeeds.
    pub tags: Vec<String>,
    pub(crate) created_at: Time,
    pub(crate) size: Size,
    pub(crate) wanted: NewBuild,
    progress: Mutex<Progress>,
}

impl Build {
    /// Its status, why it failed, and a page of its log.
    pub fn report(&self, offset: usize) -> (Status, Option<Failure>, Vec<LogEntry>) {
        let progress = lock(&self.progress);
        (
            progress.status,
            progress.failure.clone(),
            progress.log.iter().skip(offset).take(LOG_PAGE).cloned().collect(),
        )
    }

    pub(crate) fn info(&self) -> BuildInfo {
        let Progress { status, updated_at, .. } = *lock(&self.progress);
        let (id, created_at, size) = (self.id.clone(), self.created_at, self.size);
        let tags = self.tags.iter().map(|tag| (tag.clone(), created_at)).collect();
        BuildInfo {
            id,
            status,
            created_at,
            updated_at,
            size,
            disk_bytes: self.wanted.disk_bytes.unwrap_or(0),
            tags,
        }
    }

    pub(crate) fn names(&self) -> Vec<Name> {
        let tags = [&self.id].into_iter().chain(&self.tags);
        tags.filter_map(|tag| Name::parse(&format!("{}:{tag}", self.template)).ok()).collect()
    }

    pub(crate) fn log(&self, level: Level, message: &str) {
        let mut progress = lock(&self.progress);
        progress.tail.clear();
        progress.log.push(LogEntry { time: now(), level, message: message.into() });
    }

    pub(crate) fn output(&self, line: &str) {
        let mut progress = lock(&self.progress);
        if progress.tail.len() == QUOTED_LINES {
            progress.tail.pop_front();
        }
        progress.tail.push_back(line.into());
        if progress.output_bytes < MAX_OUTPUT_BYTES {
            progress.output_bytes += line.len() + size_of::<LogEntry>();
            let is_last = progress.output_bytes >= MAX_OUTPUT_BYTES;
            let (level, line) = if is_last {
                (Level::Warn, "the log is full: only steps are shown from here on")
            } else {
                (Level::Info, line)
            };
            progress.log.push(LogEntry { time: now(), level, message: format!("  {line}") });
        }
    }

    fn end(&self, mut failure: Option<Failure>) {
        let mut progress = lock(&self.progress);
        if let Some(Failure { message, .. }) = &mut failure {
            progress.log.push(LogEntry { time: now(), level: Level::Error, message: message.clone() });
            progress.tail.drain(..).for_each(|line| message.extend(["\n  ", &line]));
        }
        progress.status = if failure.is_some() { Status::Error } else { Status::Ready };
        (progress.failure, progress.updated_at) = (failure, now());
    }
}

impl Builder {
    /// Takes note of a build, to which files can then be uploaded.
    pub fn register(&self, wanted: NewBuild) -> Result<Arc<Build>> {
        let name = Name::parse(&wanted.name)?;
        if name.stem == "base" || self.0.node.catalog().get(&name.stem).is_some() {
            return Err(Error::Conflict(format!(
                "'{}' is taken by the node's own template or by an ID",
                name.stem
            ))
            .into());
        }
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
        let (log, tail, created_at) = (Vec::new(), VecDeque::new(), now());
        let progress = Progress {
            status: Status::Waiting,
            updated_at: created_at,
            failure: None,
            log,
            output_bytes: 0,
            tail,
        };
        let (id, size) = (uuid_of(&new_id()), self.0.node.size_for(wanted.size)?);
        let build = Arc::new(Build {
            id,
            template: name.stem,
            tags,
            created_at,
            size,
            wanted,
            progress: Mutex::new(progress),
        });

        let mut builds = lock(&self.0.builds);
        let idle = Vec::from_iter(builds.values().filter_map(|build| {
            let Progress { status, updated_at, .. } = *lock(&build.progress);
            (status != Status::Building).then_some((updated_at, &build.id))
        }));
        if let Some((_, oldest)) = idle.iter().min().filter(|_| idle.len() >= REMEMBERED) {
            let oldest = oldest.to_string();
            builds.remove(&oldest);
        }
        builds.insert(build.id.clone(), build.clone());
        Ok(build)
    }

    /// A build that this server has been asked for, while it remembers.
    pub fn build(&self, template: &str, id: &str) -> Option<Arc<Build>> {
        let stem = Name::parse(template).ok()?.stem;
        lock(&self.0.builds).get(&id.to_ascii_lowercase()).filter(|build| build.template == stem).cloned()
    }

    /// Runs a build in the background.
    pub fn start(&self, build: Arc<Build>, plan: Plan) -> Result<()> {
        let too_many = |_| Error::Busy(format!("the node has its limit of {MAX_STARTED} builds under way"));
        let place = self.0.started.clone().try_acquire_owned().map_err(too_many)?;
        match &mut lock(&build.progress).status {
            status @ Status::Waiting => *status = Status::Building,
            _ => return Err(Error::Conflict(format!("build {} has been started already", build.id)).into()),
        }
        let (this, running) = (self.clone(), build.clone());
        let work = tokio::spawn(async move {
            if this.0.running.available_permits() == 0 {
                running.log(Level::Info, "waiting for other builds to end");
            }
            let (_permit, timeout) = (this.0.running.acquire().await, this.0.config.timeout);
            tokio::time::timeout(timeout, Run::all(&this, &running, &plan)).await.unwrap_or_else(|_| {
                Err(Failure::new(
                    "finalize",
                    "the build",
                    &invalid(format!("it took over {} s", timeout.as_secs())),
                ))
            })
        });
        tokio::spawn(async move {
            let crashed = |_| Err(Failure::new("finalize", "the build", &invalid("the server failed")));
            build.end(work.await.unwrap_or_else(crashed).err());
            drop(place);
        });
        Ok(())
    }
}
