//! COPY and ADD. Whatever is not in an upload is fetched by a guest, so the server reads no disk's files
//! and no URL on a build's behalf.

use std::sync::Arc;

use aenv_image::{Archive, DiskSize};
use aenv_sandbox::{Workbench, blocking};
use futures_util::TryStreamExt;
use http_body_util::BodyExt;
use tokio_util::io::{StreamReader, SyncIoBridge};

use super::{Run, call, target};
use crate::copy::{Selection, Selections};
use crate::images::DEFAULT_SPARE_BYTES;
use crate::plan::{Base, Copy, Dialect, Origin};
use crate::{Result, invalid};

/// Takes a URL, a file's name and a SHA-256, which may be empty.
const DOWNLOAD: &str = r#"rm -rf /added && mkdir /added && cd /added &&
    curl -fsSL --retry 3 --proto =http,https -o "./$1" "$0" && chmod 600 "./$1" &&
    { [ -z "$2" ] || echo "$2  ./$1" | sha256sum -c; }"#;

impl Run<'_> {
    pub(super) async fn copy(&mut self, copy: &Copy) -> Result<()> {
        let state = &self.state;
        let optional = |word: &Option<_>| word.as_ref().map_or(Ok(String::new()), |word| state.expand(word));
        let (mut owner, mode, checksum) =
            (optional(&copy.owner)?, optional(&copy.mode)?, optional(&copy.checksum)?);
        if !mode.is_empty() && !u16::from_str_radix(&mode, 8).is_ok_and(|mode| mode <= 0o7777) {
            return Err(invalid(format!("{mode:?} is not an octal mode")));
        }
        let mut user = "root".to_owned();
        match self.plan.dialect {
            Dialect::E2b => {
                (user, owner) = (state.user().into(), if owner.is_empty() { "-".into() } else { owner })
            }
            Dialect::Docker if owner.parse::<u32>().is_ok() => owner = format!("{owner}:{owner}"),
            Dialect::Docker => {}
        }
        let mut path = state.expand(&copy.destination)?;
        if let Some(workdir) = state.setup.default_workdir.as_ref().filter(|_| !path.starts_with(['/', '~']))
        {
            path = format!("{workdir}/{path}");
        }
        let sources = copy.sources.iter().map(|source| state.expand(source)).collect::<Result<Vec<_>>>()?;
        let is_url = |source: &String| {
            copy.is_add && ["http://", "https://"].iter().any(|scheme| source.starts_with(scheme))
        };
        let (urls, sources): (Vec<_>, Vec<_>) = sources.into_iter().partition(is_url);
        let inline = copy
            .inline
            .iter()
            .map(|(name, body)| Ok((name.clone(), state.expand(body)?)))
            .collect::<Result<Vec<_>>>()?;

        let mut hasher = state.hasher();
        hasher.add(
            serde_json::json!([path, user, owner, mode, checksum, urls, sources, copy.is_add]).to_string(),
        );
        let (mut hash, mut disk) = (None, None);
        match &copy.origin {
            Origin::Upload(upload) => hash = Some(upload.clone()),
            Origin::Disk(base) => {
                let origin = self.load(base, DiskSize::Spare(DEFAULT_SPARE_BYTES)).await?;
                hasher.add(origin.hasher().hex());
                disk = Some(origin.disk);
            }
        }
        let (uploads, dialect, named) = (self.builder.0.uploads.clone(), self.plan.dialect, sources.clone());
        let (mut selections, key) = blocking(move || {
            let mut selections = Selections::default();
            if let Some(hash) = hash.filter(|_| !named.is_empty()) {
                let archive = Arc::new(uploads.archive(&hash)?);
                for source in &named {
                    match dialect {
                        Dialect::E2b => selections.add([Selection::uploaded(&archive, source)])?,
                        Dialect::Docker => selections.add(Selection::matching(&archive, source, false)?)?,
                    }
                }
            }
            for (name, body) in inline {
                selections.add([Selection::inline(&uploads, &name, &body)?])?;
            }
            selections.all().iter().try_for_each(|selection| selection.hash(&mut hasher))?;
            Ok::<_, crate::Error>((selections, hasher.hex()))
        })
        .await?;
        let Some(due) = self.due(key).await? else { return Ok(()) };

        if copy.is_add {
            let uploads = self.builder.0.uploads.clone();
            selections = blocking(move || {
                let mut unpacked = Selections::default();
                selections
                    .into_iter()
                    .try_for_each(|files| unpacked.add([files.unpacked(&uploads)?]))
                    .map(|()| unpacked)
            })
            .await?;
        }
        if let Some(disk) = disk {
            let origin = self.builder.0.node.workbench(disk, self.build.size).await?;
            for source in &sources {
                selections.add(self.fetch(&origin, source).await?)?;
            }
        }
        if !urls.is_empty() {
            selections.add(self.download(&urls, checksum.trim_start_matches("sha256:")).await?)?;
        }
        let single = if matches!(selections.all(), [only] if only.is_file) { "1" } else { "" };
        let query =
            [("path", &*path), ("username", &user), ("owner", &owner), ("mode", &mode), ("single", single)];
        let route = target("/build/copy", &query);
        for selection in selections {
            selection.send(&due.bench, &route).await?;
        }
        self.done(due).await
    }

    async fn fetch(&self, origin: &Workbench, source: &str) -> Result<Selections> {
        let path = format!("/{}", String::from_utf8_lossy(&aenv_image::clean_path(source.as_bytes())));
        let body = call(origin, "GET", &target("/build/export", &[("path", &path)])).await?;
        let stream =
            SyncIoBridge::new(StreamReader::new(body.into_data_stream().map_err(std::io::Error::other)));
        let uploads = self.builder.0.uploads.clone();
        blocking(move || {
            let archive: Archive = uploads.scratch(stream)?;
            Selection::matching(&Arc::new(archive), &path, true)
        })
        .await
    }

    /// `base` has curl, and its guest may reach only what any sandbox may.
    async fn download(&self, urls: &[String], checksum: &str) -> Result<Selections> {
        let base = self.load(&Base::Template("base".into()), DiskSize::Spare(0)).await?;
        let (helper, mut selections) =
            (self.builder.0.node.workbench(base.disk, self.build.size).await?, Selections::default());
        for url in urls {
            let last = url.split(['?', '#']).next().and_then(|url| url.rsplit('/').next());
            let name = last.filter(|name| !["", ".", ".."].contains(name)).unwrap_or("download");
            let argv = ["/bin/sh", "-c", DOWNLOAD, url, name, checksum].map(Into::into);
            let outcome = helper.run(&argv, &base.setup, &|line| self.build.output(line)).await;
            outcome.map_err(|error| invalid(format!("cannot download {url}: {error}")))?;
            selections.add(self.fetch(&helper, "/added/*").await?)?;
        }
        Ok(selections)
    }
}
