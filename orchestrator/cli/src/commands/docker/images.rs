//! Images' IDs and names. Each image is the node's template `docker/ID`.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use anyhow::Result;
use hyper::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Engine;
use super::records::Records;
use super::spec::Config;
use super::wire::{self, Query, Response, by_prefix, conflict, invalid, no_such, unsupported};
use crate::client::{Refusal, segment};

#[derive(Clone, Serialize, Deserialize)]
pub struct Image {
    pub id: String,
    /// Each in full, as [`full_name`] gives it.
    pub names: BTreeSet<String>,
    pub created: SystemTime,
    pub bytes: u64,
    pub config: Config,
    pub is_pulled: bool,
}

pub fn template_of(id: &str) -> String {
    format!("docker/{id:.20}")
}

/// The snapshot that a commit took.
pub fn snapshot_of(id: &str) -> String {
    format!("docker-commit/{id:.20}")
}

/// With its tag, and without what Docker Hub implies.
pub fn full_name(name: &str, tag: Option<&str>) -> Result<String> {
    let short = name.trim().trim_start_matches("index.docker.io/").trim_start_matches("docker.io/");
    let short = short.strip_prefix("library/").filter(|rest| !rest.contains('/')).unwrap_or(short);
    let full = match tag {
        Some(digest) if digest.contains(':') => format!("{short}@{digest}"),
        Some(tag) => format!("{short}:{tag}"),
        None if short.rsplit('/').next().is_some_and(|last| last.contains(':')) => short.into(),
        None => format!("{short}:latest"),
    };
    // A node also takes paths, and schemes such as `template://`.
    let is_valid = full.starts_with(|first: char| first.is_ascii_alphanumeric())
        && full.chars().all(|character| character.is_ascii_alphanumeric() || "._-/:@".contains(character))
        && !full.contains(":/");
    if is_valid { Ok(full) } else { Err(invalid(format!("invalid reference format: {name}"))) }
}

pub struct Images {
    records: Records,
    by_id: RefCell<BTreeMap<String, Image>>,
}

impl Images {
    pub fn open(records: Records) -> Result<Images> {
        let by_id =
            BTreeMap::from_iter(records.load::<Image>()?.into_iter().map(|image| (image.id.clone(), image)));
        Ok(Images { records, by_id: by_id.into() })
    }

    pub fn all(&self) -> Vec<Image> {
        self.by_id.borrow().values().cloned().collect()
    }

    fn named(&self, full_name: &str) -> Option<Image> {
        self.by_id.borrow().values().find(|image| image.names.contains(full_name)).cloned()
    }

    /// By a name, or by the start of its ID.
    pub fn find(&self, reference: &str) -> Result<Image> {
        let found = match full_name(reference, None).ok().and_then(|name| self.named(&name)) {
            None => by_prefix(&self.by_id.borrow(), reference.trim_start_matches("sha256:"))?.cloned(),
            named => named,
        };
        found.ok_or_else(|| no_such("image", reference))
    }

    fn put(&self, image: Image) -> Result<()> {
        self.records.save(&image.id, &image)?;
        self.by_id.borrow_mut().insert(image.id.clone(), image);
        Ok(())
    }

    /// Saves an image, which takes its names from any other. Gives those that are left with none.
    pub fn add(&self, image: Image) -> Result<Vec<Image>> {
        let mut unnamed = Vec::new();
        for name in &image.names {
            if let Some(mut other) = self.named(name).filter(|other| other.id != image.id) {
                other.names.remove(name);
                unnamed.extend(other.names.is_empty().then(|| other.clone()));
                self.put(other)?;
            }
        }
        self.put(image).map(|()| unnamed)
    }
}

impl Engine {
    /// An image whose template the node still has.
    pub(super) async fn image(&self, reference: &str) -> Result<Image> {
        let image = self.images.find(reference)?;
        match self.api.get::<Value>(&format!("/snapshots/{}", segment(&template_of(&image.id))), &[]).await {
            Err(error) if Refusal::is_not_found(&error) => Err(no_such("image", reference)),
            found => found.map(|_| image),
        }
    }

    /// Its containers stay whole.
    pub(super) async fn delete_image(&self, id: &str) -> Result<()> {
        for name in [template_of(id), snapshot_of(id)] {
            Refusal::unless_not_found(self.api.delete(&format!("/templates/{}", segment(&name))).await)?;
        }
        self.images.by_id.borrow_mut().remove(id);
        self.images.records.remove(id)
    }
}

fn summary(image: &Image) -> Value {
    let (digests, tags): (Vec<_>, Vec<_>) = image.names.iter().partition(|name| name.contains('@'));
    json!({
        "Id": format!("sha256:{}", image.id), "RepoTags": tags, "RepoDigests": digests, "Size": image.bytes,
        "Created": wire::seconds(image.created), "Labels": image.config.labels, "Containers": -1, "SharedSize": -1,
    })
}

/// Whether `labels` has `NAME` or `NAME=VALUE`.
pub fn has_label(labels: &BTreeMap<String, String>, wanted: &str) -> bool {
    let (name, value) = wanted.split_once('=').map_or((wanted, None), |(name, value)| (name, Some(value)));
    labels.get(name).is_some_and(|own| value.is_none_or(|value| value == own))
}

pub fn list(engine: &Engine, query: &Query) -> Result<Response> {
    let mut images = engine.images.all();
    let older_filter = query.get("filter").map(|name| ("reference".into(), vec![name.into()]));
    for (filter, values) in query.filters()?.into_iter().chain(older_filter) {
        let is_named = |image: &Image, wanted: &String| {
            let is_it = |name: &String| {
                name == wanted || name.rsplit_once(':').is_some_and(|(stem, _)| stem == wanted)
            };
            image.names.iter().any(is_it)
        };
        match &*filter {
            "label" => {
                images.retain(|image| values.iter().all(|wanted| has_label(&image.config.labels, wanted)))
            }
            "dangling" => {
                images.retain(|image| image.names.is_empty() == values.iter().any(|value| value == "true"))
            }
            "reference" if !values.iter().any(|value| value.contains('*')) => {
                images.retain(|image| values.iter().any(|wanted| is_named(image, wanted)));
            }
            _ => return Err(unsupported(format!("the filter {filter}={}", values.join(",")))),
        }
    }
    images.sort_by_key(|image| std::cmp::Reverse(image.created));
    Ok(wire::json(&images.iter().map(summary).collect()))
}

pub async fn inspect(engine: &Engine, reference: &str) -> Result<Response> {
    let image = engine.image(reference).await?;
    let mut details = summary(&image);
    (details["Created"], details["Config"]) = (wire::date(Some(image.created)).into(), json!(image.config));
    (details["Os"], details["Architecture"]) = ("linux".into(), "amd64".into());
    Ok(wire::json(&details))
}

pub fn tag(engine: &Engine, reference: &str, query: &Query) -> Result<Response> {
    let mut image = engine.images.find(reference)?;
    image.names.insert(full_name(query.require("repo")?, query.get("tag"))?);
    engine.images.add(image).map(|_| wire::empty(StatusCode::CREATED))
}

pub async fn remove(engine: &Engine, reference: &str, is_forced: bool) -> Result<Response> {
    let mut image = engine.images.find(reference)?;
    let untagged = match full_name(reference, None).ok().and_then(|name| image.names.take(&name)) {
        Some(name) => vec![name],
        None if image.names.len() > 1 && !is_forced => {
            return Err(conflict(format!(
                "conflict: unable to delete {reference} (must be forced): it has several names"
            )));
        }
        None => std::mem::take(&mut image.names).into_iter().collect(),
    };
    let mut report = Vec::from_iter(untagged.iter().map(|name| json!({ "Untagged": name })));
    if image.names.is_empty() {
        engine.delete_image(&image.id).await?;
        report.push(json!({ "Deleted": format!("sha256:{}", image.id) }));
    } else {
        engine.images.put(image)?;
    }
    Ok(wire::json(&report.into()))
}

#[test]
fn spellings_of_one_name_agree() {
    for name in ["debian", "docker.io/library/debian", "library/debian:latest"] {
        assert_eq!(full_name(name, None).unwrap(), "debian:latest");
    }
    assert_eq!(full_name("host:5000/a", None).unwrap(), "host:5000/a:latest");
    assert_eq!(full_name("a", Some("sha256:12")).unwrap(), "a@sha256:12");
    for name in ["", "template://base", "./layout", "a\nRUN b"] {
        assert!(full_name(name, None).is_err(), "{name}");
    }
}
