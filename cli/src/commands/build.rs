//! `aenv build`: sends a Dockerfile and its context to the node.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use serde_json::json;

use super::context::{self, Ignored};
use super::template::{Blueprint, image_for_node, upload};
use super::values;
use crate::client::Api;

#[derive(Args)]
pub struct Build {
    /// The directory that COPY and ADD take files from; or a Dockerfile, in that directory
    #[arg(value_name = "DIR", default_value = ".")]
    context: PathBuf,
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
    blueprint: Blueprint,
}

impl Build {
    pub async fn run(self, api: &Api) -> Result<()> {
        let (directory, file) = if self.context.is_file() {
            (Path::new(".").join(&self.context).with_file_name(""), self.context)
        } else {
            let usual = ["Dockerfile", "dockerfile", "Containerfile"].map(|name| self.context.join(name));
            (
                self.context,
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
