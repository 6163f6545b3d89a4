//! What a sandbox has contacted.

use aenv_common::blocking;
use aenv_egress::protocol::Source;
use aenv_network::{Contact, Kind, Report};
use axum::Json;
use axum::extract::State;
use chrono::{DateTime, Utc};
use serde::Serialize;
use utoipa::ToSchema;

use super::wire::SandboxPath;
use crate::error::ApiResult;
use crate::extract::{PathId, Shared};

#[derive(Serialize, ToSchema)]
pub struct NetworkLog {
    /// When this server began the log. It knows nothing from before a restart, or from another node.
    since: DateTime<Utc>,
    /// How many entries there was no room for, at least.
    dropped: u64,
    /// Oldest first.
    entries: Vec<NetworkLogEntry>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct NetworkLogEntry {
    /// When it began.
    time: DateTime<Utc>,
    /// `lookup`, `connection`, or `request` for one that the gateway has read.
    kind: &'static str,
    allowed: bool,
    /// The name that was asked for, or else the last that was looked up for the address.
    host: Option<String>,
    /// The address that was dialled, or the first in a lookup's answer.
    address: Option<String>,
    port: Option<u16>,
    /// A connection's: `tcp`, `udp`, `icmp` or a number.
    protocol: Option<String>,
    /// A lookup's, such as `A`.
    record_type: Option<String>,
    /// A request's.
    method: Option<String>,
    /// A request's, without its query.
    path: Option<String>,
    /// That of a request's answer, once it has ended.
    status: Option<u16>,
    /// Who answered a request: `server`, `cache` or `recording`.
    source: Option<&'static str>,
    /// A connection's include the packets' headers. A request's are counted with its connection.
    bytes_sent: u64,
    bytes_received: u64,
    /// Why it failed.
    error: Option<String>,
}

impl From<Contact> for NetworkLogEntry {
    fn from(contact: Contact) -> Self {
        let (method, path) = contact.request.unzip();
        NetworkLogEntry {
            time: contact.time,
            kind: match contact.kind {
                Kind::Lookup => "lookup",
                Kind::Connection => "connection",
                Kind::Request => "request",
            },
            allowed: contact.is_allowed,
            host: contact.host,
            address: contact.address.map(|address| address.to_string()),
            port: contact.port,
            protocol: contact.protocol.map(|number| match number {
                1 => "icmp".into(),
                6 => "tcp".into(),
                17 => "udp".into(),
                other => other.to_string(),
            }),
            record_type: contact.record_type,
            method,
            path,
            status: contact.status,
            source: contact.source.map(|source| match source {
                Source::Server => "server",
                Source::Cache => "cache",
                Source::Recording => "recording",
            }),
            bytes_sent: contact.sent,
            bytes_received: contact.received,
            error: contact.error,
        }
    }
}

/// What a sandbox has contacted: its lookups and connections, allowed or denied
///
/// It can still be read for a while after the sandbox has ended.
#[utoipa::path(get, path = "/sandboxes/{sandboxID}/network/log", params(SandboxPath),
    responses((status = 200, description = "The log", body = NetworkLog)))]
pub async fn network_log(State(context): Shared, PathId(id): PathId) -> ApiResult<Json<NetworkLog>> {
    let log = context.node.log(&id).await?;
    let Report { since, dropped, contacts } = blocking(move || log.network.report()).await;
    Ok(Json(NetworkLog { since, dropped, entries: contacts.into_iter().map(Into::into).collect() }))
}
