//! The access token, the signed URLs derived from it, and the user that a call names.

use std::time::{SystemTime, UNIX_EPOCH};

use base64::prelude::{BASE64_STANDARD, BASE64_STANDARD_NO_PAD, Engine};
use hyper::Method;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;

use super::{Query, Request, header};
use crate::error::{Code, Result};
use crate::identity::Identity;

const TOKEN_HEADER: &str = "x-access-token";

fn require_equal(given: &str, expected: &str, complaint: &str) -> Result<()> {
    let is_equal: bool = given.as_bytes().ct_eq(expected.as_bytes()).into();
    if is_equal { Ok(()) } else { Err(Code::Unauthenticated.because(complaint)) }
}

pub fn check_token(identity: &Identity, request: &Request) -> Result<()> {
    let Some(token) = &identity.access_token else { return Ok(()) };
    require_equal(header(request, TOKEN_HEADER).unwrap_or_default(), token, "missing or wrong access token")
}

pub fn check_token_or_signature(identity: &Identity, request: &Request, query: &Query) -> Result<()> {
    let (Some(token), Some(signature), None) =
        (&identity.access_token, query.get("signature"), header(request, TOKEN_HEADER))
    else {
        return check_token(identity, request);
    };
    let operation = if request.method() == Method::POST { "write" } else { "read" };
    let (path, user) = (query.get("path").unwrap_or_default(), query.get("username").unwrap_or_default());
    let expiration = query.get("signature_expiration");
    let signed: Vec<_> = [path, operation, user, token].into_iter().chain(expiration).collect();
    let expected = format!("v1_{}", BASE64_STANDARD_NO_PAD.encode(Sha256::digest(signed.join(":"))));
    // A `+` that the client did not escape has been decoded to a space.
    require_equal(&signature.replace(' ', "+"), &expected, "invalid signature")?;

    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
    match expiration {
        Some(time) if time.parse().map_or(true, |time: u64| time < now) => {
            Err(Code::Unauthenticated.because("signature is already expired"))
        }
        _ => Ok(()),
    }
}

/// The name in `Authorization: Basic`, which has no password.
pub fn basic_user(request: &Request) -> Result<Option<String>> {
    let credentials = header(request, "authorization").and_then(|value| value.split_once(' '));
    let Some((_, encoded)) = credentials.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic")) else {
        return Ok(None);
    };
    let decoded = BASE64_STANDARD.decode(encoded.trim()).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    let decoded = decoded.ok_or_else(|| Code::Unauthenticated.because("malformed Authorization header"))?;
    Ok(Some(decoded.rsplit_once(':').map_or(decoded.as_str(), |(user, _)| user).to_owned()))
}
