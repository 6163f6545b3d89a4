//! One build: its state and its log, from when it is asked for until it is forgotten.
//!
//! Each change of state is saved, so the next server knows it. The plan is never saved, since it holds the
//! client's accounts and secrets. Nothing is synced: after a power cut the catalog alone says what was built.

use std::collections::VecDeque;
use std::fs;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use aenv_catalog::RecordDir;
use aenv_common::{describe, lock};
use aenv_sandbox::{Level, LogEntry};
use aenv_types::{Name, Size, SizeRequest, Time, new_id, now};
use serde::{Deserialize, Serialize};
use tokio_util::sync::CancellationToken;

use crate::Result;
use crate::build_log::{Log, MAX_MESSAGE_BYTES};
use crate::redact::without_accounts;
use aenv_image::Hasher;

const QUOTED_LINES: usize = 10;
const LOG_PAGE: usize = 500;
const LOG_EXTENSION: &str = "log";

/// How far a build has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    /// It has no plan yet.
    Waiting,
    /// It runs, or is queued.
    Building,
    /// Sandboxes can start from it.
    Ready,
    /// It has failed or was cancelled, and left nothing under its names.
    Error,
}

/// Why a build failed.
#[derive(Clone, Debug, Serialize, Deserialize)]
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

/// What is saved of a build. Fields are never removed or renamed, and a new one has a default.
#[derive(Serialize, Deserialize)]
struct Record {
    template: String,
    tags: Vec<String>,
    created_at: Time,
    updated_at: Time,
    size: Size,
    disk_bytes: Option<u64>,
    min_free_bytes: u64,
    status: Status,
    failure: Option<Failure>,
}

/// The directory with each build's record and log.
#[derive(Clone)]
pub(crate) struct BuildDir {
    path: PathBuf,
    records: RecordDir,
}

impl BuildDir {
    /// Opens the directory, and reads its builds. Blocks.
    pub fn open(path: PathBuf) -> Result<(BuildDir, Vec<Build>)> {
        let (dir, mut builds) = (BuildDir { records: RecordDir::open(path.clone())?, path }, Vec::new());
        for id in dir.records.keys()? {
            match dir.records.load(&id) {
                Ok(record) => builds.push(Build::from_record(&dir, id, record)),
                Err(error) => {
                    tracing::warn!("forgetting a build: {error}");
                    dir.records.remove(&id)?;
                }
            }
        }
        for path in fs::read_dir(&dir.path)?.flatten().map(|entry| entry.path()) {
            let id = path.file_stem().unwrap_or_default().to_string_lossy();
            if path.extension().is_some_and(|end| end == LOG_EXTENSION) && !dir.records.contains(&id) {
                fs::remove_file(&path)?;
            }
        }
        Ok((dir, builds))
    }
}

struct Progress {
    status: Status,
    updated_at: Time,
    failure: Option<Failure>,
    log: Log,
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
    /// Fires when a client cancels it.
    pub(crate) cancelled: CancellationToken,
    /// Fires once its status is final.
    pub(crate) ended: CancellationToken,
    records: RecordDir,
    progress: Mutex<Progress>,
}

impl Build {
    /// A build that waits for its plan.
    pub(crate) fn new(
        dir: &BuildDir,
        template: String,
        tags: Vec<String>,
        size: Size,
        wanted: NewBuild,
    ) -> Build {
        let created_at = now();
        let record = Record {
            template,
            tags,
            created_at,
            updated_at: created_at,
            size,
            disk_bytes: wanted.disk_bytes,
            min_free_bytes: wanted.min_free_bytes,
            status: Status::Waiting,
            failure: None,
        };
        let build = Build { wanted, ..Build::from_record(dir, uuid_of(&new_id()), record) };
        build.save(&lock(&build.progress));
        build
    }

    fn from_record(dir: &BuildDir, id: String, record: Record) -> Build {
        let Record { template, tags, created_at, updated_at, size, status, failure, .. } = record;
        let (disk_bytes, min_free_bytes) = (record.disk_bytes, record.min_free_bytes);
        let log = Log::new(dir.path.join(&id).with_extension(LOG_EXTENSION));
        let (tail, ended) = (VecDeque::new(), CancellationToken::new());
        if matches!(status, Status::Ready | Status::Error) {
            ended.cancel();
        }
        Build {
            id,
            template,
            tags,
            created_at,
            size,
            wanted: NewBuild { disk_bytes, min_free_bytes, ..NewBuild::default() },
            cancelled: CancellationToken::new(),
            ended,
            records: dir.records.clone(),
            progress: Mutex::new(Progress { status, updated_at, failure, log, tail }),
        }
    }

    /// A full disk does not fail a build here: only its status after a restart is at stake.
    fn save(&self, progress: &Progress) {
        let record = Record {
            template: self.template.clone(),
            tags: self.tags.clone(),
            created_at: self.created_at,
            updated_at: progress.updated_at,
            size: self.size,
            disk_bytes: self.wanted.disk_bytes,
            min_free_bytes: self.wanted.min_free_bytes,
            status: progress.status,
            failure: progress.failure.clone(),
        };
        if let Err(error) = self.records.save(&self.id, &record) {
            tracing::warn!("the status of build {} will not outlive the server: {error}", self.id);
        }
    }

    /// Deletes its record and its log.
    pub(crate) fn remove_files(&self) {
        let progress = lock(&self.progress);
        match self.records.remove(&self.id) {
            Ok(()) => progress.log.remove(),
            Err(error) => tracing::warn!("cannot forget build {}: {error}", self.id),
        }
    }

    /// Its status, why it failed, and a page of its log.
    pub async fn report(self: Arc<Self>, offset: usize) -> (Status, Option<Failure>, Vec<LogEntry>) {
        aenv_common::blocking(move || {
            let progress = lock(&self.progress);
            let page = progress.log.entries().iter().skip(offset).take(LOG_PAGE).cloned().collect();
            (progress.status, progress.failure.clone(), page)
        })
        .await
    }

    /// All of its log.
    pub async fn entries(self: Arc<Self>) -> Vec<LogEntry> {
        aenv_common::blocking(move || lock(&self.progress).log.entries().into_owned()).await
    }

    /// Its status, and when that last changed.
    pub(crate) fn status(&self) -> (Status, Time) {
        let Progress { status, updated_at, .. } = *lock(&self.progress);
        (status, updated_at)
    }

    pub(crate) fn info(&self) -> BuildInfo {
        let (status, updated_at) = self.status();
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

    /// The first is the one with its ID.
    pub(crate) fn names(&self) -> Vec<Name> {
        let tags = [&self.id].into_iter().chain(&self.tags);
        tags.filter_map(|tag| Name::parse(&format!("{}:{tag}", self.template)).ok()).collect()
    }

    pub(crate) fn log(&self, level: Level, message: &str) {
        let Progress { log, tail, .. } = &mut *lock(&self.progress);
        tail.clear();
        log.add(level, &without_accounts(message));
    }

    pub(crate) fn output(&self, line: &str) {
        let Progress { log, tail, .. } = &mut *lock(&self.progress);
        let line = without_accounts(line);
        log.add_output(&line);
        if tail.len() == QUOTED_LINES {
            tail.pop_front();
        }
        tail.push_back(line);
    }

    /// Goes from waiting to building. False if it was not waiting.
    pub(crate) fn begin(&self) -> bool {
        let mut progress = lock(&self.progress);
        let was_waiting = progress.status == Status::Waiting;
        if was_waiting {
            (progress.status, progress.updated_at) = (Status::Building, now());
            self.save(&progress);
        }
        was_waiting
    }

    /// Fails a build that has not been started. One that has is left alone.
    pub fn refuse(&self, cause: &str) {
        self.end(Status::Waiting, Some(Failure { step: "base".into(), message: cause.into() }));
    }

    /// Gives it its final status, if its present one is `from`.
    pub(crate) fn end(&self, from: Status, mut failure: Option<Failure>) {
        let progress = &mut *lock(&self.progress);
        if progress.status != from {
            return;
        }
        let tail = std::mem::take(&mut progress.tail);
        if let Some(Failure { message, .. }) = &mut failure {
            *message = without_accounts(message);
            message.truncate(message.floor_char_boundary(MAX_MESSAGE_BYTES));
        }
        progress.log.close(failure.as_ref().map(|failure| failure.message.as_str()));
        if let Some(Failure { message, .. }) = &mut failure {
            tail.iter().for_each(|line| message.extend(["\n  ", line]));
        }
        progress.status = if failure.is_some() { Status::Error } else { Status::Ready };
        (progress.failure, progress.updated_at) = (failure, now());
        self.save(progress);
        self.ended.cancel();
    }
}

/// One build of a template.
#[derive(Clone)]
pub struct BuildInfo {
    /// A UUID.
    pub id: String,
    /// How far it has come.
    pub status: Status,
    /// When it was asked for.
    pub created_at: Time,
    /// When it ended, if it has.
    pub updated_at: Time,
    /// Its sandboxes' size.
    pub size: Size,
    /// Their disk's.
    pub disk_bytes: u64,
    /// The tags that point at it, or will if it succeeds, each with when it was given.
    pub tags: Vec<(String, Time)>,
}

impl BuildInfo {
    /// Whether `tag` is among its tags.
    pub fn has_tag(&self, tag: &str) -> bool {
        self.tags.iter().any(|(own, _)| own == tag)
    }
}

/// A UUID that stands for `id`.
pub(crate) fn uuid_of(id: &str) -> String {
    let hex = Hasher::default().add(id).hex();
    format!("{}-{}-4{}-8{}-{}", &hex[..8], &hex[8..12], &hex[12..15], &hex[15..18], &hex[18..30])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn new_build(dir: &BuildDir) -> Build {
        let wanted = NewBuild { disk_bytes: Some(7), min_free_bytes: 8, ..NewBuild::default() };
        Build::new(dir, "app".into(), vec!["v1".into()], Size::new(1, 256).unwrap(), wanted)
    }

    fn reopened(dir: &BuildDir) -> Vec<Build> {
        BuildDir::open(dir.path.clone()).unwrap().1
    }

    #[tokio::test]
    async fn each_status_is_saved_with_the_log_and_without_accounts() {
        let directory = tempfile::tempdir().unwrap();
        let (dir, _) = BuildDir::open(directory.path().into()).unwrap();
        let build = new_build(&dir);
        let waiting = reopened(&dir).remove(0);
        assert_eq!(
            (&waiting.id, waiting.status(), waiting.names()),
            (&build.id, build.status(), build.names())
        );
        assert_eq!((waiting.wanted.disk_bytes, waiting.wanted.min_free_bytes), (Some(7), 8));

        assert!(build.begin() && !build.begin());
        build.refuse("a second request to start it");
        assert_eq!(reopened(&dir)[0].status().0, Status::Building);

        build.log(Level::Info, "RUN git clone https://me:hunter33@example.test/a");
        build.output("http://hunter@a");
        build.end(
            Status::Building,
            Some(Failure { step: "1".into(), message: "http://hunter@b failed".into() }),
        );
        let failed = reopened(&dir).remove(0);
        assert!(failed.ended.is_cancelled());
        let (status, failure, log) = Arc::new(failed).report(1).await;
        assert_eq!(
            (status, failure.unwrap().message.as_str()),
            (Status::Error, "http://***@b failed\n  http://***@a")
        );
        assert_eq!(
            Vec::from_iter(log.iter().map(|entry| &entry.message)),
            ["  http://***@a", "http://***@b failed"]
        );
        for file in fs::read_dir(&directory).unwrap() {
            assert!(!fs::read_to_string(file.unwrap().path()).unwrap().contains("hunter"));
        }

        build.remove_files();
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 0);
    }

    #[test]
    fn version_1_opens_and_what_a_power_cut_spoiled_is_cleared_away() {
        let directory = tempfile::tempdir().unwrap();
        let record = r#"{"version":1,"record":{"template":"app","tags":["default"],
            "created_at":"2026-01-01T00:00:00Z","updated_at":"2026-01-01T00:00:01Z",
            "size":{"vcpus":1,"memory_mib":256},"disk_bytes":null,"min_free_bytes":0,
            "status":"error","failure":{"step":"2","message":"it failed"}}}"#;
        for (name, text) in [("a.json", record), ("a.log", ""), ("b.json", ""), ("b.log", ""), ("c.log", "")]
        {
            fs::write(directory.path().join(name), text).unwrap();
        }
        let (_, builds) = BuildDir::open(directory.path().into()).unwrap();
        assert_eq!(
            Vec::from_iter(builds.iter().map(|build| (&*build.id, build.status().0))),
            [("a", Status::Error)]
        );
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 2);
    }
}
