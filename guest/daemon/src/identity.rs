//! Who the sandbox is, as the server says after each boot and restore, and who a request is made as.

use crate::accounts::{Account, Accounts};
use crate::error::{Code, Result};
use aenv_guest_protocol::Init;
use std::collections::BTreeMap;
use std::path::PathBuf;
use std::rc::Rc;

/// Who this sandbox is.
pub struct Identity {
    pub access_token: Option<String>,
    pub variables: BTreeMap<String, String>,
    default_user: Option<String>,
    default_workdir: Option<String>,
}

impl From<Init> for Identity {
    fn from(init: Init) -> Self {
        let mut variables = init.env;
        variables.insert("E2B_SANDBOX".into(), "true".into());
        variables.insert("E2B_SANDBOX_ID".into(), init.sandbox_id);
        variables.insert("E2B_TEMPLATE_ID".into(), init.template_id);
        Self {
            access_token: init.access_token,
            variables,
            default_user: init.default_user.filter(|user| !user.is_empty()),
            default_workdir: init.default_workdir.filter(|directory| !directory.is_empty()),
        }
    }
}

/// A request's sandbox and account.
pub struct Caller {
    pub identity: Rc<Identity>,
    pub account: Account,
}

impl Caller {
    pub fn new(identity: Rc<Identity>, user: Option<&str>) -> Result<Self> {
        let accounts = Accounts::load();
        let user = user.filter(|user| !user.is_empty()).or(identity.default_user.as_deref());
        let account = match user {
            Some(user) => accounts.find(user),
            None => accounts.find("user").or_else(|| accounts.find("root")),
        };
        let unknown =
            || Code::Unauthenticated.because(format!("invalid username: '{}'", user.unwrap_or("user")));
        Ok(Self { account: account.ok_or_else(unknown)?, identity })
    }

    /// The absolute path that a request means; an empty one is the working directory.
    pub fn resolve(&self, path: &str) -> PathBuf {
        let workdir = self.identity.default_workdir.as_deref().unwrap_or_default();
        self.account.resolve(if path.is_empty() { workdir } else { path })
    }
}
