//! `aenv build --compose`: sends a Compose project's directory to the node, with what Compose would have
//! taken from this shell.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::{Value, json};

use super::context::{self, Ignored};
use super::template::upload;
use super::values;
use crate::client::Api;
use crate::output;

/// Docker's daemons and a few services do not fit in what suits one program.
pub const DEFAULT_MEBIBYTES: u32 = 2048;
/// In the order in which Compose looks for them.
const USUAL_FILES: [&str; 4] = ["compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml"];
const USUAL_OVERRIDES: [&str; 4] = [
    "compose.override.yml",
    "compose.override.yaml",
    "docker-compose.override.yml",
    "docker-compose.override.yaml",
];
const COMPOSE_SETTINGS: [&str; 2] = ["COMPOSE_PROFILES", "COMPOSE_PROJECT_NAME"];
/// The guest has its own.
const LOCAL_VARIABLES: [&str; 8] = ["HOME", "HOSTNAME", "LOGNAME", "PATH", "PWD", "SHELL", "TMPDIR", "USER"];
/// They would lead the guest's Docker astray, or put the node's key in a sandbox.
const LOCAL_PREFIXES: [&str; 3] = ["AENV_", "DOCKER_HOST", "E2B_"];

#[derive(Args)]
pub struct Compose {
    /// Build and start this Compose file's services, or those of a directory's; later files override
    #[arg(long = "compose", id = "compose", value_name = "FILE", conflicts_with_all = ["file", "target"])]
    files: Vec<PathBuf>,
    /// Set a variable for Compose, besides those of this shell that its files name
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = values::pair, requires = "compose")]
    env: Vec<(String, String)>,
}

/// The file itself, or the files that Compose would choose in a directory. A file may be a link.
fn files_at(path: &Path) -> Result<Vec<PathBuf>> {
    let missing = || format!("cannot read {}", path.display());
    if path.metadata().with_context(missing)?.is_file() {
        let directory = Path::new(".").join(path).with_file_name("").canonicalize()?;
        return Ok(vec![directory.join(path.file_name().with_context(missing)?)]);
    }
    let directory = path.canonicalize()?;
    let first = |names: [&str; 4]| names.iter().map(|name| directory.join(name)).find(|file| file.exists());
    let main = first(USUAL_FILES).with_context(|| format!("{} has no compose.yaml", path.display()))?;
    Ok([main].into_iter().chain(first(USUAL_OVERRIDES)).collect())
}

/// The variables whose values a Compose or env file asks for: `$NAME`, `${NAME}`, or a name with no value.
fn named_variables(text: &str) -> BTreeSet<&str> {
    let is_in_name = |c: char| c.is_ascii_alphanumeric() || c == '_';
    let mut names = BTreeSet::new();
    for line in text.lines().map(str::trim).filter(|line| !line.starts_with('#')) {
        let line = line.split(" #").next().unwrap_or(line).trim_end();
        // `$$` is a dollar sign.
        for after in line.split("$$").flat_map(|part| part.split('$').skip(1)) {
            names.extend(after.trim_start_matches('{').split(|c| !is_in_name(c)).next());
        }
        let list = line.split_once(": [").filter(|(key, _)| ["args", "environment"].contains(key));
        let items = list.map_or_else(|| vec![line], |(_, items)| items.split(',').collect());
        let bare = items.into_iter().map(|item| item.trim_matches([' ', '-', ':', ']', '"', '\'']));
        names.extend(bare.filter(|name| name.chars().all(is_in_name) && name.to_uppercase() == *name));
    }
    names.retain(|name| {
        !name.is_empty()
            && !LOCAL_VARIABLES.contains(name)
            && !LOCAL_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
    });
    names
}

impl Compose {
    pub fn is_wanted(&self) -> bool {
        !self.files.is_empty()
    }

    /// Uploads `directory`, or else the first file's, and gives the request that starts the build.
    pub async fn plan(self, api: &Api, directory: Option<&Path>) -> Result<Value> {
        let files = self.files.iter().map(|path| files_at(path)).collect::<Result<Vec<_>>>()?.concat();
        let home = files.first().and_then(|file| file.parent()).context("there is no Compose file")?;
        let directory = directory.unwrap_or(home);
        let root =
            directory.canonicalize().with_context(|| format!("cannot read {}", directory.display()))?;
        ensure!(root.is_dir(), "{} is not a directory", directory.display());
        let within = |file: &PathBuf| {
            file.strip_prefix(&root).map(|path| path.to_string_lossy().into_owned()).with_context(|| {
                format!("{} is outside {}; name a directory that holds it", file.display(), root.display())
            })
        };
        let names = files.iter().map(within).collect::<Result<Vec<_>>>()?;

        let sources = files.iter().cloned().chain(Some(home.join(".env")).filter(|path| path.is_file()));
        let texts = sources.map(|path| context::read_text(&path)).collect::<Result<Vec<_>>>()?;
        let named = texts.iter().flat_map(|text| named_variables(text)).chain(COMPOSE_SETTINGS);
        let mut variables: BTreeMap<_, _> =
            named.filter_map(|name| Some((name.to_owned(), std::env::var(name).ok()?))).collect();
        variables.retain(|name, _| self.env.iter().all(|(given, _)| given != name));
        if !variables.is_empty() {
            let names = Vec::from_iter(variables.keys().map(String::as_str)).join(", ");
            output::tell(format!("Taking from this shell: {names}."));
        }
        variables.extend(self.env);

        // A `.dockerignore` is about one service's build, and often names the Compose file itself.
        let hash = upload(api, context::pack(&root, &Ignored::default())?).await?;
        let directory = root.file_name().unwrap_or_default().to_string_lossy().replace(':', "");
        Ok(
            json!({ "contextHash": hash, "compose": { "files": names, "directory": directory, "env": variables } }),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_variables_that_a_file_asks_for_are_taken() {
        let text = "services:\r\n  web:\r\n    image: app:${TAG:-${fallback}}-$ARCH # $COMMENTED\r\n\
            # $ALSO_COMMENTED\r\n    command: echo $$IN_CONTAINER $$$PRICE $HOME $E2B_API_KEY\r\n\
            environment:\r\n      - LISTED\r\n      - SET=1\r\n      MAPPED:\r\n      GIVEN: 2\r\n\
            args: [INLINE, \"QUOTED\", OTHER=3]\r\n    test: [CMD, SOMETHING]\r\n";
        assert_eq!(
            Vec::from_iter(named_variables(text)),
            ["ARCH", "INLINE", "LISTED", "MAPPED", "PRICE", "QUOTED", "TAG", "fallback"]
        );
    }

    #[test]
    fn a_directory_means_its_usual_file_and_override() {
        let directory = tempfile::tempdir().unwrap();
        assert!(files_at(directory.path()).unwrap_err().to_string().contains("has no compose.yaml"));
        let names = ["docker-compose.yml", "docker-compose.override.yml"];
        let files = names.map(|name| directory.path().canonicalize().unwrap().join(name));
        files.iter().for_each(|file| std::fs::write(file, "").unwrap());
        assert_eq!(files_at(directory.path()).unwrap(), files);
        assert_eq!(files_at(&files[0]).unwrap(), files[..1]);
    }
}
