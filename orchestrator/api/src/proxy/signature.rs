//! Signed file URLs: `v1_` and the unpadded base64 of SHA-256 over
//! `path:read|write:username:token[:expiration]`.
//!
//! With one base URL for all sandboxes such a URL names none, so the signature is tried against each
//! sandbox's token. That is work which anyone can ask for, so it has a budget.

use std::time::Instant;

use aenv_common::blocking;
use aenv_sandbox::Sandbox;
use aenv_types::Secret;
use axum::http::{Method, Uri};
use base64::Engine;
use base64::engine::general_purpose::STANDARD_NO_PAD;
use ring::digest;
use subtle::ConstantTimeEq;

use super::refusal::Refusal;
use crate::Context;

/// In hashes: about a tenth of one core.
pub(crate) type ScanBudget = crate::Budget<300_000>;
const INVALID: Refusal = Refusal::Unauthenticated("invalid signature");

/// A request's signature, and the hash of what it signs up to the token.
pub(super) struct Signed {
    prefix: digest::Context,
    expiration: Option<i64>,
    signature: Vec<u8>,
}

impl Signed {
    /// None if the request is not for `/files`, or is not signed.
    pub fn read(method: &Method, uri: &Uri) -> Option<Signed> {
        let query = uri.query().filter(|_| uri.path() == "/files")?;
        let fields: Vec<_> = form_urlencoded::parse(query.as_bytes()).collect();
        // A field that is there twice could be read one way here and another in the guest.
        let field = |name: &str| match fields.iter().filter(|(key, _)| key == name).collect::<Vec<_>>()[..] {
            [] => Some(""),
            [(_, value)] => Some(value.as_ref()),
            _ => None,
        };
        let operation = if method == Method::GET || method == Method::HEAD { "read" } else { "write" };
        let mut prefix = digest::Context::new(&digest::SHA256);
        prefix.update(format!("{}:{operation}:{}:", field("path")?, field("username")?).as_bytes());
        let expiration = match field("signature_expiration")? {
            "" => None,
            seconds => Some(seconds.parse().ok()?),
        };
        // A `+` that was not escaped arrives as a space.
        let encoded = field("signature")?.strip_prefix("v1_")?.replace(' ', "+");
        Some(Signed { prefix, expiration, signature: STANDARD_NO_PAD.decode(encoded).unwrap_or_default() })
    }

    fn is_by(&self, token: &Secret) -> bool {
        let mut hash = self.prefix.clone();
        hash.update(token.expose().as_bytes());
        if let Some(expiration) = self.expiration {
            hash.update(format!(":{expiration}").as_bytes());
        }
        hash.finish().as_ref().ct_eq(&self.signature).into()
    }

    pub fn verify(&self, token: &Secret) -> Result<(), Refusal> {
        if !self.is_by(token) {
            return Err(INVALID);
        }
        match self.expiration {
            Some(expiration) if expiration < aenv_types::now().timestamp() => {
                Err(Refusal::Unauthenticated("signature is already expired"))
            }
            _ => Ok(()),
        }
    }
}

/// The sandbox whose token signed this URL.
pub(crate) async fn find_signer(context: &Context, uri: &Uri, method: Method) -> Result<Sandbox, Refusal> {
    let signed = Signed::read(&method, uri)
        .ok_or(Refusal::Unauthenticated("/files needs a signature, or the header E2b-Sandbox-Id"))?;
    if !context.scan_budget.spend(context.node.counts().sandboxes, Instant::now()) {
        return Err(Refusal::Busy);
    }
    let node = context.node.clone();
    let is_signer = move |sandbox: &Sandbox| {
        sandbox.record().ingress.access_token.as_ref().is_some_and(|token| signed.is_by(token))
    };
    blocking(move || node.sandboxes().into_iter().find(is_signer)).await.ok_or(INVALID)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn url(signed_text: &str, query: &str) -> Uri {
        let signature = STANDARD_NO_PAD.encode(digest::digest(&digest::SHA256, signed_text.as_bytes()));
        format!("/files?{query}&signature=v1_{signature}").parse().unwrap()
    }

    #[test]
    fn a_signature_covers_path_operation_user_and_expiry() {
        let token = Secret::generate();
        let verify = |method, uri: Uri| {
            Signed::read(&method, &uri).is_some_and(|signed| signed.verify(&token).is_ok())
        };
        let text = format!("a b:read:user:{}", token.expose());
        assert!(verify(Method::GET, url(&text, "path=a+b&username=user")));
        assert!(!verify(Method::POST, url(&text, "path=a+b&username=user")));
        assert!(!verify(Method::GET, url(&text, "path=a+b&username=root")));
        assert!(!verify(Method::GET, url(&text, "path=a+b&username=user&path=other")));
        assert!(!verify(Method::GET, url(&format!("{text}:1"), "path=a+b&username=user")));
        assert!(!verify(
            Method::GET,
            url(&format!("{text}:1"), "path=a+b&username=user&signature_expiration=1")
        ));
        let far = i64::MAX;
        assert!(verify(
            Method::GET,
            url(&format!("{text}:{far}"), &format!("path=a+b&username=user&signature_expiration={far}"))
        ));
    }
}
