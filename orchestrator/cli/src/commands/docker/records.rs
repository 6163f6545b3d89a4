//! A directory of JSON files, one for each image or container. Each is `{"version": 1, "record": ...}`, replaced whole.

use std::fs::{self, DirBuilder};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Versioned<T> {
    version: u32,
    record: T,
}

pub struct Records(PathBuf);

impl Records {
    pub fn open(directory: PathBuf) -> Result<Records> {
        // A container's variables may be secrets.
        let made = DirBuilder::new().recursive(true).mode(0o700).create(&directory);
        made.with_context(|| format!("cannot make {}", directory.display()))?;
        Ok(Records(directory))
    }

    pub fn load<T: DeserializeOwned>(&self) -> Result<Vec<T>> {
        let read = |path: &Path| {
            let Versioned::<Value> { version, record } = serde_json::from_slice(&fs::read(path)?)?;
            ensure!(version == VERSION, "its version is {version}, and this aenv knows {VERSION}");
            Ok(serde_json::from_value(record)?)
        };
        let paths = fs::read_dir(&self.0)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        let files = paths.iter().filter(|path| path.extension().is_some_and(|extension| extension == "json"));
        files.map(|path| read(path).with_context(|| format!("cannot read {}", path.display()))).collect()
    }

    pub fn save(&self, id: &str, record: &impl Serialize) -> Result<()> {
        let save = || {
            let mut file = tempfile::NamedTempFile::new_in(&self.0)?;
            file.write_all(&serde_json::to_vec(&Versioned { version: VERSION, record })?)?;
            file.as_file().sync_data()?;
            anyhow::Ok(file.persist(self.0.join(format!("{id}.json")))?)
        };
        save().map(drop).with_context(|| format!("cannot write in {}", self.0.display()))
    }

    pub fn remove(&self, id: &str) -> Result<()> {
        match fs::remove_file(self.0.join(format!("{id}.json"))) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            removed => Ok(removed?),
        }
    }
}
