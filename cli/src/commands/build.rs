//! `aenv build`: sends a Dockerfile and its context to the node.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use serde_json::json;

use super::compose::{self, Compose};
use super::context::{self, Ignored};
use super::template::{Blueprint, image_for_node, upload};
use super::values;
use crate::client::Api;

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
    compose: Compose,
    #[command(flatten)]
    blueprint: Blueprint,
}

impl Build {
    pub async fn run(mut self, api: &Api) -> Result<()> {
        if self.compose.is_wanted() {
            let mut plan = self.compose.plan(api, self.context.as_deref()).await?;
            (plan["buildArgs"], plan["force"]) = (self.build_arg.into_iter().collect(), self.no_cache.into());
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
        let rules = [file.with_added_extension("dockerignore"), directory.join(".dockerignore")]
            .into_iter()
            .find(|path| path.exists());
        let ignored =
            Ignored::parse(&rules.map(|path| context::read_text(&path)).transpose()?.unwrap_or_default())?;
        let mut plan = json!({
            "dockerfile": dockerfile,
            "buildArgs": self.build_arg.into_iter().collect::<BTreeMap<_, _>>(),
            "target": self.target,
            "force": self.no_cache,
        });
        if dockerfile
            .split_whitespace()
            .any(|word| ["copy", "add"].contains(&word.trim_end_matches(['\\', '`']).to_lowercase().as_str()))
        {
            plan["contextHash"] = upload(api, context::pack(&directory, &ignored)?).await?.into();
        }
        if let Some(image) = &self.image {
            plan["fromImage"] = image_for_node(api, image).await?.into();
        }
        self.blueprint.build(api, &self.name, plan).await
    }
}
