//! Which node to talk to, and with what key. There is no default that leads off this machine.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};

/// Saved as TOML, in the same place and with the same keys as AgentENV's.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Credentials {
    pub url: String,
    pub api_key: String,
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.trim().is_empty())
}

impl Credentials {
    /// Tidies what a person typed or pasted.
    pub fn new(url: &str, api_key: &str) -> Result<Self> {
        let (url, api_key) = (url.trim().trim_end_matches('/'), api_key.trim());
        let (scheme, rest) = url.split_once("://").unwrap_or(("http", url));
        let url = format!("{}://{rest}", scheme.to_ascii_lowercase());
        let is_web = |uri: hyper::Uri| matches!(uri.scheme_str(), Some("http" | "https"));
        ensure!(url.parse().is_ok_and(is_web), "{url:?} is not an http or https URL");
        ensure!(
            !api_key.is_empty() && api_key.bytes().all(|byte| byte.is_ascii_graphic()),
            "the API key is empty, or has a space or an odd character in it"
        );
        Ok(Self { url, api_key: api_key.to_owned() })
    }

    /// The first of: the node in `data_dir`, the SDKs' variables, the saved file, the default local node.
    pub fn find(data_dir: Option<&Path>) -> Result<Self> {
        if data_dir.is_none() {
            if let Some(url) = variable("E2B_API_URL") {
                let key = variable("E2B_API_KEY").context("E2B_API_URL is set, but E2B_API_KEY is not")?;
                return Self::new(&url, &key).context("in E2B_API_URL and E2B_API_KEY");
            }
            if let Some(saved) = Self::load()? {
                return Ok(saved);
            }
        }
        match Self::of_local_node(data_dir) {
            Err(error) if data_dir.is_none() => bail!("{error:#}, or name a remote one with `aenv auth`"),
            found => found,
        }
    }

    #[cfg(node)]
    fn of_local_node(data_dir: Option<&Path>) -> Result<Self> {
        let node = aenv_node::DataDir::new(data_dir)?.running()?;
        let key = node.api_key.context("the local node has no server; start it without --no-server")?;
        Self::new(&format!("http://127.0.0.1:{}", node.port), &key)
    }

    #[cfg(not(node))]
    fn of_local_node(_: Option<&Path>) -> Result<Self> {
        bail!("nodes run on Linux, on x86-64: set E2B_API_URL and E2B_API_KEY")
    }

    pub fn path() -> Result<PathBuf> {
        let configuration = variable("XDG_CONFIG_HOME").map(PathBuf::from);
        let configuration = configuration.or_else(|| Some(env::home_dir()?.join(".config")));
        Ok(configuration.context("HOME is not set")?.join("aenv/credentials"))
    }

    fn load() -> Result<Option<Self>> {
        let path = Self::path()?;
        let parsed = match fs::read_to_string(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            read => read.map_err(Into::into).and_then(|text| Self::parse(&text)),
        };
        parsed
            .map(Some)
            .with_context(|| format!("cannot use {} (`aenv auth` writes it anew)", path.display()))
    }

    fn parse(text: &str) -> Result<Self> {
        // The parser's full message quotes the line, which may be the key's.
        let saved: Self = toml::from_str(text).map_err(|error| anyhow::anyhow!("{}", error.message()))?;
        Self::new(&saved.url, &saved.api_key)
    }

    pub fn save(&self) -> Result<PathBuf> {
        let path = Self::path()?;
        let directory = path.parent().unwrap_or(&path);
        fs::create_dir_all(directory).with_context(|| format!("cannot create {}", directory.display()))?;
        // A temporary file is private to its owner from the start.
        let mut file = tempfile::NamedTempFile::new_in(directory)?;
        file.write_all(toml::to_string(self)?.as_bytes())?;
        file.persist(&path).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        let clean = Credentials::parse("url = \"https://node:8000\"\napi_key = \"e2b_00\"\n").unwrap();
        let untidy = "\u{feff}url = ' HTTPS://node:8000/ '  \r\n\r\n  api_key=\"e2b_00\\n\"\r\n";
        assert_eq!(Credentials::parse(untidy).unwrap(), clean);
    }

    #[test]
    fn a_broken_file_does_not_show_its_key() {
        let error = Credentials::parse("url = \"http://node\"\napi_key = e2b_secret\n").unwrap_err();
        assert!(!format!("{error:#}").contains("secret"), "{error:#}");
    }

    #[test]
    fn a_bare_address_is_http_and_other_schemes_are_refused() {
        assert_eq!(Credentials::new("node:8000", "key").unwrap().url, "http://node:8000");
        assert!(Credentials::new("ftp://node", "key").is_err());
        assert!(Credentials::new("http://node", "two words").is_err());
    }
}
