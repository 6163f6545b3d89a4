//! From a disk to an image.
//!
//! An image is for others, so it has the files and the template's settings and nothing else: no variable that a
//! create gave, and none of the bytes that earlier layers, free blocks or the journal still hold.

use aenv_catalog::Kind;
use aenv_image::{Credentials, RunConfig};
use aenv_store::Stack;

use crate::images::{add_layer, readers};
use crate::{Builder, Result};

impl Builder {
    /// Pushes the root disk of a template or a snapshot as an OverlayBD image. Gives its name and digest.
    pub async fn export(
        &self,
        reference: &str,
        image: String,
        account: Option<Credentials>,
    ) -> Result<String> {
        let (this, node) = (self.clone(), &self.0.node);
        let entry = node.snapshots().find(reference).await?;
        let (env, setup) = (node.snapshots().template_env(&entry.record), &entry.record.guest);
        let config = RunConfig {
            env: Some(env.iter().map(|(name, value)| format!("{name}={value}")).collect()),
            user: setup.default_user.clone(),
            working_dir: setup.default_workdir.clone(),
            ..match &entry.record.kind {
                Kind::Template { config: Some(config), .. } => (**config).clone(),
                _ => RunConfig::default(),
            }
        };
        let disk = node.scrubbed(node.disk_of(&entry).await?).await?;
        let push = move || {
            let stack = aenv_overlaybd::Stack::new(readers(&disk)?)?;
            let merged = add_layer(&this.0.store, Stack::new(), |out| Ok(stack.compact(out)?))?;
            let (settings, scratch) = (&this.0.config.registries, this.0.uploads.directory());
            Ok(aenv_image::push(settings, &image, account, (&readers(&merged)?, &config), scratch)?)
        };
        self.0.calling.run(push).await
    }
}
