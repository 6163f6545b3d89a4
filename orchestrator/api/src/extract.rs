//! Extractors that refuse in the API's own error shape, and name the field that is wrong.

use std::collections::BTreeMap;
use std::sync::Arc;

use aenv_cluster::wire::Relay;
use aenv_sandbox::Sandbox;
use axum::extract::{FromRequest, FromRequestParts, Request};
use axum::http::header::HOST;
use axum::http::request::Parts;
use axum::http::{HeaderMap, Uri};
use serde::de::DeserializeOwned;
use utoipa::ToSchema;

use crate::Context;
use crate::body::read_body;
use crate::error::{ApiError, ApiResult};
use crate::fields::check_fields;

pub(crate) type Shared = axum::extract::State<Arc<Context>>;

/// A JSON object, whatever the content type says. An empty body is an empty object. Unknown fields are refused.
pub(crate) struct Body<T>(pub T);

impl<T: DeserializeOwned + ToSchema + 'static, S: Sync> FromRequest<S> for Body<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> ApiResult<Self> {
        parse_request(&read_body(request.into_body()).await?).map(Body)
    }
}

/// The same, with any fields: the extension's, or those of a newer node.
pub(crate) struct OpenBody<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for OpenBody<T> {
    type Rejection = ApiError;

    async fn from_request(request: Request, _: &S) -> ApiResult<Self> {
        parse_json(&read_body(request.into_body()).await?).map(OpenBody)
    }
}

/// Reads a body as a client's request.
pub fn parse_request<T: DeserializeOwned + ToSchema + 'static>(body: &[u8]) -> ApiResult<T> {
    check_fields::<T>(&parse_json(body)?)?;
    parse_json(body)
}

/// Reads a body, and passes over unknown fields.
pub fn parse_json<T: DeserializeOwned>(body: &[u8]) -> ApiResult<T> {
    let json = match body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body).trim_ascii() {
        b"" | b"null" => b"{}",
        json if json.starts_with(b"{") => json,
        _ => return Err(ApiError::invalid("the body must be a JSON object")),
    };
    let invalid = |error: &dyn std::fmt::Display| ApiError::invalid(format!("invalid JSON body: {error}"));
    let mut parser = serde_json::Deserializer::from_slice(json);
    let value = serde_path_to_error::deserialize(&mut parser).map_err(|error| invalid(&error))?;
    parser.end().map_err(|error| invalid(&error))?;
    Ok(value)
}

/// The query. A repeated parameter reads as a comma-separated list, and an empty one as absent.
pub struct Query<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequestParts<S> for Query<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        let mut merged = BTreeMap::<_, Vec<_>>::new();
        for (name, value) in form_urlencoded::parse(parts.uri.query().unwrap_or_default().as_bytes()) {
            if !value.is_empty() {
                merged.entry(name).or_default().push(value);
            }
        }
        let pairs = merged.iter().map(|(name, values)| (name, values.join(",")));
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(pairs).finish();
        let parser = serde_urlencoded::Deserializer::new(form_urlencoded::parse(query.as_bytes()));
        let value = serde_path_to_error::deserialize(parser);
        value.map(Query).map_err(|error| ApiError::invalid(format!("invalid query: {error}")))
    }
}

/// The path's one parameter, or a tuple of several.
pub(crate) struct PathId<T = String>(pub T);

impl<T: DeserializeOwned + Send, S: Send + Sync> FromRequestParts<S> for PathId<T> {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, state: &S) -> ApiResult<Self> {
        match axum::extract::Path::from_request_parts(parts, state).await {
            Ok(axum::extract::Path(id)) => Ok(PathId(id)),
            Err(rejection) => Err(ApiError::invalid(rejection.body_text())),
        }
    }
}

/// The running or paused sandbox that the path names.
pub(crate) struct Found(pub Sandbox);

impl FromRequestParts<Arc<Context>> for Found {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, context: &Arc<Context>) -> ApiResult<Self> {
        let PathId(id) = PathId::<String>::from_request_parts(parts, context).await?;
        Ok(Found(context.node.find_sandbox(&id).await?))
    }
}

/// The host, and perhaps the port, that a request was sent to.
pub fn authority<'a>(uri: &'a Uri, headers: &'a HeaderMap) -> Option<&'a str> {
    uri.authority().map(|authority| authority.as_str()).or_else(|| headers.get(HOST)?.to_str().ok())
}

/// The scheme, host and port at which this client reaches the API.
pub(crate) struct Origin(pub String);

impl<S: Sync> FromRequestParts<S> for Origin {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        let is_tls = parts.extensions.get::<crate::listen::Client>().is_some_and(|client| client.is_tls)
            || parts.headers.get("x-forwarded-proto").is_some_and(|scheme| scheme == "https");
        let host = authority(&parts.uri, &parts.headers).unwrap_or("localhost");
        Ok(Origin(format!("{}://{host}", if is_tls { "https" } else { "http" })))
    }
}

/// The domain under which this client reaches sandboxes. One is always given, since without it the SDKs
/// fall back to E2B's own.
pub(crate) struct Domain(pub String);

impl FromRequestParts<Arc<Context>> for Domain {
    type Rejection = ApiError;

    async fn from_request_parts(parts: &mut Parts, context: &Arc<Context>) -> ApiResult<Self> {
        let asked = authority(&parts.uri, &parts.headers).unwrap_or("localhost");
        // An address has no subdomains, but those of `localhost` are loopback too.
        let loopback_port = ["127.0.0.1", "[::1]"].iter().find_map(|address| {
            asked.strip_prefix(address).filter(|port| port.is_empty() || port.starts_with(':'))
        });
        let relayed = parts.extensions.get::<Relay>().and_then(|relay| relay.domain.as_ref());
        Ok(Domain(match (relayed.or(context.config.domains.first()), loopback_port) {
            (Some(domain), _) => domain.clone(),
            (None, Some(port)) => format!("localhost{port}"),
            (None, None) => asked.to_owned(),
        }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(Debug, PartialEq, serde::Deserialize, ToSchema)]
    struct Sample {
        timeout: Option<u32>,
    }

    #[derive(Debug, PartialEq, serde::Deserialize, ToSchema)]
    struct Outer {
        inner: Option<Vec<Sample>>,
        by_name: Option<BTreeMap<String, Sample>>,
        anything: Option<serde_json::Value>,
    }

    #[test]
    fn an_unknown_field_is_refused_at_any_depth_unless_it_is_empty() {
        let refusal = |body: &str| parse_request::<Outer>(body.as_bytes()).err().map(|error| error.message);
        assert_eq!(
            refusal(r#"{"a": null, "b": "", "c": [], "d": {}, "anything": {"e": 1}, "by_name": {"f": {}}}"#),
            None
        );
        for (body, unknown, nearest) in [
            (r#"{"iner": false}"#, "iner", "inner"),
            (r#"{"inner": [{}, {"Timeout": 0}]}"#, "inner.1.Timeout", "timeout"),
            (r#"{"by_name": {"a": {"time": "1"}}}"#, "by_name.a.time", "timeout"),
        ] {
            assert_eq!(
                refusal(body).unwrap(),
                format!("unknown field {unknown:?}; the nearest known one is {nearest:?}")
            );
        }
    }

    #[test]
    fn json_reads_as_people_save_it() {
        let expected = Sample { timeout: Some(3) };
        assert_eq!(
            parse_json::<Sample>("\u{feff} {\r\n\"timeout\": 3, \"new\": 1}\r\n".as_bytes()).unwrap(),
            expected
        );
        assert_eq!(parse_json::<Sample>(b"").unwrap(), Sample { timeout: None });
    }

    #[test]
    fn bad_json_names_its_fault() {
        let message = |body: &str| parse_json::<Sample>(body.as_bytes()).unwrap_err().message;
        assert!(message(r#"{"timeout": -1}"#).contains("timeout"));
        assert!(message(r#"{"timeout": 1} x"#).contains("trailing"));
        assert!(message("[3]").contains("object"));
    }
}
