//! Templates as E2B sees them, worked out from the catalog and from the builds that are not in it.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use aenv_catalog::{Entry, Kind, SnapshotRecord};
use aenv_common::lock;
use aenv_types::{Name, Time, now};

use crate::build::{BuildInfo, uuid_of};
use crate::{Builder, Result, Status, invalid};

const MAX_TAGS: usize = 100;

/// A name and its builds.
pub struct Template {
    /// Its name, which is also its ID.
    pub name: String,
    /// Oldest first, and at least one.
    pub builds: Vec<BuildInfo>,
    /// How many sandboxes it has had since the server started, and when the last.
    pub spawns: Option<(u64, Time)>,
}

impl Template {
    /// Whether any build has succeeded, or still may.
    pub fn exists(&self) -> bool {
        self.builds.iter().any(|build| matches!(build.status, Status::Ready | Status::Building))
    }
}

fn build_of(record: &SnapshotRecord) -> (String, Time) {
    match &record.kind {
        Kind::Template { build_id, started_at, .. } => (build_id.clone(), *started_at),
        _ => (uuid_of(&record.id), record.created_at),
    }
}

fn is_build_id(tag: &str) -> bool {
    tag.split('-').map(str::len).eq([8, 4, 4, 4, 12])
}

/// Reads tags that are written alone, or after the template's name.
pub(crate) fn tags_of(template: &Name, tags: &[String]) -> Result<Vec<String>> {
    let mut checked = Vec::new();
    for tag in tags {
        let name = Name::parse(&if tag.contains(':') {
            tag.clone()
        } else {
            format!("{}:{}", template.stem, tag.trim())
        })?;
        if name.stem != template.stem || is_build_id(name.tag()) || checked.len() == MAX_TAGS {
            return Err(invalid(format!(
                "{tag:?} is another template's tag, a build's ID, or one of over {MAX_TAGS} tags"
            )));
        }
        checked.retain(|other| other != name.tag());
        checked.push(name.tag().to_owned());
    }
    Ok(checked)
}

impl Builder {
    /// `entries` are all that have this name.
    fn describe(&self, name: String, mut entries: Vec<Arc<Entry>>, unfinished: Vec<BuildInfo>) -> Template {
        entries.sort_by_key(|entry| entry.record.created_at);
        let (mut builds, mut taken) = (BTreeMap::new(), HashSet::new());
        for record in entries.iter().rev().map(|entry| &entry.record) {
            let ((id, created_at), size, disk_bytes) = (build_of(record), record.size, record.disk_bytes);
            let (status, updated_at, tags) = (Status::Ready, record.created_at, Vec::new());
            let build = builds.entry(id.clone()).or_insert(BuildInfo {
                id,
                status,
                created_at,
                updated_at,
                size,
                disk_bytes,
                tags,
            });
            build.updated_at = updated_at;
            let tag = record
                .name
                .as_ref()
                .map(Name::tag)
                .filter(|tag| *tag != build.id && taken.insert(*tag) && !record.is_superseded);
            build.tags.extend(tag.map(|tag| (tag.to_owned(), record.created_at)));
        }
        for build in unfinished {
            builds.entry(build.id.clone()).or_insert(build);
        }
        let mut builds: Vec<_> = builds.into_values().collect();
        builds.sort_by_key(|build| build.created_at);
        Template { spawns: lock(&self.0.spawns).get(&name).copied(), name, builds }
    }

    /// The builds that have not succeeded, by their templates' names.
    fn unfinished(&self, is_wanted: impl Fn(&str) -> bool) -> BTreeMap<String, Vec<BuildInfo>> {
        let mut unfinished = BTreeMap::<_, Vec<_>>::new();
        for build in lock(&self.0.builds).values().filter(|build| is_wanted(&build.template)) {
            let info = Some(build.info()).filter(|info| info.status != Status::Ready);
            unfinished.entry(build.template.clone()).or_default().extend(info);
        }
        unfinished
    }

    /// The template with this name, even if all its builds have failed.
    pub async fn template(&self, reference: &str) -> Result<Template> {
        let missing = || aenv_catalog::Error::NoSnapshot(reference.to_owned());
        let stem = Name::parse(reference).map_err(|_| missing())?.stem;
        // In this order, a build that ends meanwhile is not missed.
        let unfinished = self.unfinished(|name| name == stem).into_values().flatten().collect();
        let entries = self.0.node.snapshots().find_matching(&Name::parse(&stem)?).await?;
        Some(self.describe(stem, entries, unfinished))
            .filter(|template| !template.builds.is_empty())
            .ok_or(missing().into())
    }

    /// The templates that this node has built or used, in no order, even those whose builds have all failed.
    pub fn templates(&self) -> Vec<Template> {
        let mut unfinished = self.unfinished(|_| true);
        let mut entries: BTreeMap<_, Vec<_>> =
            unfinished.keys().map(|name| (name.clone(), Vec::new())).collect();
        for entry in self.0.node.snapshots().entries() {
            if let (Kind::Template { .. } | Kind::Base { .. }, Some(name)) =
                (&entry.record.kind, &entry.record.name)
            {
                entries.entry(name.stem.clone()).or_default().push(entry);
            }
        }
        let templates = entries.into_iter().map(|(name, entries)| {
            let unfinished = unfinished.remove(&name).unwrap_or_default();
            self.describe(name, entries, unfinished)
        });
        templates.filter(|template| !template.builds.is_empty()).collect()
    }

    /// Counts a sandbox of the template with this name.
    pub fn note_spawn(&self, name: &str) {
        let mut spawns = lock(&self.0.spawns);
        let count = spawns.get(name).map_or(0, |(count, _)| *count);
        spawns.insert(name.into(), (count + 1, now()));
    }

    /// Points tags at the build that `target` means. Gives that build's ID, and the tags.
    pub async fn tag(&self, target: &str, tags: &[String]) -> Result<(String, Vec<String>)> {
        let entry = self.0.node.snapshots().find(target).await?;
        let (Kind::Template { build_id, .. }, Some(name)) = (&entry.record.kind, &entry.record.name) else {
            return Err(invalid(format!("{target:?} was not made by a build, so it takes no tags")));
        };
        let tags = tags_of(name, tags)?;
        let names =
            tags.iter().map(|tag| Name::parse(&format!("{}:{tag}", name.stem))).collect::<Result<_, _>>()?;
        self.0.node.name_template(&entry, names).await?;
        Ok((build_id.clone(), tags))
    }

    /// Removes tags. Their builds and snapshots stay, under their IDs.
    pub async fn untag(&self, template: &str, tags: &[String]) -> Result<()> {
        let name = Name::parse(&Name::parse(template)?.stem)?;
        let (tags, mut entries) =
            (tags_of(&name, tags)?, self.0.node.snapshots().find_matching(&name).await?);
        if entries.is_empty() {
            return Err(aenv_catalog::Error::NoSnapshot(template.to_owned()).into());
        }
        entries.retain(|entry| {
            entry.record.name.as_ref().is_some_and(|own| tags.iter().any(|tag| tag == own.tag()))
        });
        Ok(self.0.node.unname(entries).await?)
    }
}
