//! The part of a build's request that describes a Compose project.

use std::collections::BTreeMap;

use aenv_build::{Compose, Plan};
use serde::Deserialize;
use utoipa::ToSchema;

use crate::error::{ApiError, ApiResult};

#[derive(Deserialize, ToSchema)]
pub struct ComposeProject {
    /// The Compose files, as paths in the upload. Later ones override earlier ones.
    files: Vec<String>,
    /// What the uploaded directory is called, and so by default the project. Without it, `app`.
    directory: Option<String>,
    /// Variables for Compose, as if from a shell. The template's sandboxes have them too.
    env: Option<BTreeMap<String, String>>,
}

impl ComposeProject {
    pub fn plan(
        self,
        context: Option<String>,
        arguments: Option<BTreeMap<String, String>>,
        image: Option<String>,
    ) -> ApiResult<Plan> {
        let compose = Compose {
            context: context
                .ok_or_else(|| ApiError::invalid("compose needs the contextHash of its directory"))?,
            directory: self.directory.unwrap_or_else(|| "app".into()),
            files: self.files,
            variables: self.env.unwrap_or_default(),
            arguments: arguments.unwrap_or_default(),
            image,
        };
        Ok(compose.plan()?)
    }
}
