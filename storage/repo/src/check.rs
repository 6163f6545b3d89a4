//! Reading every manifest and every byte of every layer, to name what is damaged.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};

use aenv_cache::CHUNK;
use aenv_common::in_parallel;

use crate::layers::{LAYERS, layer_of};
use crate::records::RECORDS;
use crate::{Error, Listed, PARALLEL, Repository, Result};

/// How much one request reads.
const STEP: u64 = 16 * CHUNK;

/// What a check found.
#[derive(Debug, Default)]
pub struct Checked {
    /// How many manifests there are.
    pub records: usize,
    /// How many layers.
    pub layers: usize,
    /// Their size.
    pub bytes: u64,
    /// All that is not whole.
    pub damage: Vec<Damage>,
}

/// An object that is damaged or missing.
#[derive(Debug)]
pub struct Damage {
    /// Its key.
    pub key: String,
    /// A sentence that says what is wrong.
    pub problem: String,
    /// The manifests that name it, and the nodes that hold it.
    pub needed_by: Vec<String>,
}

impl Repository {
    /// Checks everything. A back end that does not answer fails the check, and counts as no damage.
    pub fn check(&self) -> Result<Checked> {
        self.identity()?;
        let mut checked = Checked::default();
        let mut users = BTreeMap::<String, Vec<String>>::new();
        let read = |Listed { key, .. }| match self.manifest_at(&key) {
            Err(error @ Error::Io { .. }) => Err(error),
            manifest => {
                Ok((key, manifest.map(|found| found.map(|found| found.own_layers().cloned().collect()))))
            }
        };
        for (key, layers) in in_parallel(self.list(RECORDS)?, PARALLEL, read)? {
            checked.records += 1;
            let layers: Option<Vec<_>> = layers.unwrap_or_else(|error| {
                checked.damage.push(Damage {
                    key: key.clone(),
                    problem: error.to_string(),
                    needed_by: vec![],
                });
                None
            });
            for layer in layers.iter().flatten() {
                users.entry(self.layer_key(layer)?).or_default().push(key.clone());
            }
        }

        let layers = self.list(LAYERS)?;
        (checked.layers, checked.bytes) = (layers.len(), layers.iter().map(|layer| layer.bytes).sum());
        let mut problems: BTreeMap<String, Option<String>> =
            users.keys().map(|key| (key.clone(), Some(format!("{key} is missing")))).collect();
        let verify = |layer: Listed| match self.verify(&layer) {
            Ok(()) => Ok(Some((layer.key, None))),
            Err(error) if error.kind() == ErrorKind::InvalidData => {
                Ok(Some((layer.key, Some(error.to_string()))))
            }
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            Err(error) => Err(self.failed("check", &layer.key)(error)),
        };
        problems.extend(in_parallel(layers, 8, verify)?.into_iter().flatten());

        let holds = self.holds()?;
        for (key, problem) in problems {
            let Some(problem) = problem else { continue };
            let named_by = users.remove(&key).unwrap_or_default();
            let mut needed_by = self.still_naming(&key, &named_by)?;
            // Its records may have been deleted, and it collected, while we read.
            if named_by.is_empty() || !needed_by.is_empty() {
                needed_by
                    .extend(holds.iter().filter(|hold| hold.1 == key).map(|hold| format!("node {}", hold.0)));
                checked.damage.push(Damage { key, problem, needed_by });
            }
        }
        Ok(checked)
    }

    fn verify(&self, object: &Listed) -> io::Result<()> {
        let problem = || format!("{} has a name or a size that no layer has", object.key);
        let layer = layer_of(object).ok_or_else(|| io::Error::new(ErrorKind::InvalidData, problem()))?;
        let origin = self.origin(&layer)?;
        for at in (0..layer.bytes).step_by(STEP as usize) {
            let bytes = origin.fetch(at..layer.bytes.min(at + STEP))?;
            (at / CHUNK..)
                .zip(bytes.chunks(CHUNK as usize))
                .try_for_each(|(chunk, bytes)| origin.verify(chunk, bytes))?;
        }
        Ok(())
    }

    fn still_naming(&self, layer: &str, records: &[String]) -> Result<Vec<String>> {
        let names = |record: &String| {
            let manifest = self.manifest_at(record)?.unwrap_or_default();
            let is_named = manifest.own_layers().any(|own| self.layer_key(own).is_ok_and(|key| key == layer));
            Ok(is_named.then(|| record.clone()))
        };
        Ok(in_parallel(records, PARALLEL, names)?.into_iter().flatten().collect())
    }
}
