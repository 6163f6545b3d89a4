//! E2B's volume content API. The node checks the token; a guest daemon does the work, and its answers
//! are passed on with none of its headers but the length.

use axum::Json;
use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::HeaderMap;
use axum::http::StatusCode;
use axum::http::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HeaderValue};
use axum::response::{IntoResponse, Response};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::volumes::VolumePath;
use crate::Context;
use crate::body::{BODY_TIMEOUT, unstalled};
use crate::error::{ApiError, ApiResult, hint_header};
use crate::extract::{PathId, Shared};

const MAX_ERROR_BYTES: usize = 16 << 10;

/// Why a request failed. Unlike the rest of the API's, its code is a string.
#[derive(Serialize, ToSchema)]
pub struct ContentError {
    code: String,
    message: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct At {
    /// From the volume's root.
    #[serde(rename = "path")]
    _path: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
struct Creation {
    /// 1000 by default.
    #[serde(rename = "uid")]
    _uid: Option<u32>,
    /// 1000 by default.
    #[serde(rename = "gid")]
    _gid: Option<u32>,
    /// 0644 for a file by default, and 0755 for a directory.
    #[serde(rename = "mode")]
    _mode: Option<u32>,
    /// Makes missing parents, and replaces a file or accepts a directory that exists.
    #[serde(rename = "force")]
    _force: Option<bool>,
}

/// Each route is the same handler under a description of its own.
macro_rules! content_routes {
    ($(#[doc = $summary:literal] $name:ident($method:ident $path:literal, [$($params:tt)*], $($answer:tt)*);)*) => {$(
        #[doc = $summary]
        #[utoipa::path($method, path = $path, params(VolumePath, At, $($params)*),
            security(("volumeToken" = []), ("apiKey" = [])),
            responses(($($answer)*), (status = "default", description = "The request failed", body = ContentError)))]
        pub async fn $name(State(context): Shared, PathId(id): PathId, request: Request) -> Response {
            forward(&context, &id, request).await.unwrap_or_else(content_refusal)
        }
    )*};
}

content_routes! {
    /// Read a file of a volume
    read_file(get "/volumecontent/{volumeID}/file", [],
        status = 200, description = "Its bytes", content_type = "application/octet-stream");
    /// Write the body to a file of a volume
    write_file(put "/volumecontent/{volumeID}/file", [Creation], status = 201, description = "The file", body = Object);
    /// List a directory of a volume
    list_directory(get "/volumecontent/{volumeID}/dir", [("depth" = Option<u32>, Query, description = "1 by default")],
        status = 200, description = "Its entries", body = Vec<Object>);
    /// Make a directory in a volume
    make_directory(post "/volumecontent/{volumeID}/dir", [Creation], status = 201, description = "The directory", body = Object);
    /// Describe a path of a volume
    describe_path(get "/volumecontent/{volumeID}/path", [], status = 200, description = "What is there", body = Object);
    /// Give a path of a volume the body's `uid`, `gid` and `mode`
    change_path(patch "/volumecontent/{volumeID}/path", [], status = 200, description = "What is there", body = Object);
    /// Remove a path of a volume, with all that is under it
    remove_path(delete "/volumecontent/{volumeID}/path", [], status = 204, description = "It is gone");
}

/// The bearer token that a request offers.
pub fn volume_token(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

/// What a request gets that has neither that nor a key.
pub fn wrong_volume_token() -> ApiError {
    ApiError::new(
        StatusCode::UNAUTHORIZED,
        "the bearer token is missing, or is not that of a volume with this ID",
    )
}

/// An error in this API's shape.
pub fn content_refusal(error: ApiError) -> Response {
    let (status, code) = (error.status(), error.code.to_string());
    (status, hint_header(error.hint.as_deref()), Json(ContentError { code, message: error.message }))
        .into_response()
}

async fn forward(context: &Context, id: &str, request: Request) -> ApiResult<Response> {
    let (head, body) = request.into_parts();
    let volumes = context.node.volumes();
    // A gateway checks the token too, and vouches for it. A stranger must not make a volume change hands.
    let is_admitted = context.admits(&head.headers, &head.extensions);
    let volume = if is_admitted {
        volumes.find(id).await
    } else {
        context.node.catalog().volumes.get(id).map_err(Into::into)
    };
    let token = volume_token(&head.headers);
    let is_its_own = volume
        .as_ref()
        .is_ok_and(|volume| token.is_some_and(|token| volume.record.token.matches(token.as_bytes())));
    if !is_its_own && !is_admitted {
        return Err(wrong_volume_token());
    }

    let resource = head.uri.path().rsplit('/').next().unwrap_or_default();
    let is_download = resource == "file" && head.method == axum::http::Method::GET;
    // No sandbox can mount a volume while it is written to.
    let body = if head.method == axum::http::Method::PUT {
        Body::from_stream(unstalled(body, BODY_TIMEOUT))
    } else {
        body
    };
    let inner = Request::builder()
        .method(&head.method)
        .uri(format!("/{resource}?{}", head.uri.query().unwrap_or_default()))
        .header(CONTENT_TYPE, "application/json")
        .body(body)
        .map_err(|error| ApiError::invalid(error.to_string()))?;
    let (answer, serving) = volumes.content(volume?, inner).await?;
    let (head, body) = answer.into_parts();
    if !head.status.is_success() {
        return Err(ApiError::new(head.status, complaint(body).await));
    }
    let body = body.map_frame(move |frame| {
        let _in_use = &serving;
        frame
    });
    let kind = if is_download { "application/octet-stream" } else { "application/json" };
    let mut response =
        (head.status, [(CONTENT_TYPE, HeaderValue::from_static(kind))], Body::new(body)).into_response();
    response
        .headers_mut()
        .extend(head.headers.get(CONTENT_LENGTH).map(|length| (CONTENT_LENGTH, length.clone())));
    Ok(response)
}

/// The message of a daemon's refusal.
pub(super) async fn complaint(body: Incoming) -> String {
    #[derive(Default, Deserialize)]
    struct Complaint {
        message: String,
    }
    let body = Limited::new(body, MAX_ERROR_BYTES).collect().await.map(|body| body.to_bytes());
    serde_json::from_slice::<Complaint>(&body.unwrap_or_default()).unwrap_or_default().message
}
