//! ADD of an address. A guest of the template `base` fetches it: that has curl and git, and may reach only
//! what any sandbox may.

use std::collections::BTreeMap;
use std::sync::Mutex;

use aenv_common::lock;
use aenv_image::{Hasher, clean_path};
use aenv_types::GuestSetup;

use super::files::hashed;
use super::{Run, flag};
use crate::copy::Selections;
use crate::plan::Copy;
use crate::remote::Remote;
use crate::{Result, invalid};

/// Where the scripts leave what they fetch.
const DIRECTORY: &str = "/added";
const DOWNLOAD: &str = include_str!("download.sh");
const CLONE: &str = include_str!("clone.sh");

impl Run<'_> {
    /// Also adds to a cache key what tells this from a later version at the same address.
    pub(super) async fn download(
        &self,
        remote: &Remote,
        copy: &Copy,
        checksum: &str,
        hasher: &mut Hasher,
    ) -> Result<Selections> {
        let authorization = remote.authorization(&self.plan.secrets).unwrap_or_default();
        let server;
        let (script, url, mut variables) = match remote {
            Remote::File { url, .. } => {
                let sha256 = checksum.trim_start_matches("sha256:");
                if !checksum.is_empty()
                    && (sha256.len() != 64 || !sha256.bytes().all(|byte| byte.is_ascii_hexdigit()))
                {
                    return Err(invalid("a download's --checksum is sha256: and 64 hex digits"));
                }
                (DOWNLOAD, url, vec![("SHA256", sha256)])
            }
            Remote::Git(git) => {
                let keeps_git_dir = git.keeps_git_dir.unwrap_or(copy.keeps_git_dir);
                server = git.server();
                let variables = vec![
                    ("SERVER", &*server),
                    ("REFERENCE", &git.reference),
                    ("CHECKSUM", git.checksum.as_deref().filter(|_| checksum.is_empty()).unwrap_or(checksum)),
                    ("KEEP_GIT_DIR", flag(keeps_git_dir && clean_path(git.directory.as_bytes()).is_empty())),
                    ("SKIP_SUBMODULES", flag(git.skips_submodules)),
                ];
                (CLONE, &git.url, variables)
            }
        };
        variables.extend([("URL", &**url), ("AUTHORIZATION", &authorization), ("DIRECTORY", DIRECTORY)]);
        let env = BTreeMap::from_iter(variables.into_iter().map(|(name, value)| (name.into(), value.into())));
        let setup = GuestSetup { env, default_user: Some("root".into()), ..Default::default() };
        let (helper, last_line) =
            (self.builder.0.node.build_vm_of_base(&self.egress()).await?, Mutex::new(String::new()));
        let output = |line: &str| {
            line.clone_into(&mut lock(&last_line));
            self.output(line);
        };
        let outcome = helper.run(&["/bin/sh", "-c", script].map(Into::into), &setup, &output).await;
        outcome.map_err(|error| invalid(format!("cannot fetch {url}: {error}")))?;
        match remote {
            Remote::File { name, .. } => {
                let file = self.fetch(&helper, DIRECTORY, "file", false).await?.changed(|file| {
                    file.rename(name);
                    file.may_unpack = copy.unpacks == Some(true);
                });
                hashed(file, hasher).await
            }
            Remote::Git(git) => {
                // That names the commit. Two clones of it differ in their `.git`.
                hasher.add(&*lock(&last_line));
                self.fetch(&helper, DIRECTORY, &git.directory, false).await
            }
        }
    }
}
