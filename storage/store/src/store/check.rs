//! Reading every byte that the node and its repository hold, to name what is damaged.

use aenv_common::lock;
use aenv_repo::{Checked, Damage};

use super::Store;
use crate::{Layer, Result};

impl Store {
    /// Checks the repository and the local layers. Those that are stored are mended on the way.
    pub fn check(&self) -> Result<Checked> {
        let link = self.0.home.link()?;
        link.confirm()?;
        let mut checked = link.config.repository.check()?;
        checked.damage.extend(self.0.home.known_layers().iter().filter_map(|layer| self.damage_to(layer)));
        Ok(checked)
    }

    fn damage_to(&self, layer: &Layer) -> Option<Damage> {
        let verify = || if layer.is_remote() { Ok(()) } else { layer.verify() };
        let error = Some(layer).filter(|layer| !layer.is_remote())?.index().and_then(|_| verify()).err()?;
        let saved = lock(&self.0.saved);
        let users = saved.iter().filter(|(_, pins)| pins.layers().contains(layer));
        let mut needed_by: Vec<_> = users.map(|(key, _)| key.clone()).collect();
        needed_by.sort();
        Some(Damage { key: layer.path().display().to_string(), problem: error.to_string(), needed_by })
    }
}
