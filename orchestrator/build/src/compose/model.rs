//! What `docker compose config` says of a project, and the images to pull and build for it.
//!
//! A guest wrote it, so it is no more trusted than a client's request. Its paths are the guest's.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;

use super::Project;
use crate::plan::Base;
use crate::{Dockerfile, Plan, Result, invalid};

const MAX_SERVICES: usize = 256;
const MAX_IMAGES: usize = 256;
const IMAGE_CONTEXT: &str = "docker-image://";

#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct Model {
    name: String,
    services: BTreeMap<String, Service>,
    secrets: BTreeMap<String, Content>,
    configs: BTreeMap<String, Content>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Service {
    image: Option<String>,
    platform: Option<String>,
    build: Option<Build>,
    volumes: Vec<Volume>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Build {
    context: String,
    dockerfile: String,
    dockerfile_inline: Option<String>,
    args: BTreeMap<String, Option<String>>,
    target: Option<String>,
    additional_contexts: BTreeMap<String, String>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Volume {
    r#type: String,
    source: String,
}

#[derive(Deserialize)]
struct Content {
    file: Option<String>,
}

/// Where a service's Dockerfile is.
#[derive(Debug, PartialEq)]
pub(crate) enum Recipe {
    Path(String),
    Text(String),
}

/// What makes a project's images.
#[derive(Debug, PartialEq)]
pub(crate) struct Work {
    /// Images, each with a service that needs it. They are sorted, so projects with the same ones share steps.
    pub pulls: BTreeMap<String, String>,
    /// Services, each after those whose images it is built from.
    pub builds: Vec<String>,
}

/// The model is Compose text again, in which a dollar sign is doubled.
fn unescaped(text: &str) -> String {
    text.replace("$$", "$")
}

fn is_remote(context: &str) -> bool {
    context.contains("://") || context.starts_with("git@") || context.starts_with("github.com/")
}

fn resolved(directory: &str, path: &str) -> String {
    let path =
        if path.starts_with('/') { unescaped(path) } else { format!("{directory}/{}", unescaped(path)) };
    format!("/{}", String::from_utf8_lossy(&aenv_image::clean_path(path.as_bytes())))
}

/// One spelling for the names that Docker takes to be the same.
fn canonical(image: &str) -> String {
    let name = image.strip_prefix("docker.io/").unwrap_or(image);
    let name = name.strip_prefix("library/").filter(|rest| !rest.contains('/')).unwrap_or(name);
    let has_tag = name.rsplit('/').next().is_some_and(|last| last.contains(':'));
    if has_tag { name.into() } else { format!("{name}:latest") }
}

/// The image that a `# syntax=` line has BuildKit read the Dockerfile with.
fn frontend(text: &str) -> Option<String> {
    let lines = text.trim_start_matches('\u{feff}').lines();
    let mut directives = lines.map_while(|line| line.trim().strip_prefix('#')?.split_once('='));
    let (_, value) = directives.find(|(name, _)| name.trim().eq_ignore_ascii_case("syntax"))?;
    value.split_whitespace().next().map(Into::into)
}

/// The images that the stages which a plan needs start from, copy from or mount.
fn images_of(plan: &Plan) -> Vec<String> {
    let (mut pending, mut images) = (BTreeSet::from_iter(plan.stages.len().checked_sub(1)), Vec::new());
    while let Some(stage) = pending.pop_last().map(|place| &plan.stages[place]) {
        for base in stage.steps.iter().flat_map(|step| step.action.bases()).chain([&stage.base]) {
            match base {
                Base::Image(name) => images.push(name.clone()),
                Base::Stage(earlier) => drop(pending.insert(*earlier)),
                Base::Template(_) => {}
            }
        }
    }
    images
}

impl Build {
    /// The images that it reads. If we cannot read the Dockerfile, Docker will, or will say why not.
    fn images(&self, text: Option<&String>, arguments: &BTreeMap<String, String>) -> BTreeSet<String> {
        let own =
            self.args.iter().filter_map(|(name, value)| Some((name.clone(), unescaped(value.as_ref()?))));
        let file = Dockerfile {
            text: text.cloned().unwrap_or_default(),
            arguments: own.chain(arguments.clone()).collect(),
            target: self.target.clone(),
            ..Default::default()
        };
        let replaced: BTreeSet<_> = self.additional_contexts.keys().map(|name| canonical(name)).collect();
        let named = file.plan().map(|plan| images_of(&plan)).unwrap_or_default().into_iter();
        let named = named.filter(|name| name != "scratch" && !replaced.contains(&canonical(name)));
        let given = self.additional_contexts.values().filter_map(|value| value.strip_prefix(IMAGE_CONTEXT));
        named.chain(given.map(Into::into)).chain(frontend(&file.text)).map(|name| canonical(&name)).collect()
    }
}

impl Model {
    /// Reads it, and refuses a project that cannot work in a sandbox.
    pub fn parse(json: &[u8], project: &Project) -> Result<Model> {
        let model: Model = serde_json::from_slice(json).map_err(|error| {
            invalid(format!("Compose's account of the project is malformed: {error:.300}"))
        })?;
        if !(1..=MAX_SERVICES).contains(&model.services.len()) {
            let count = model.services.len();
            return Err(invalid(format!(
                "it has {count} services to start, and needs from 1 to {MAX_SERVICES}"
            )));
        }
        // Docker would mount an empty directory in place of what was not uploaded.
        let check = |owner: String, path: &str| {
            let is_relative = !path.starts_with(['/', '~']) && !is_remote(path);
            let is_inside =
                format!("{}/", resolved(&project.workdir, path)).starts_with(&format!("{}/", project.root));
            if is_relative && !is_inside {
                return Err(invalid(format!(
                    "{owner:.200} uses {path:.200}, which is outside the directory that was uploaded; \
                     name one that holds it too, as in `aenv build DIR --compose FILE`"
                )));
            }
            Ok(())
        };
        for (name, service) in &model.services {
            let binds = service.volumes.iter().filter(|volume| volume.r#type == "bind");
            let builds = service.build.iter();
            let contexts =
                builds.flat_map(|build| build.additional_contexts.values().chain([&build.context]));
            for path in binds.map(|volume| &volume.source).chain(contexts) {
                check(format!("service {name}"), path)?;
            }
            let is_ours = |platform: &str| ["amd64", "x86_64"].iter().any(|word| platform.contains(word));
            if let Some(other) = service.platform.as_deref().filter(|it| *it != "linux" && !is_ours(it)) {
                return Err(invalid(format!(
                    "service {name:.200} is for {other:.50}; sandboxes are linux/amd64"
                )));
            }
        }
        for (name, content) in model.secrets.iter().chain(&model.configs) {
            content.file.iter().try_for_each(|path| check(format!("the secret or config {name}"), path))?;
        }
        Ok(model)
    }

    fn builds(&self) -> impl Iterator<Item = (&String, &Build)> {
        self.services.iter().filter_map(|(name, service)| Some((name, service.build.as_ref()?)))
    }

    /// Each service's Dockerfile, but for those in a git repository or behind a URL.
    pub fn recipes(&self, project: &Project) -> impl Iterator<Item = (&String, Recipe)> {
        self.builds().filter_map(|(name, build)| match &build.dockerfile_inline {
            Some(text) => Some((name, Recipe::Text(unescaped(text)))),
            None if is_remote(&build.context) => None,
            None => {
                let context = resolved(&project.workdir, &build.context);
                Some((name, Recipe::Path(resolved(&context, &build.dockerfile))))
            }
        })
    }

    /// `dockerfiles` has the texts of [`Model::recipes`], by service.
    pub fn work(&self, dockerfiles: &BTreeMap<String, String>, project: &Project) -> Result<Work> {
        let made_by = |name: &String| {
            canonical(self.services[name].image.as_ref().unwrap_or(&format!("{}-{name}", self.name)))
        };
        let mut pending: Vec<_> = self
            .builds()
            .map(|(name, build)| {
                (name, made_by(name), build.images(dockerfiles.get(name), &project.arguments))
            })
            .collect();

        let mut pulls = BTreeMap::new();
        let run = self.services.iter().filter(|(_, service)| service.build.is_none());
        let run = run.filter_map(|(name, service)| Some((name, canonical(service.image.as_ref()?))));
        let read =
            pending.iter().flat_map(|(name, _, images)| images.iter().map(|image| (*name, image.clone())));
        for (name, image) in run.chain(read) {
            if !pending.iter().any(|(maker, made, _)| *made == image && *maker != name) {
                pulls.entry(image).or_insert_with(|| name.clone());
            }
        }
        if pulls.len() > MAX_IMAGES {
            return Err(invalid(format!("it needs {} images, of at most {MAX_IMAGES}", pulls.len())));
        }

        let mut builds = Vec::new();
        while let Some((first, ..)) = pending.first() {
            let is_next = |(name, _, images): &(_, _, BTreeSet<_>)| {
                !pending.iter().any(|(other, made, _)| other != name && images.contains(made))
            };
            let circular =
                || invalid(format!("the image of service {first:.200} is built from a circle of others"));
            let next = pending.iter().position(is_next).ok_or_else(circular)?;
            builds.push(pending.remove(next).0.clone());
        }
        Ok(Work { pulls, builds })
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;
    use crate::Compose;

    fn project() -> Project {
        let (directory, files) = ("app".into(), vec!["docker/compose.yaml".into()]);
        let arguments = [("GIVEN".into(), "given:2".into())].into();
        Compose { directory, files, arguments, ..Default::default() }.plan().unwrap().compose.unwrap()
    }

    fn parse(services: Value) -> Result<Model> {
        Model::parse(json!({ "name": "app", "services": services }).to_string().as_bytes(), &project())
    }

    fn work(services: Value) -> Result<Work> {
        let (model, project) = (parse(services)?, project());
        let texts = model.recipes(&project).filter_map(|(name, recipe)| match recipe {
            Recipe::Text(text) => Some((name.clone(), text)),
            Recipe::Path(_) => None,
        });
        model.work(&texts.collect(), &project)
    }

    #[test]
    fn every_image_that_is_not_built_is_pulled_once() {
        let dockerfile = "# syntax=docker/dockerfile:1\nARG BASE GIVEN=no\nFROM unused AS other\n\
            FROM $$GIVEN AS tools\nFROM $$BASE AS last\nCOPY --from=tools a a\nCOPY --from=copied:3 b b\n\
            COPY --from=files c c\nCOPY --from=app-shared d d\nFROM later";
        let contexts = json!({ "files": "../files", "more": "docker-image://context:4" });
        let work = work(json!({
            "api": { "image": "team/api", "build": { "context": ".", "dockerfile_inline": dockerfile,
                "args": { "BASE": "python:3", "UNSET": null }, "target": "last", "additional_contexts": contexts } },
            "cache": { "image": "localhost:5000/redis@sha256:00" },
            "db": { "image": "docker.io/library/postgres" },
            "migrate": { "image": "postgres:latest" },
            "shared": { "build": { "context": ".", "dockerfile_inline": "FROM scratch" } },
            "worker": { "image": "team/api:latest" },
        }))
        .unwrap();
        assert_eq!(
            Vec::from_iter(work.pulls.iter().map(|(image, service)| format!("{service} {image}"))),
            [
                "api context:4",
                "api copied:3",
                "api docker/dockerfile:1",
                "api given:2",
                "cache localhost:5000/redis@sha256:00",
                "db postgres:latest",
                "api python:3",
            ]
        );
        assert_eq!(work.builds, ["shared", "api"]);
    }

    #[test]
    fn a_dockerfile_is_found_from_its_context() {
        let model = parse(json!({
            "a": { "build": { "context": "..", "dockerfile": "a$$/Dockerfile" } },
            "b": { "build": { "context": "https://example.com/b.git", "dockerfile": "Dockerfile" } },
        }));
        let recipes = Vec::from_iter(model.unwrap().recipes(&project()).map(|(_, recipe)| recipe));
        assert_eq!(recipes, [Recipe::Path("/project/app/a$/Dockerfile".into())]);
    }

    #[test]
    fn what_cannot_work_is_refused_by_its_service() {
        let bind = |source: &str| json!({ "web": { "volumes": [{ "type": "bind", "source": source }] } });
        for source in ["..", "./a", "../../app/b", "/var/run/docker.sock", "~/.cache"] {
            assert!(work(bind(source)).is_ok(), "{source}");
        }
        let from = |image: &str| json!({ "build": { "dockerfile_inline": format!("FROM {image}") } });
        for (services, expected) in [
            (bind("../../application"), "service web uses ../../application, which is outside"),
            (bind("../../../../../data"), "which is outside"),
            (
                json!({ "web": { "build": { "context": "../.." } } }),
                "service web uses ../.., which is outside",
            ),
            (json!({ "web": { "platform": "linux/arm64" } }), "service web is for linux/arm64"),
            (json!({ "a": from("app-b"), "b": from("app-a") }), "service a is built from a circle"),
            (json!({}), "it has 0 services"),
            (json!({ "web": { "image": 7 } }), "malformed"),
        ] {
            let error = work(services).unwrap_err().to_string();
            assert!(error.contains(expected), "{error}");
        }
    }
}
