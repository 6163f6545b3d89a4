//! `aenv volume`.

use std::process::ExitCode;

use anyhow::Result;
use clap::Subcommand;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{for_each, values};
use crate::client::Api;
use crate::client::segment;
use crate::output::{self, Format};

#[derive(Subcommand)]
pub enum Command {
    /// Create a volume, and print its ID
    Create {
        /// Its name: letters, digits, - and _
        #[arg(required_unless_present = "name_flag")]
        name: Option<String>,
        #[arg(long = "name", hide = true, conflicts_with = "name")]
        name_flag: Option<String>,
        /// Its size, in MiB or as in 2GiB; only what is written takes space [default: 64GiB]
        #[arg(long, visible_alias = "size", value_name = "SIZE", value_parser = values::mebibytes)]
        size_mb: Option<u32>,
        /// For one sandbox that writes, or for many that read
        #[arg(long, value_parser = ["exclusive", "ro"], ignore_case = true, default_value = "exclusive")]
        mode: String,
        /// Clone this volume
        #[arg(long, value_name = "VOLUME", conflicts_with = "image")]
        from_volume: Option<String>,
        /// Start with the files of an OCI image
        #[arg(long)]
        image: Option<String>,
    },
    /// List volumes
    #[command(visible_alias = "ls")]
    List {
        #[command(flatten)]
        format: Format,
    },
    /// Print all about a volume as JSON, with the token for its content API
    Inspect {
        /// Its name or ID
        volume: String,
    },
    /// Delete volumes that no sandbox has mounted
    #[command(visible_alias = "rm")]
    Delete {
        /// Their names or IDs
        #[arg(required = true)]
        volumes: Vec<String>,
    },
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Volume {
    #[serde(rename = "volumeID")]
    id: String,
    name: String,
    #[serde(rename = "sizeMB")]
    size_mb: u64,
    mode: String,
    status: String,
    mounted_by: Vec<String>,
}

fn path(volume: &str) -> String {
    format!("/volumes/{}", segment(volume.trim()))
}

impl Command {
    pub async fn run(self, api: &Api) -> Result<ExitCode> {
        match self {
            Self::Create { name, name_flag, size_mb, mode, from_volume, mut image } => {
                if let Some(name) = &image {
                    image = Some(super::template::image_for_node(api, name).await?);
                }
                let request = json!({
                    "name": name.or(name_flag),
                    "sizeMB": size_mb,
                    "mode": mode.to_ascii_lowercase(),
                    "fromVolume": from_volume,
                    "image": image,
                });
                output::line(output::inert(&api.post::<Volume>("/volumes", &request).await?.id))?;
            }
            Self::List { format } if format.is_json() => {
                output::json(&api.list::<Value>("/volumes", &[]).await?)?
            }
            Self::List { .. } => list(api.list("/volumes", &[]).await?)?,
            Self::Inspect { volume } => output::json(&api.get::<Value>(&path(&volume), &[]).await?)?,
            Self::Delete { volumes } => {
                let delete = async |volume: &str| {
                    api.delete(&path(volume)).await.map(|()| format!("Deleted {volume}."))
                };
                return Ok(for_each(&volumes, delete).await);
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn list(volumes: Vec<Volume>) -> Result<()> {
    if volumes.is_empty() {
        output::tell("No volumes. Make one with `aenv volume create NAME`.");
        return Ok(());
    }
    let row = |Volume { id, name, size_mb, mode, status, mounted_by }| {
        let holders = match mounted_by.len() {
            0 | 1 => mounted_by.concat(),
            count => format!("{count} sandboxes"),
        };
        [id, name, output::bytes(size_mb.saturating_mul(1 << 20)), mode, status, holders]
    };
    Ok(output::table(["ID", "NAME", "SIZE", "MODE", "STATUS", "MOUNTED BY"], volumes.into_iter().map(row))?)
}
