//! The request that starts a build, and the plan that it stands for.

use std::collections::BTreeMap;

use aenv_build::{Dockerfile, Init, NamedContext, Plan, Secrets};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use utoipa::ToSchema;

use super::compose::ComposeProject;
use super::images::RegistryAccount;
use super::network_rules::RecordingChoice;
use crate::error::{ApiError, ApiResult};

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuildStep {
    /// RUN, COPY, ENV, WORKDIR or USER.
    r#type: String,
    args: Option<Vec<String>>,
    files_hash: Option<String>,
    /// Runs it, and all after it, even if they are cached.
    force: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub enum BuildContext {
    /// An image, or a template as `template://NAME`.
    Image(String),
    /// The hash of an upload.
    FilesHash(String),
}

impl BuildContext {
    fn named((name, context): (String, BuildContext)) -> (String, NamedContext) {
        match context {
            BuildContext::Image(image) => (name, NamedContext::Image(image)),
            BuildContext::FilesHash(hash) => (name, NamedContext::Files(hash)),
        }
    }
}

fn decoded((id, base64): (String, String)) -> ApiResult<(String, Vec<u8>)> {
    // The decoder's own error quotes a byte of the secret.
    let secret = BASE64_STANDARD.decode(base64).ok();
    let secret =
        secret.ok_or_else(|| ApiError::invalid(format!("the secret {id:.200?} is not in base64")))?;
    Ok((id, secret))
}

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct BuildStart {
    /// With `dockerfile`, it replaces the first stage's image.
    from_image: Option<String>,
    /// The template to start from, in place of an image.
    from_template: Option<String>,
    /// An account for the registry of `fromImage`.
    from_image_registry: Option<RegistryAccount>,
    /// Runs every step, even if it is cached.
    force: Option<bool>,
    /// E2B's steps, in place of a `dockerfile`.
    steps: Option<Vec<BuildStep>>,
    /// A Dockerfile's text, in place of `steps`.
    dockerfile: Option<String>,
    /// The hash of the upload that holds its context.
    context_hash: Option<String>,
    /// What stands in for the images and the stages with these names.
    build_contexts: Option<BTreeMap<String, BuildContext>>,
    /// By their IDs, in base64. They are not stored.
    secrets: Option<BTreeMap<String, String>>,
    /// Values for the Dockerfile's `ARG`s.
    build_args: Option<BTreeMap<String, String>>,
    /// Its stage to build.
    target: Option<String>,
    /// A Compose project, in place of `steps` or a `dockerfile`. `contextHash` holds its directory, and
    /// `fromImage` replaces the Debian on which Docker runs.
    compose: Option<ComposeProject>,
    /// PID 1 of its sandboxes: `systemd`, the path of another init in the image, or `none` for the guest daemon.
    init: Option<String>,
    /// Runs before the template is captured, and goes on in its sandboxes.
    start_cmd: Option<String>,
    /// False leaves a Dockerfile's `ENTRYPOINT` and `CMD` unstarted, as in an image.
    starts_cmd: Option<bool>,
    /// Is tried until it succeeds; then the template is captured.
    ready_cmd: Option<String>,
    /// The template is ready once this port answers.
    ready_port: Option<u16>,
    /// Holds for the build alone, and not for the template's sandboxes.
    network: Option<BuildNetwork>,
}

#[derive(Deserialize, ToSchema)]
pub struct BuildNetwork {
    /// A recording that the steps' HTTP exchanges are added to, or that answers in place of the internet.
    recording: Option<RecordingChoice>,
}

impl BuildStart {
    pub fn plan(self) -> ApiResult<Plan> {
        let [image, template] =
            [self.from_image, self.from_template].map(|name| name.filter(|name| !name.is_empty()));
        let steps = self.steps.unwrap_or_default();
        let for_dockerfile = [
            ("target", self.target.as_ref().is_some_and(|target| !target.is_empty()), false),
            (
                "buildContexts",
                self.build_contexts.as_ref().is_some_and(|contexts| !contexts.is_empty()),
                false,
            ),
            ("buildArgs", self.build_args.as_ref().is_some_and(|arguments| !arguments.is_empty()), true),
            ("contextHash", self.context_hash.as_ref().is_some_and(|hash| !hash.is_empty()), true),
        ];
        for (field, is_given, serves_compose) in for_dockerfile {
            if is_given && self.dockerfile.is_none() && !(serves_compose && self.compose.is_some()) {
                return Err(ApiError::invalid(format!("{field} needs a dockerfile")));
            }
        }
        let mut plan = match self.dockerfile {
            text if let Some(compose) = self.compose => {
                if text.is_some() || template.is_some() || !steps.is_empty() {
                    return Err(ApiError::invalid(
                        "compose goes without a dockerfile, steps and fromTemplate",
                    ));
                }
                compose.plan(self.context_hash, self.build_args, image)?
            }
            Some(_) if template.is_some() || !steps.is_empty() => {
                return Err(ApiError::invalid("a dockerfile goes without steps and fromTemplate"));
            }
            Some(text) => {
                let arguments = self.build_args.unwrap_or_default();
                let named_contexts =
                    self.build_contexts.into_iter().flatten().map(BuildContext::named).collect();
                Dockerfile {
                    text,
                    context: self.context_hash,
                    named_contexts,
                    arguments,
                    target: self.target,
                    image,
                }
                .plan()?
            }
            None => Plan::from(image.as_deref(), template.as_deref())?,
        };
        for step in steps {
            plan.add_step(
                &step.r#type,
                &step.args.unwrap_or_default(),
                step.files_hash,
                step.force == Some(true),
            )?;
        }
        plan.start_with(self.start_cmd.as_deref(), self.ready_cmd.as_deref(), self.ready_port);
        plan.init = Init::parse(self.init.as_deref())?;
        plan.secrets =
            Secrets::new(self.secrets.into_iter().flatten().map(decoded).collect::<ApiResult<_>>()?)?;
        plan.recording =
            self.network.and_then(|network| network.recording).map(RecordingChoice::checked).transpose()?;
        plan.is_forced = self.force == Some(true);
        plan.starts_cmd = self.starts_cmd != Some(false);
        plan.account = self.from_image_registry.map(RegistryAccount::credentials).transpose()?;
        Ok(plan)
    }
}
