//! Turning a sandbox's rules into the headers of one request. Secrets are read anew for each.

use aenv_catalog::{EgressRecords, SecretRef};
use aenv_common::describe;
use aenv_egress::protocol::{Grant, Injection};
use aenv_types::{Invalid, Rule};

/// Of the headers that are set on one request, with their secrets.
const MAX_BYTES: usize = 32 << 10;

/// Refuses a header that no rule can set. Says whether its value holds a random placeholder, which is a credential.
pub fn check_header(name: &str, value: &str) -> Result<bool, Invalid> {
    if !aenv_egress::is_settable(name) {
        return Err(Invalid(format!("a rule cannot set the header {name:.100?}")));
    }
    if value.contains(|c: char| c.is_control() && c != '\t') {
        return Err(Invalid(format!(
            "the value of the header {name:.100} has a line break or another control character"
        )));
    }
    Ok(SecretRef::split(value)?.iter().any(|(_, reference)| matches!(reference, Some(SecretRef::Token(_)))))
}

/// The error is for the guest to read, so it names a secret at most.
pub(crate) async fn grant(id: u64, rules: &[Rule], records: &EgressRecords) -> Result<Grant, String> {
    let (mut grant, mut bytes) = (Grant { id, headers: Vec::new(), secrets: Vec::new() }, 0);
    for (name, sealed) in rules.iter().flat_map(|rule| &rule.headers) {
        let failed = |why: String| format!("the rule's header {name} cannot be set: {why}");
        let template = records.keyring.open(sealed).map_err(|error| failed(describe(&error)))?;
        let (mut value, mut replaces) = (String::new(), None);
        for (plain, reference) in SecretRef::split(&template).map_err(|error| failed(error.0))? {
            value += plain;
            let Some(reference) = reference else { continue };
            let secret = records.secrets.value(reference).await.map_err(|error| {
                tracing::warn!("a secret cannot be read: {}", describe(&error));
                failed("the node cannot read its secret, and has logged why".into())
            })?;
            let secret = secret.ok_or_else(|| match reference {
                SecretRef::Name(name) => failed(format!("no secret has the name {name}")),
                SecretRef::Token(_) => failed("no secret has its placeholder".into()),
            })?;
            replaces = replaces.or(matches!(reference, SecretRef::Token(_)).then(|| template.clone()));
            value += &secret;
            grant.secrets.push(secret);
            if value.len() > MAX_BYTES {
                break;
            }
        }
        bytes += name.len() + value.len();
        if bytes > MAX_BYTES {
            return Err(failed(format!("a request's rules set at most {} KiB", MAX_BYTES >> 10)));
        }
        grant.headers.push(Injection { name: name.clone(), value, replaces });
    }
    Ok(grant)
}
