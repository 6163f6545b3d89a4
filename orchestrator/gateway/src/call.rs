//! A request on its way to a node, and the node's answer.

use aenv_api::{ApiError, ApiResult, Client, parse_json, read_body, strip_hop_by_hop};
use aenv_cluster::wire::{HINT, Hint, RELAY, Relay};
use axum::body::Body;
use axum::extract::Request;
use axum::http::header::{CONTENT_LENGTH, HOST, TRANSFER_ENCODING};
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::Cluster;
use crate::replay::Recording;

pub struct Call {
    pub method: Method,
    /// The path and the query.
    pub target: String,
    pub headers: HeaderMap,
    pub relay: Relay,
    pub body: Recording,
    /// The body, if it has been read and is JSON. Only the node says whether it is right.
    pub json: Value,
}

/// `text` as one segment of a path.
pub fn segment(text: &str) -> String {
    utf8_percent_encode(text, NON_ALPHANUMERIC).to_string()
}

impl Cluster {
    /// A client's request, without its API key, and the means to switch its protocol.
    pub(crate) fn relayed(&self, request: Request, client: Client) -> (Call, Body, Option<OnUpgrade>) {
        let (mut head, body) = request.into_parts();
        let upgrade = head.extensions.remove::<OnUpgrade>();
        let host = aenv_api::authority(&head.uri, &head.headers).and_then(|host| host.parse().ok());
        let relay = Relay {
            client: Some(client.address),
            is_tls: client.is_tls,
            is_admitted: self.keys.admit(&head.headers),
            domain: self.domains.first().cloned(),
            ..Relay::default()
        };
        let mut headers = head.headers;
        self.keys.withhold(&mut headers);
        strip_hop_by_hop(&mut headers, upgrade.is_some());
        headers.remove(RELAY);
        headers.insert(HOST, host.unwrap_or(HeaderValue::from_static("localhost")));
        if !headers.contains_key(CONTENT_LENGTH) && !hyper::body::Body::is_end_stream(&body) {
            // Without it, the body of a GET would be dropped.
            headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        let target = head.uri.path_and_query().map_or("/", |target| target.as_str());
        (Call { headers, relay, ..Call::own(head.method, target, Value::Null) }, body, upgrade)
    }
}

impl Call {
    /// A request of the gateway's own.
    pub fn own(method: Method, target: impl Into<String>, json: Value) -> Call {
        let body = Recording::whole(if json.is_null() { Bytes::new() } else { json.to_string().into() });
        let relay = Relay { is_admitted: true, ..Relay::default() };
        Call { method, target: target.into(), headers: HeaderMap::new(), relay, body, json }
    }

    pub fn get(target: impl Into<String>) -> Call {
        Call::own(Method::GET, target, Value::Null)
    }

    pub fn streaming(self, body: Body) -> Call {
        Call { body: Recording::of(body), ..self }
    }

    pub async fn reading(self, body: Body) -> ApiResult<Call> {
        let bytes = read_body(body).await?;
        Ok(Call { json: parse_json(&bytes).unwrap_or_default(), body: Recording::whole(bytes), ..self })
    }

    /// The first of these fields of the body that is text.
    pub fn text(&self, fields: &[&str]) -> &str {
        fields.iter().find_map(|field| self.json[field].as_str()).unwrap_or_default().trim()
    }

    /// A GET of the same target, but for one parameter.
    pub fn with_parameter(&self, name: &str, value: &str) -> Call {
        let (path, query) = self.target.split_once('?').unwrap_or((&self.target, ""));
        let others = form_urlencoded::parse(query.as_bytes()).filter(|(key, _)| key != name);
        let query = form_urlencoded::Serializer::new(String::new())
            .extend_pairs(others)
            .append_pair(name, value)
            .finish();
        Call::get(format!("{path}?{query}"))
    }

    pub fn parameter(&self, name: &str) -> Option<String> {
        let mut pairs = form_urlencoded::parse(self.target.split_once('?')?.1.as_bytes());
        pairs.find(|(key, value)| key == name && !value.is_empty()).map(|(_, value)| value.into())
    }
}

pub struct Answer {
    pub response: Response<Incoming>,
    pub hint: Option<Hint>,
}

impl Answer {
    pub fn new(mut response: Response<Incoming>) -> Answer {
        let hint =
            response.headers_mut().remove(HINT).and_then(|hint| serde_json::from_slice(hint.as_bytes()).ok());
        Answer { response, hint }
    }

    pub fn status(&self) -> StatusCode {
        self.response.status()
    }

    /// The body of a success. Any other answer becomes the error that it tells of.
    pub async fn bytes(self) -> ApiResult<Bytes> {
        let status = self.status();
        let broken = |_| ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "a node's answer broke off");
        let body = self.response.into_body().collect().await.map_err(broken)?.to_bytes();
        if status.is_success() {
            return Ok(body);
        }
        let error: Value = serde_json::from_slice(&body).unwrap_or_default();
        let error = ApiError::new(status, error["message"].as_str().unwrap_or("a node refused"));
        Err(ApiError { hint: self.hint.map(Box::new), ..error })
    }

    pub async fn json<T: DeserializeOwned>(self) -> ApiResult<T> {
        serde_json::from_slice(&self.bytes().await?).map_err(|error| {
            ApiError::new(
                StatusCode::INTERNAL_SERVER_ERROR,
                format!("a node's answer cannot be read: {error}"),
            )
        })
    }
}

impl IntoResponse for Answer {
    fn into_response(mut self) -> Response {
        let is_upgrade = self.status() == StatusCode::SWITCHING_PROTOCOLS;
        strip_hop_by_hop(self.response.headers_mut(), is_upgrade);
        self.response.extensions_mut().clear();
        self.response.map(Body::new)
    }
}
