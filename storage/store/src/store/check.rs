//! Reading every byte that the node and its repository hold, to name what is damaged.

use aenv_repo::{Checked, Damage};

use super::Store;
use crate::{Layer, Result};

impl Store {
    /// Checks the repository and the local layers. Those that are stored are repaired on the way.
    /// `users` names the records that need a layer.
    pub fn check(&self, users: impl Fn(&Layer) -> Vec<String>) -> Result<Checked> {
        let upstream = self.0.root.upstream()?;
        upstream.confirm()?;
        let mut checked = upstream.config.repository.check()?;
        checked.damage.extend(self.0.root.known_layers().iter().filter_map(|layer| damage_to(layer, &users)));
        Ok(checked)
    }
}

fn damage_to(layer: &Layer, users: impl Fn(&Layer) -> Vec<String>) -> Option<Damage> {
    let verify = || if layer.is_remote() { Ok(()) } else { layer.verify() };
    let error = Some(layer).filter(|layer| !layer.is_remote())?.index().and_then(|_| verify()).err()?;
    Some(Damage {
        key: layer.path().display().to_string(),
        problem: error.to_string(),
        needed_by: users(layer),
    })
}
