//! `aenv pull` and `aenv template`.

use std::fs::File;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, Subcommand};
use serde_json::{Value, json};

use super::context::{self, Ignored};
use super::follow::BuildId;
use super::{for_each, values};
use crate::client::Api;
use crate::client::segment;
use crate::output::{self, Format};

const FILE_SCHEMES: [&str; 3] = ["oci:", "oci-archive:", "docker-archive:"];

/// Sends an archive unless the node has it, and gives its hash.
pub async fn upload(api: &Api, archive: File) -> Result<String> {
    let hash = context::hash(&archive)?;
    let link: Value = api.get(&format!("/templates/base/files/{hash}"), &[]).await?;
    if link["present"] != true {
        output::tell(format!("Uploading {}.", output::bytes(archive.metadata()?.len())));
        let (_, query) =
            link["url"].as_str().and_then(|url| url.split_once('?')).context("the node gave no link")?;
        api.put_file(&format!("/uploads/{hash}?{query}"), archive).await?;
    }
    Ok(hash)
}

/// The name by which the node finds an image. One in this machine's files is uploaded first.
pub async fn image_for_node(api: &Api, image: &str) -> Result<String> {
    let named = FILE_SCHEMES.iter().find_map(|scheme| image.strip_prefix(scheme));
    let (path, tag) = named.unwrap_or(image).split_once(':').unwrap_or((named.unwrap_or(image), ""));
    let is_path = named.is_some()
        || path.starts_with(['.', '/'])
        || [".tar", ".tar.gz", ".tgz", ".tar.zst"].iter().any(|end| path.ends_with(end));
    let archive = match Path::new(path) {
        layout if is_path && layout.is_dir() => {
            ensure!(layout.join("index.json").exists(), "{path} is not an OCI layout: it has no index.json");
            context::pack(layout, &Ignored::default())?
        }
        // What is not here may be in the node's image directory.
        file if is_path && (named.is_none() || file.exists()) => {
            File::open(file).with_context(|| format!("cannot open {path}"))?
        }
        _ => return Ok(image.to_owned()),
    };
    Ok(format!("upload://{}{}{tag}", upload(api, archive).await?, if tag.is_empty() { "" } else { ":" }))
}

/// What `pull` and `build` have in common.
#[derive(Args, Clone)]
pub struct Blueprint {
    /// Its sandboxes' vCPUs [default: the node's]
    #[arg(long, visible_alias = "cpu-count", value_name = "N")]
    cpu: Option<u32>,
    /// Their memory, in MiB or as in 2GiB [default: the node's]
    #[arg(long, visible_aliases = ["memory-mb", "mem"], value_name = "SIZE", value_parser = values::mebibytes)]
    pub memory: Option<u32>,
    /// Their disk's size [default: 16 GiB more than the image]
    #[arg(long, visible_alias = "disk-mb", value_name = "SIZE", value_parser = values::mebibytes)]
    disk_size_mb: Option<u32>,
    /// Run the image's own init as PID 1: systemd, the path of another, or none
    #[arg(long, value_name = "INIT")]
    init: Option<String>,
    /// A command that runs already in each of its sandboxes
    #[arg(long, value_name = "COMMAND")]
    start_cmd: Option<String>,
    /// Start nothing, even if the Dockerfile has a CMD or an ENTRYPOINT
    #[arg(long, conflicts_with = "start_cmd")]
    no_cmd: bool,
    /// A command that succeeds once the template is ready
    #[arg(long, value_name = "COMMAND")]
    ready_cmd: Option<String>,
    /// A port that answers once that is ready
    #[arg(long, value_name = "PORT")]
    probe: Option<u16>,
    /// Print `NAME:BUILD` at once, and leave the build running
    #[arg(short, long)]
    detach: bool,
    /// Stop waiting after this long, in seconds or as in 10m; the build goes on
    #[arg(long, value_name = "TIME", value_parser = values::seconds, conflicts_with = "detach")]
    timeout: Option<u32>,
}

impl Blueprint {
    pub async fn build(self, api: &Api, name: &str, mut plan: Value) -> Result<()> {
        let request = json!({ "name": name, "cpuCount": self.cpu, "memoryMB": self.memory, "diskSizeMB": self.disk_size_mb });
        (plan["init"], plan["startsCmd"]) = (self.init.into(), (!self.no_cmd).into());
        (plan["startCmd"], plan["readyCmd"], plan["readyPort"]) =
            (self.start_cmd.into(), self.ready_cmd.into(), self.probe.into());
        let wait = self.timeout.map_or(Duration::MAX, |seconds| Duration::from_secs(seconds.into()));
        let build = BuildId::run(api, &request, &plan, (!self.detach).then_some(wait)).await?;
        Ok(output::line(output::inert(&build.to_string()))?)
    }
}

#[derive(Args)]
pub struct Pull {
    /// An image in a registry; or an OCI layout or archive, as ./PATH[:TAG]
    image: String,
    /// The template's name, perhaps with a tag [default: after the image]
    #[arg(long)]
    name: Option<String>,
    #[command(flatten)]
    blueprint: Blueprint,
}

impl Pull {
    pub async fn run(self, api: &Api) -> Result<()> {
        let image = image_for_node(api, &self.image).await?;
        let is_file = image != self.image || FILE_SCHEMES.iter().any(|scheme| image.starts_with(scheme));
        let name = self.name.unwrap_or_else(|| name_after(&self.image, is_file));
        self.blueprint.build(api, &name, json!({ "dockerfile": "FROM scratch", "fromImage": image })).await
    }
}

/// A template's name that keeps an image's registry, owner, tag and digest, but for what Docker Hub implies.
fn name_after(image: &str, is_file: bool) -> String {
    let plain =
        |text: &str, kept: &str| text.replace(|c: char| !c.is_ascii_alphanumeric() && !kept.contains(c), "-");
    let image = image.trim().trim_start_matches("docker://").trim_end_matches('/');
    let (image, digest) =
        image.split_once('@').map_or((image, None), |(image, digest)| (image, digest.rsplit(':').next()));
    let image = image.trim_start_matches("docker.io/").trim_start_matches("library/");
    let (owner, last) = image.split_at(image.rfind('/').map_or(0, |at| at + 1));
    let digest = digest.map(|hex| format!("-{hex:.12}")).unwrap_or_default();
    format!("{}{}{digest}", if is_file { String::new() } else { plain(owner, "_./") }, plain(last, "_"))
}

#[derive(Subcommand)]
pub enum Command {
    /// List templates
    #[command(visible_alias = "ls")]
    List(Format),
    /// Follow a build to its end; Ctrl-C leaves it running
    Watch {
        /// NAME:BUILD; or NAME or NAME:TAG, for its latest build
        template: String,
    },
    /// Stop builds that are under way
    Cancel {
        /// Each as NAME:BUILD; or as NAME or NAME:TAG, for all its builds
        #[arg(required = true)]
        builds: Vec<String>,
    },
    /// Delete templates with all their builds, or single tags; what descends from them stays whole
    #[command(visible_alias = "rm")]
    Delete {
        /// Each as NAME or NAME:TAG
        #[arg(required = true)]
        templates: Vec<String>,
    },
    /// Forget cached steps, converted layers and images that were started by name
    Prune,
}

impl Command {
    pub async fn run(self, api: &Api) -> Result<ExitCode> {
        match self {
            Self::List(format) => list(api, &format).await?,
            Self::Watch { template } => BuildId::find(api, &template, false).await?[0].follow(api).await?,
            Self::Cancel { builds } => {
                let cancel = async |reference: &str| {
                    let mut reports = Vec::new();
                    for build in BuildId::find(api, reference, true).await? {
                        reports.push(build.cancel(api).await?);
                    }
                    Ok(reports.join(" "))
                };
                return Ok(for_each(&builds, cancel).await);
            }
            Self::Delete { templates } => {
                let delete = async |name: &str| {
                    api.delete(&format!("/templates/{}", segment(name)))
                        .await
                        .map(|()| format!("Deleted {name}."))
                };
                return Ok(for_each(&templates, delete).await);
            }
            Self::Prune => api.delete("/build-cache").await?,
        }
        Ok(ExitCode::SUCCESS)
    }
}

async fn list(api: &Api, format: &Format) -> Result<()> {
    let templates: Vec<Value> = api.list("/v2/templates", &[]).await?;
    if format.is_json() {
        return Ok(output::json(&templates)?);
    }
    let row = |template: &Value| {
        let text =
            |field: &str| template[field].as_str().map_or_else(|| template[field].to_string(), Into::into);
        let size = |field: &str| output::bytes(template[field].as_u64().unwrap_or(0) << 20);
        [
            text("templateID"),
            text("buildStatus"),
            text("buildCount"),
            text("cpuCount"),
            size("memoryMB"),
            size("diskSizeMB"),
            output::relative_time(&text("updatedAt")),
        ]
    };
    Ok(output::table(
        ["NAME", "STATUS", "BUILDS", "CPU", "MEMORY", "DISK", "UPDATED"],
        templates.iter().map(row),
    )?)
}

#[test]
fn images_that_differ_get_names_that_differ() {
    for (image, name) in [
        ("python:3.12", "python-3-12"),
        ("docker.io/library/python:3.12", "python-3-12"),
        ("red/task", "red/task"),
        ("host.test:5000/red/task:1", "host.test-5000/red/task-1"),
        ("task@sha256:0123456789abcdef", "task-0123456789ab"),
    ] {
        assert_eq!(name_after(image, false), name);
    }
    assert_eq!(name_after("./out/app.tar", true), "app-tar");
}
