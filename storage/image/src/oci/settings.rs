//! Which registries a node uses, and as whom.

use std::io::Write;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::reference::{DOCKER_HUB, canonical_host};
use crate::error::{Error, Result};

const DOCKER_HUB_SERVER: &str = "https://index.docker.io/v1/";

/// The operator's settings. Hosts may have a port.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Registries {
    /// The host for names that have none; Docker Hub if absent.
    pub default: Option<String>,
    /// Hosts, each with another that is asked first.
    pub mirrors: Vec<(String, String)>,
    /// The hosts that speak plain HTTP.
    pub insecure: Vec<String>,
    /// If there are any, the only hosts that clients may name.
    pub allowed: Vec<String>,
    /// Docker's `config.json`, as a path or as its text; by default it is where Docker has it.
    pub docker_config: Option<String>,
    /// The directory with the layouts and archives that clients may name.
    pub image_dir: Option<PathBuf>,
}

/// An account at a registry.
#[derive(Clone)]
pub struct Credentials {
    /// Its name.
    pub username: String,
    /// Its password or token.
    pub password: String,
}

impl Credentials {
    /// A credential helper gives this in place of a password, under a name that says so.
    pub(super) fn identity_token(&self) -> Option<&str> {
        (self.username == "<token>").then_some(&self.password)
    }

    pub(super) fn header(&self) -> String {
        format!("Basic {}", BASE64_STANDARD.encode(format!("{}:{}", self.username, self.password)))
    }
}

pub(super) fn lists(hosts: &[String], host: &str) -> bool {
    hosts.iter().any(|listed| canonical_host(listed) == host)
}

impl Registries {
    /// The file is read at each use, since tokens in it expire.
    fn docker_config(&self) -> Result<Value> {
        let unusable = |error: &dyn std::fmt::Display| {
            Error::Denied(format!("cannot read Docker's config file: {error}"))
        };
        let text = match self.docker_config.as_deref().map(|text| text.trim_start_matches('\u{feff}').trim())
        {
            Some(text) if text.starts_with('{') => text.to_owned(),
            Some(path) => std::fs::read_to_string(path).map_err(|error| unusable(&error))?,
            None => {
                let home = || Some(std::env::home_dir()?.join(".docker"));
                let directory = std::env::var_os("DOCKER_CONFIG").map(PathBuf::from).or_else(home);
                let text = directory
                    .and_then(|directory| std::fs::read_to_string(directory.join("config.json")).ok());
                text.unwrap_or_else(|| "{}".into())
            }
        };
        serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| unusable(&error))
    }

    pub(super) fn credentials(&self, host: &str) -> Result<Option<Credentials>> {
        let config = self.docker_config()?;
        let entry =
            |section: &str| config[section].as_object()?.iter().find(|(key, _)| canonical_host(key) == host);
        let account = |username: &Value, password: &Value| {
            Some(Credentials { username: username.as_str()?.into(), password: password.as_str()?.into() })
        };
        // As Docker does, the store is asked about any host, by the name that a login would have given it.
        let server = if host == DOCKER_HUB { DOCKER_HUB_SERVER } else { host };
        let server = entry("auths").map_or(server, |(server, _)| server);
        let helper =
            entry("credHelpers").map_or((server, &config["credsStore"]), |(own, helper)| (own, helper));
        let helped =
            helper.1.as_str().filter(|name| !name.is_empty()).and_then(|name| ask_helper(name, helper.0));
        Ok(helped.and_then(|answer| account(&answer["Username"], &answer["Secret"])).or_else(|| {
            let (_, entry) = entry("auths")?;
            let pair = entry["auth"].as_str().and_then(|encoded| BASE64_STANDARD.decode(encoded.trim()).ok());
            let Some(pair) = pair else { return account(&entry["username"], &entry["password"]) };
            let (username, password) = str::from_utf8(&pair).ok()?.split_once(':')?;
            let password = entry["identitytoken"].as_str().unwrap_or(password.trim_end_matches(['\r', '\n']));
            Some(Credentials { username: username.into(), password: password.into() })
        }))
    }
}

fn ask_helper(helper: &str, server: &str) -> Option<Value> {
    let mut command = Command::new(format!("docker-credential-{helper}"));
    let mut child = command.arg("get").stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().ok()?;
    // Its answer tells whether it heard.
    let _ = child.stdin.take()?.write_all(server.as_bytes());
    serde_json::from_slice(&child.wait_with_output().ok()?.stdout).ok()
}
