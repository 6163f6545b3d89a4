//! What each device shows, kept as `TOKEN.json` for the process that comes after this one.
//!
//! A record is written before its device is added and removed after it is deleted, so no device of ours
//! is ever without one. Records are not synced: a power cut takes the devices too.

use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::{fs, io};

use aenv_common::parse_versioned;
use serde::{Deserialize, Serialize};

use crate::protocol::{Spec, Token};

const VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Record {
    version: u32,
    spec: Spec,
}

pub struct Records(PathBuf);

impl Records {
    pub fn new(dir: &Path) -> Self {
        Self(dir.to_owned())
    }

    pub fn tokens(&self) -> io::Result<HashSet<Token>> {
        let token = |entry: io::Result<fs::DirEntry>| {
            Token::from_str_radix(entry.ok()?.file_name().to_str()?.strip_suffix(".json")?, 16).ok()
        };
        Ok(fs::read_dir(&self.0)?.filter_map(token).collect())
    }

    pub fn write(&self, token: Token, spec: &Spec) -> io::Result<()> {
        fs::write(self.path(token), serde_json::to_vec(&Record { version: VERSION, spec: spec.clone() })?)
    }

    pub fn read(&self, token: Token) -> io::Result<Spec> {
        let record = parse_versioned::<Record>(&fs::read(self.path(token))?, VERSION);
        Ok(record.map_err(|problem| io::Error::other(format!("its record {problem}")))?.spec)
    }

    pub fn remove(&self, token: Token) {
        let _ = fs::remove_file(self.path(token));
    }

    fn path(&self, token: Token) -> PathBuf {
        self.0.join(format!("{token:016x}.json"))
    }
}
