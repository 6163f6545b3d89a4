//! COPY and ADD. Whatever is not in an upload is read by a guest, so the server reads no disk's files
//! and no URL on a build's behalf.

use std::sync::Arc;

use aenv_common::blocking;
use aenv_context::{Ignored, NO_CONTEXT, has_wildcards, split_at_wildcard};
use aenv_image::{Archive, DiskSize, Hasher, clean_path};
use aenv_sandbox::BuildVm;
use futures_util::TryStreamExt;
use http_body_util::BodyExt;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::state::State;
use super::{Run, call, flag, target};
use crate::copy::{Selection, Selections, split_at_pivot};
use crate::images::DEFAULT_SPARE_BYTES;
use crate::mode::Mode;
use crate::plan::{Base, Copy, Dialect, Origin};
use crate::remote::Remote;
use crate::word::Word;
use crate::{Result, invalid};

/// The name under which the disk that files are copied from is attached.
pub(super) fn drive_of(origin: &State) -> String {
    origin.hasher().hex()
}

/// Adds the files' names, modes and contents to a cache key.
pub(super) async fn hashed(selections: Selections, hasher: &mut Hasher) -> Result<Selections> {
    let (selections, hash) = blocking(move || {
        let mut hasher = Hasher::default();
        selections.all().iter().try_for_each(|selection| selection.hash(&mut hasher))?;
        Ok::<_, crate::Error>((selections, hasher.hex()))
    })
    .await?;
    hasher.add(hash);
    Ok(selections)
}

/// A COPY's flags and paths, with their variables filled in.
struct Order {
    sources: Vec<String>,
    /// It ends with a slash if it must be a directory.
    destination: String,
    owner: String,
    mode: Option<Mode>,
    excluded: Ignored,
    checksum: String,
}

impl Run<'_> {
    pub(super) async fn copy(&mut self, copy: &Copy) -> Result<()> {
        let mut hasher = self.state.hasher();
        let order = self.order(copy, &mut hasher)?;
        let mut origin = None;
        let (mut known, mut pinned) = (Selections::default(), None);
        match &copy.origin {
            Origin::Disk(base) => drop(hasher.add(drive_of(origin.insert(self.origin(base).await?)))),
            Origin::Upload(upload) => {
                let mut context = None;
                for source in &order.sources {
                    match copy.is_add.then(|| Remote::parse(source)).transpose().map_err(invalid)?.flatten() {
                        // What has a checksum cannot change, so it is not fetched to find the step cached.
                        Some(remote) if remote.is_pinned_by(&order.checksum) => pinned = Some(remote),
                        Some(remote) => {
                            known.add(self.download(&remote, copy, &order.checksum, &mut hasher).await?)?
                        }
                        None if !order.checksum.is_empty() => {
                            return Err(invalid("--checksum is for an address"));
                        }
                        None => {
                            let archive = match &context {
                                Some(archive) => archive,
                                None => context.insert(self.uploaded(upload).await?),
                            };
                            known.add(
                                hashed(self.choose(archive, source, copy, &order).await?, &mut hasher)
                                    .await?,
                            )?;
                        }
                    }
                }
            }
        }
        for (name, body) in &copy.inline {
            let (uploads, name, body) =
                (self.builder.0.uploads.clone(), name.clone(), self.state.expand(body)?);
            hasher.add(&name).add(&body);
            known.add([blocking(move || Selection::inline(&uploads, &name, &body)).await?])?;
        }
        let drives = Vec::from_iter(origin.as_ref().map(|origin| (drive_of(origin), origin.disk.clone())));
        let Some(due) = self.due_with(hasher.hex(), drives).await? else { return Ok(()) };

        if let Some(remote) = pinned {
            let files = self.download(&remote, copy, &order.checksum, &mut hasher).await?;
            self.put(&due.vm, files, copy, &order).await?;
        }
        if let Some(origin) = &origin {
            for source in &order.sources {
                let files = self.fetch_from(&due.vm, origin, source, copy.has_parents).await?;
                self.put(&due.vm, files.without(&order.excluded), copy, &order).await?;
            }
        }
        self.put(&due.vm, known, copy, &order).await?;
        self.done(due).await
    }

    /// Also adds all of it to the step's key.
    fn order(&self, copy: &Copy, hasher: &mut Hasher) -> Result<Order> {
        let state = &self.state;
        let optional =
            |word: &Option<Word>| word.as_ref().map_or(Ok(String::new()), |word| state.expand(word));
        let (mut owner, mode, checksum) =
            (optional(&copy.owner)?, optional(&copy.mode)?, optional(&copy.checksum)?);
        let (sources, patterns) = (state.expand_all(&copy.sources)?, state.expand_all(&copy.excluded)?);
        if !checksum.is_empty() && sources.len() != 1 {
            return Err(invalid("--checksum is for one source"));
        }
        let (given, is_e2b) = (state.expand(&copy.destination)?, self.plan.dialect == Dialect::E2b);
        let is_directory = matches!(given.rsplit('/').next(), Some("" | "." | ".."));
        // The guest knows where an account's home is, which is where E2B's paths start by default.
        let is_at_home = is_e2b && (given.starts_with('~') || state.setup.default_workdir.is_none());
        let mut destination = if is_at_home { given } else { state.absolute(&given) };
        destination.extend(is_directory.then_some('/'));
        if is_e2b && owner.is_empty() {
            owner = "-".into();
        }
        let Copy { has_parents, is_link, is_add, unpacks, keeps_git_dir, .. } = copy;
        let flags = serde_json::json!([
            is_e2b.then(|| state.user()),
            has_parents,
            is_link,
            is_add,
            unpacks,
            keeps_git_dir
        ]);
        hasher.add(
            serde_json::json!([sources, destination, owner, mode, patterns, checksum, flags]).to_string(),
        );
        let mut excluded = Ignored::default();
        patterns
            .iter()
            .try_for_each(|pattern| excluded.add(pattern))
            .map_err(|error| invalid(error.to_string()))?;
        let mode = (!mode.is_empty()).then(|| Mode::parse(&mode)).transpose().map_err(invalid)?;
        Ok(Order { sources, destination, owner, mode, excluded, checksum })
    }

    /// A stage, an image or a template to take files from.
    pub(super) async fn origin(&self, base: &Base) -> Result<State> {
        self.load(base, DiskSize::Spare(DEFAULT_SPARE_BYTES)).await
    }

    pub(super) async fn uploaded(&self, hash: &str) -> Result<Arc<Archive>> {
        if hash.is_empty() {
            return Err(invalid(NO_CONTEXT));
        }
        let (uploads, hash) = (self.builder.0.uploads.clone(), hash.to_owned());
        blocking(move || uploads.archive(&hash).map(Arc::new)).await
    }

    async fn choose(
        &self,
        archive: &Arc<Archive>,
        source: &str,
        copy: &Copy,
        order: &Order,
    ) -> Result<Selections> {
        let (archive, source, excluded) = (archive.clone(), source.to_owned(), order.excluded.clone());
        let (dialect, has_parents, unpacks) =
            (self.plan.dialect, copy.has_parents, copy.unpacks.unwrap_or(copy.is_add));
        blocking(move || {
            let chosen = match dialect {
                Dialect::E2b => Selection::uploaded(&archive, &source)?,
                Dialect::Docker if has_parents => Selection::with_parents(&archive, &source, false)?,
                Dialect::Docker => Selection::matching(&archive, &source, false)?,
            };
            Ok(chosen.without(&excluded).changed(|files| files.may_unpack = unpacks))
        })
        .await
    }

    async fn put(&self, vm: &BuildVm, selections: Selections, copy: &Copy, order: &Order) -> Result<()> {
        let is_e2b = self.plan.dialect == Dialect::E2b;
        for mut files in selections {
            let (uploads, archive, mut directory_mode) =
                (self.builder.0.uploads.clone(), files.clone(), String::new());
            // Docker leaves the modes in an archive as they are.
            if let Some(unpacked) = blocking(move || archive.unpacked(&uploads)).await? {
                files = unpacked;
            } else if let Some(mode) = &order.mode {
                files.change_modes(mode);
                if let (Mode::Octal(mode), false) = (mode, is_e2b) {
                    directory_mode = format!("{mode:o}");
                }
            }
            let query = [
                ("path", &*order.destination),
                ("username", if is_e2b { self.state.user() } else { "root" }),
                ("owner", &order.owner),
                ("mode", &directory_mode),
                ("single", flag(files.is_file)),
                ("e2b", flag(is_e2b)),
                // With `--chmod`, Docker copies as if there were no `--link`.
                ("link", flag(copy.is_link && order.mode.is_none())),
            ];
            files.send(vm, &target("/build/copy", &query)).await?;
        }
        Ok(())
    }

    /// What `source` means on a disk that is attached to `vm`.
    pub(super) async fn fetch_from(
        &self,
        vm: &BuildVm,
        origin: &State,
        source: &str,
        has_parents: bool,
    ) -> Result<Selections> {
        let files = self.fetch(vm, &vm.path_of(&drive_of(origin))?, source, has_parents).await?;
        let is_root = clean_path(source.as_bytes()).is_empty();
        Ok(if is_root { files.changed(|files| files.drop_boot_files(origin.is_from_scratch)) } else { files })
    }

    /// What `source` means if the guest's directory `root` is taken for `/`.
    pub(super) async fn fetch(
        &self,
        vm: &BuildVm,
        root: &str,
        source: &str,
        has_parents: bool,
    ) -> Result<Selections> {
        let (top, below) = if has_parents { split_at_pivot(source) } else { (source, "") };
        let top = String::from_utf8_lossy(&clean_path(top.as_bytes())).into_owned();
        let is_deep = !has_wildcards(&top) && !clean_path(below.as_bytes()).is_empty();
        let (path, pattern) = if is_deep { (&*top, below) } else { split_at_wildcard(&top) };
        let query = [("root", root), ("path", path), ("pattern", pattern), ("parents", flag(is_deep))];
        let body = call(vm, "GET", &target("/build/export", &query)).await?;
        let stream =
            SyncIoBridge::new(StreamReader::new(body.into_data_stream().map_err(std::io::Error::other)));
        let (uploads, source) = (self.builder.0.uploads.clone(), source.to_owned());
        let choose = if has_parents { Selection::with_parents } else { Selection::matching };
        blocking(move || choose(&Arc::new(uploads.scratch(stream)?), &source, true)).await
    }
}
