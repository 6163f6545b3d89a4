//! RUN, with its mounts.
//!
//! What a step mounts is on drives beside the root disk, or in memory, so none of it can reach a layer. A
//! cache is such a drive, kept among the cached steps. Builds that use one at the same time each have a copy,
//! and the last to end leaves its own, unless they take turns with `sharing=locked`.

use std::collections::{BTreeMap, BTreeSet};

use aenv_common::blocking;
use aenv_guest_protocol::build::{Access, Mounted, Preparation};
use aenv_image::Hasher;
use aenv_sandbox::{BuildVm, Level};
use aenv_store::Stack;
use aenv_types::{GuestSetup, check_variables};
use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::Full;

use super::files::{drive_of, hashed};
use super::state::{State, layer_ids};
use super::{Due, Run, call, flag, target};
use crate::copy::{Selection, Selections};
use crate::mount::{Cache, Mounting};
use crate::plan::{Base, Command, Dialect, Exec, Origin, label};
use crate::{Result, invalid};

/// A cache whose layers hold more starts empty again.
const MAX_CACHE_BYTES: u64 = 8 << 30;
/// On a cache's drive.
const CACHE_DIRECTORY: &str = "/cache";
const SCRIPT_ACCESS: Access = Access { uid: 0, gid: 0, mode: 0o755 };

/// Files to mount, or to start a cache with.
enum Files {
    Uploaded(Selections),
    /// At this path.
    OnDisk(Box<State>, String),
}

/// What a step mounts at one path.
enum Source {
    Bind { files: Files, is_read_only: bool },
    Cache { key: String, seed: Option<Files>, access: Access, is_read_only: bool },
    InMemory(Mounted),
}

/// All that a step needs besides its command.
#[derive(Default)]
struct Needs {
    /// By their paths, so that an outer one comes first.
    mounts: BTreeMap<String, Source>,
    secret_variables: BTreeMap<String, String>,
    /// The keys of the caches that no other build may use meanwhile.
    locked: BTreeSet<String>,
}

impl Run<'_> {
    pub(super) async fn run(&mut self, exec: &Exec) -> Result<()> {
        let (argv, mut setup) = (self.state.argv(self.plan.dialect, &exec.command), self.state.setup.clone());
        setup.env = self.state.variables();
        setup.default_user = exec.user.clone().or(setup.default_user);
        let mut hasher = self.state.hasher();
        let given =
            (&argv, &setup.env, &setup.default_user, &setup.default_workdir, &exec.script, exec.is_offline);
        hasher.add(serde_json::json!(given).to_string());
        // What a step got from the internet on another day is not what the recording has, nor the reverse.
        if let Some(recording) = self.egress().recording {
            hasher.add(format!("recording {}", recording.name));
        }
        let Needs { mounts, secret_variables, locked } = self.needs(exec, &mut hasher).await?;
        let key = hasher.hex();
        let Some(_turn) = self.turn_unless_cached(&key).await else { return Ok(()) };

        let mut locks = Vec::new();
        for cache in &locked {
            locks.push(self.builder.turn(&format!("using {cache}")).await);
        }
        let caches = mounts.values().filter_map(|source| {
            if let Source::Cache { key, .. } = source { Some(key.clone()) } else { None }
        });
        let caches = BTreeSet::from_iter(caches);
        let (mut vm, mounts) = self.attach(&key, mounts).await?;
        let workdir = setup.default_workdir.clone().filter(|_| self.plan.dialect == Dialect::Docker);
        let preparation = serde_json::json!(Preparation { workdir, is_offline: exec.is_offline, mounts });
        drop(vm.call("POST", "/build/prepare", Full::from(preparation.to_string())).await.map_err(invalid)?);

        let proxies = self.plan.scope.iter().flat_map(|scope| scope.proxies());
        setup.env = proxies.chain(setup.env).chain(secret_variables).collect();
        let outcome = vm.run(&argv, &setup, &|line| self.output(line)).await;
        // What a failed step has downloaded is of use to the next try.
        let saved = self.save_caches(&mut vm, &caches).await;
        outcome.map_err(|error| {
            let shown =
                if let Command::Line(line) = &exec.command { label(line) } else { label(&argv.join(" ")) };
            invalid(format!("failed to run command '{shown}': command failed: {error}"))
        })?;
        saved?;
        self.done(Due { key, vm, _turn }).await
    }

    /// Also adds them to the step's key, but for what is in a cache or a secret.
    async fn needs(&self, exec: &Exec, hasher: &mut Hasher) -> Result<Needs> {
        let mut needs = Needs::default();
        let file = |contents: &[u8], access| {
            Source::InMemory(Mounted::File { base64: BASE64_STANDARD.encode(contents), access })
        };
        needs.mounts.extend(
            exec.script.iter().map(|(path, text)| (path.clone(), file(text.as_bytes(), SCRIPT_ACCESS))),
        );
        for mount in &exec.mounts {
            let (path, source) = match mount
                .understood(&|word| self.state.expand_or(word, &[]))
                .map_err(invalid)?
            {
                Mounting::Bind { target, origin, source, is_read_only } => {
                    let files =
                        self.files(&origin, &source, hasher.add(format!("bind {is_read_only}"))).await?;
                    (target, Source::Bind { files, is_read_only })
                }
                Mounting::Cache { target, cache: Cache { id, seed, access }, is_read_only, is_locked } => {
                    let mut identity = Hasher::default();
                    identity.add("cache mount 1").add(id).add(format!("{access:?}"));
                    let seed = match seed {
                        Some((origin, source)) => Some(self.files(&origin, &source, &mut identity).await?),
                        None => None,
                    };
                    let key = identity.hex();
                    hasher.add(format!("cache {key} {is_read_only}"));
                    needs.locked.extend(is_locked.then(|| key.clone()));
                    (target, Source::Cache { key, seed, access, is_read_only })
                }
                Mounting::Tmpfs { target, bytes, is_read_only } => {
                    hasher.add(format!("tmpfs {bytes} {is_read_only}"));
                    (target, Source::InMemory(Mounted::Tmpfs { bytes, is_read_only }))
                }
                Mounting::Secret { id, target, variable, access, is_required } => {
                    let secret = self.plan.secrets.get(&id);
                    hasher.add(format!("secret {id:?} {variable:?} {access:?} {}", secret.is_some()));
                    let Some(secret) = secret else {
                        if is_required {
                            return Err(invalid(format!(
                                "it needs the secret {id:.200?}, which was not given"
                            )));
                        }
                        continue;
                    };
                    if let Some(name) = variable {
                        let text = str::from_utf8(secret)
                            .map_err(|_| invalid(format!("the secret {id:.200?} is not text")))?;
                        needs.secret_variables.insert(name, text.into());
                        check_variables(&needs.secret_variables).map_err(invalid)?;
                    }
                    let Some(target) = target else { continue };
                    (target, file(secret, access))
                }
                Mounting::Nothing => continue,
            };
            let path = self.state.absolute(&path);
            if path == "/" {
                return Err(invalid("nothing can be mounted on /"));
            }
            hasher.add(&path);
            needs.mounts.insert(path, source);
        }
        Ok(needs)
    }

    async fn files(&self, origin: &Origin, source: &str, hasher: &mut Hasher) -> Result<Files> {
        Ok(match origin {
            Origin::Upload(hash) => {
                let (archive, source) = (self.uploaded(hash).await?, source.to_owned());
                let files = blocking(move || Selection::named(&archive, &source, false)).await?;
                Files::Uploaded(hashed(files, hasher).await?)
            }
            Origin::Disk(base) => {
                let origin = self.origin(base).await?;
                hasher.add(drive_of(&origin)).add(source);
                Files::OnDisk(Box::new(origin), source.into())
            }
        })
    }

    /// A guest that has every source on a drive, and what it is to mount. A drive whose name has the step's
    /// `key` in it serves no other step.
    async fn attach(
        &mut self,
        key: &str,
        mounts: BTreeMap<String, Source>,
    ) -> Result<(BuildVm, Vec<(String, Mounted)>)> {
        let drive_for = |path: &str, files: &Files, is_read_only: bool| match files {
            Files::Uploaded(_) => key.to_owned(),
            Files::OnDisk(origin, _) if is_read_only => drive_of(origin),
            Files::OnDisk(..) => format!("{key} {path}"),
        };
        let (mut drives, mut new_caches) = (BTreeMap::new(), BTreeSet::new());
        for (path, source) in &mounts {
            let (name, disk) = match source {
                Source::Bind { files: files @ Files::OnDisk(origin, _), is_read_only } => {
                    (drive_for(path, files, *is_read_only), Some(origin.disk.clone()))
                }
                Source::Bind { files, is_read_only } => (drive_for(path, files, *is_read_only), None),
                Source::Cache { key, seed, .. } => {
                    let cache = self.load_cache(key).await;
                    new_caches.extend(cache.is_none().then(|| key.clone()));
                    if let (None, Some(Files::OnDisk(origin, _))) = (&cache, seed) {
                        drives.insert(drive_of(origin), origin.disk.clone());
                    }
                    (key.clone(), cache)
                }
                Source::InMemory(_) => continue,
            };
            let disk = match disk {
                Some(disk) => disk,
                None => self.origin(&Base::named("scratch")).await?.disk,
            };
            drives.insert(name, disk);
        }
        let (vm, mut mounted) = (self.take_bench_with(Vec::from_iter(drives)).await?, Vec::new());
        for (number, (target, source)) in mounts.into_iter().enumerate() {
            let source = match source {
                Source::Bind { files, is_read_only } => {
                    let root = vm.path_of(&drive_for(&target, &files, is_read_only))?;
                    let path = match files {
                        Files::OnDisk(_, path) => path,
                        Files::Uploaded(files) => send(&vm, files, &format!("{root}/{number}"))
                            .await
                            .map(|()| number.to_string())?,
                    };
                    Mounted::Bind { root, path, is_read_only }
                }
                Source::Cache { key, seed, access, is_read_only } => {
                    let root = vm.path_of(&key)?;
                    if new_caches.remove(&key) {
                        self.start_cache(&vm, &format!("{root}{CACHE_DIRECTORY}/"), seed, access).await?;
                    }
                    Mounted::Bind { root, path: CACHE_DIRECTORY.into(), is_read_only }
                }
                Source::InMemory(source) => source,
            };
            mounted.push((target, source));
        }
        Ok((vm, mounted))
    }

    /// As in Docker, a build that ignores cached steps starts its caches empty too.
    async fn load_cache(&mut self, key: &str) -> Option<Stack> {
        let _turn = self.builder.turn(key).await;
        let is_fit = |disk: &Stack| {
            (!self.is_forced || self.caches.contains_key(key))
                && disk.iter().map(|layer| layer.data_bytes()).sum::<u64>() <= MAX_CACHE_BYTES
        };
        let cache = self.builder.cached(key).await.filter(is_fit);
        // The guest may still have the drive as this build last left it.
        if cache.is_none() || cache.as_ref().map(layer_ids).as_ref() != self.caches.get(key) {
            self.vm = None;
        }
        cache
    }

    async fn start_cache(&self, vm: &BuildVm, path: &str, seed: Option<Files>, access: Access) -> Result<()> {
        let (owner, mode) = (format!("{}:{}", access.uid, access.gid), format!("{:o}", access.mode));
        drop(
            call(vm, "POST", &target("/build/copy", &[("path", path), ("owner", &owner), ("mode", &mode)]))
                .await?,
        );
        let files = match seed {
            None => Selections::default(),
            Some(Files::Uploaded(files)) => files,
            Some(Files::OnDisk(origin, source)) => self.fetch_from(vm, &origin, &source, false).await?,
        };
        send(vm, files, path).await
    }

    async fn save_caches(&mut self, vm: &mut BuildVm, keys: &BTreeSet<String>) -> Result<()> {
        if keys.is_empty() {
            return Ok(());
        }
        drop(call(vm, "POST", "/build/settle").await?);
        for (key, disk) in vm.drives().await?.into_iter().filter(|(name, _)| keys.contains(name)) {
            let _turn = self.builder.turn(&key).await;
            self.caches.insert(key.clone(), layer_ids(&disk));
            if let Err(error) = self.builder.0.node.cache_disk(key, disk, GuestSetup::default()).await {
                self.build.log(Level::Warn, &format!("a cache could not be kept: {error}"));
            }
        }
        Ok(())
    }
}

async fn send(vm: &BuildVm, files: Selections, path: &str) -> Result<()> {
    for files in files {
        let route = target("/build/copy", &[("path", path), ("single", flag(files.is_file))]);
        files.send(vm, &route).await?;
    }
    Ok(())
}
