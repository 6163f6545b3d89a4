//! `aenv build`: sends a Dockerfile and its context to the node.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use aenv_context::NO_CONTEXT;
use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use clap::Args;
use serde_json::{Value, json};

use super::compose::{self, Compose};
use super::context;
use super::template::{Blueprint, image_for_node, upload};
use super::values;
use crate::client::Api;
use crate::output;

#[derive(Args)]
pub struct Build {
    /// The directory that COPY and ADD take files from; or a Dockerfile, in that directory [default: this
    /// one, or the Compose file's]
    #[arg(value_name = "DIR")]
    context: Option<PathBuf>,
    /// The template's name, perhaps with a tag
    #[arg(long, short = 't', visible_alias = "tag")]
    name: String,
    /// The Dockerfile [default: DIR/Dockerfile]
    #[arg(short, long)]
    file: Option<PathBuf>,
    /// Set an ARG
    #[arg(long, value_name = "NAME=VALUE", value_parser = values::pair)]
    build_arg: Vec<(String, String)>,
    /// Give the steps a secret to mount, as id=ID,src=FILE or id=ID,env=VARIABLE
    #[arg(long, value_name = "SECRET", conflicts_with = "compose")]
    secret: Vec<String>,
    /// Make a name in FROM or --from mean a directory, docker-image://IMAGE or oci-layout://PATH[:TAG]
    #[arg(long, value_name = "NAME=SOURCE", value_parser = values::pair, conflicts_with = "compose")]
    build_context: Vec<(String, String)>,
    /// Build this stage, not the last
    #[arg(long, value_name = "STAGE")]
    target: Option<String>,
    /// Use this image in place of the first stage's
    #[arg(long, visible_alias = "user-image")]
    image: Option<String>,
    /// Run every step, even if it is cached
    #[arg(long)]
    no_cache: bool,
    #[command(flatten)]
    recording: super::recording::Choice,
    #[command(flatten)]
    compose: Compose,
    #[command(flatten)]
    blueprint: Blueprint,
}

impl Build {
    pub async fn run(mut self, api: &Api) -> Result<()> {
        if self.compose.is_wanted() {
            let mut plan = self.compose.plan(api, self.context.as_deref()).await?;
            (plan["buildArgs"], plan["force"]) = (self.build_arg.into_iter().collect(), self.no_cache.into());
            plan["network"] = self.recording.network();
            if let Some(image) = &self.image {
                plan["fromImage"] = image_for_node(api, image).await?.into();
            }
            self.blueprint.memory.get_or_insert(compose::DEFAULT_MEBIBYTES);
            return self.blueprint.build(api, &self.name, plan).await;
        }
        let context = self.context.unwrap_or_else(|| ".".into());
        let (directory, file) = if context.is_file() {
            (Path::new(".").join(&context).with_file_name(""), context)
        } else {
            let usual = ["Dockerfile", "dockerfile", "Containerfile"].map(|name| context.join(name));
            (
                context,
                self.file
                    .or_else(|| usual.iter().find(|path| path.exists()).cloned())
                    .unwrap_or(usual[0].clone()),
            )
        };
        let dockerfile = context::read_text(&file)?;
        let mut plan = json!({
            "dockerfile": dockerfile,
            "buildArgs": self.build_arg.into_iter().collect::<BTreeMap<_, _>>(),
            "target": self.target,
            "force": self.no_cache,
            "network": self.recording.network(),
        });
        let secrets = self.secret.iter().map(|secret| read_secret(secret));
        plan["secrets"] = secrets.collect::<Result<_>>()?;
        for (name, source) in &self.build_context {
            plan["buildContexts"][name] = named_context(api, source).await?;
        }
        if let Some(image) = &self.image {
            plan["fromImage"] = image_for_node(api, image).await?.into();
        }
        if !may_take_files(&dockerfile) {
            match self.blueprint.clone().build(api, &self.name, plan.clone()).await {
                Err(error) if error.to_string().contains(NO_CONTEXT) => {
                    output::tell("The base's ONBUILD takes files. Building again, with the directory.");
                }
                outcome => return outcome,
            }
        }
        let rules = [file.with_added_extension("dockerignore"), directory.join(".dockerignore")];
        plan["contextHash"] =
            upload(api, context::pack(&directory, &context::read_ignored(&rules)?)?).await?.into();
        self.blueprint.build(api, &self.name, plan).await
    }
}

/// If not, its directory is not sent: that may be a home directory.
fn may_take_files(dockerfile: &str) -> bool {
    dockerfile.to_lowercase().split_whitespace().any(|word| {
        let is_other_mount =
            ["cache", "secret", "ssh", "tmpfs"].iter().any(|kind| word.contains(&format!("type={kind}")));
        ["copy", "add"].contains(&word.trim_end_matches(['\\', '`']))
            || word.starts_with("--mount") && !is_other_mount
    })
}

/// Its ID, and its contents in base64. With only an ID, it is the variable of that name, or else the file.
fn read_secret(flag: &str) -> Result<(String, String)> {
    let (mut id, mut source, mut is_variable) = (None, None, None);
    for option in flag.split(',') {
        match option.trim().split_once('=') {
            Some(("id", value)) => id = Some(value),
            Some(("src" | "source", value)) => source = Some(value),
            Some(("env", value)) => (source, is_variable) = (Some(value), Some(true)),
            Some(("type", kind @ ("env" | "file"))) => is_variable = Some(kind == "env"),
            // It is not quoted, in case it is the secret itself.
            _ => bail!("--secret takes id=ID,src=FILE or id=ID,env=VARIABLE"),
        }
    }
    let id = id.context("--secret needs an id")?;
    let name = source.unwrap_or(id);
    let secret = if is_variable.unwrap_or(source.is_none() && std::env::var_os(id).is_some()) {
        std::env::var_os(name)
            .with_context(|| format!("the variable of the secret {id} is not set"))?
            .into_encoded_bytes()
    } else {
        std::fs::read(name).with_context(|| format!("cannot read the file of the secret {id}"))?
    };
    Ok((id.into(), BASE64_STANDARD.encode(secret)))
}

async fn named_context(api: &Api, source: &str) -> Result<Value> {
    Ok(match source.split_once("://") {
        Some(("docker-image", image)) => json!({ "image": image_for_node(api, image).await? }),
        Some(("template", _)) => json!({ "image": source }),
        Some(("oci-layout", layout)) => {
            json!({ "image": image_for_node(api, &format!("oci:{layout}")).await? })
        }
        Some(_) => bail!("--build-context takes a directory or an image, not {source}; ADD takes an address"),
        None => {
            let directory = Path::new(source);
            ensure!(directory.is_dir(), "--build-context: {source} is not a directory");
            let ignored = context::read_ignored(&[directory.join(".dockerignore")])?;
            json!({ "filesHash": upload(api, context::pack(directory, &ignored)?).await? })
        }
    })
}
