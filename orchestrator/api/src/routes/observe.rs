//! A sandbox's metrics and logs.

use std::collections::BTreeMap;

use aenv_sandbox::{Level, LogEntry, Sample};
use axum::Json;
use axum::extract::State;
use chrono::{DateTime, Utc};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::wire::SandboxPath;
use crate::error::{ApiError, ApiResult};
use crate::extract::{Found, PathId, Query, Shared};

const MAX_SANDBOXES: usize = 100;
const DEFAULT_LOG_LIMIT: usize = 1000;
const LEVELS: [(&str, Level); 4] =
    [("debug", Level::Debug), ("info", Level::Info), ("warn", Level::Warn), ("error", Level::Error)];

/// One reading, as the guest reports it. Sizes are in bytes.
#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct SandboxMetric {
    timestamp: DateTime<Utc>,
    timestamp_unix: i64,
    cpu_count: u32,
    cpu_used_pct: f64,
    mem_used: u64,
    mem_total: u64,
    mem_cache: u64,
    disk_used: u64,
    disk_total: u64,
}

impl From<Sample> for SandboxMetric {
    fn from(sample: Sample) -> SandboxMetric {
        let Sample { time, cpu_count, cpu_used_pct, mem_total, mem_used, mem_cache, disk_total, disk_used } =
            sample;
        SandboxMetric {
            timestamp: time,
            timestamp_unix: time.timestamp(),
            cpu_count,
            cpu_used_pct,
            mem_used,
            mem_total,
            mem_cache,
            disk_used,
            disk_total,
        }
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Period {
    /// The first second wanted, since the Unix epoch.
    start: Option<i64>,
    /// The last.
    end: Option<i64>,
}

/// A sandbox's metrics
///
/// Each request takes a reading, and returns it with the earlier ones.
#[utoipa::path(get, path = "/sandboxes/{sandboxID}/metrics", params(SandboxPath, Period),
    responses((status = 200, description = "Oldest first", body = Vec<SandboxMetric>)))]
pub async fn metrics(Found(sandbox): Found, Query(period): Query<Period>) -> Json<Vec<SandboxMetric>> {
    let period = period.start.unwrap_or(i64::MIN)..=period.end.unwrap_or(i64::MAX);
    let samples = sandbox.metrics().await.into_iter();
    Json(samples.filter(|sample| period.contains(&sample.time.timestamp())).map(Into::into).collect())
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Chosen {
    /// Up to 100 IDs, with commas between.
    sandbox_ids: String,
}

#[derive(Serialize, ToSchema)]
pub struct LatestMetrics {
    /// By ID. A sandbox without a reading is left out.
    sandboxes: BTreeMap<String, SandboxMetric>,
}

/// The latest metrics of several sandboxes
#[utoipa::path(get, path = "/sandboxes/metrics", params(Chosen),
    responses((status = 200, description = "One reading each", body = LatestMetrics)))]
pub async fn latest_metrics(
    State(context): Shared,
    Query(chosen): Query<Chosen>,
) -> ApiResult<Json<LatestMetrics>> {
    let ids: Vec<&str> = chosen.sandbox_ids.split(',').map(str::trim).collect();
    if ids.len() > MAX_SANDBOXES {
        return Err(ApiError::invalid(format!("sandbox_ids may name at most {MAX_SANDBOXES} sandboxes")));
    }
    let sandboxes: Vec<_> = ids.iter().filter_map(|id| context.node.sandbox(id).ok()).collect();
    let histories = futures_util::future::join_all(sandboxes.iter().map(|sandbox| sandbox.metrics())).await;
    let latest = sandboxes
        .iter()
        .zip(histories)
        .filter_map(|(sandbox, mut history)| Some((sandbox.record().id.clone(), history.pop()?.into())));
    Ok(Json(LatestMetrics { sandboxes: latest.collect() }))
}

#[derive(Serialize, ToSchema)]
pub struct SandboxLogEntry {
    timestamp: DateTime<Utc>,
    /// `debug` for the guest's console; `info`, `warn` or `error` for events.
    level: &'static str,
    message: String,
    fields: BTreeMap<String, String>,
}

impl From<LogEntry> for SandboxLogEntry {
    fn from(entry: LogEntry) -> SandboxLogEntry {
        let source = if entry.level == Level::Debug { "console" } else { "node" };
        SandboxLogEntry {
            timestamp: entry.time,
            level: LEVELS.iter().find(|(_, level)| *level == entry.level).map_or("info", |(name, _)| name),
            message: entry.message,
            fields: [("source".into(), source.into())].into(),
        }
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct LogFilter {
    /// Where to begin, in milliseconds since the Unix epoch. Also spelled `start`.
    #[serde(alias = "start")]
    cursor: Option<i64>,
    /// The most entries; 1000 by default.
    limit: Option<usize>,
    /// `forward`, the default, or `backward`.
    direction: Option<String>,
    /// The least level wanted.
    level: Option<String>,
    /// Text that the message must contain.
    search: Option<String>,
}

impl LogFilter {
    pub(super) fn select<T: From<LogEntry>>(&self, mut entries: Vec<LogEntry>) -> ApiResult<Vec<T>> {
        let asked = self.level.as_deref().unwrap_or("debug").trim();
        let least = LEVELS.iter().find(|(name, _)| name.eq_ignore_ascii_case(asked));
        let (_, least) =
            least.ok_or_else(|| ApiError::invalid("level must be debug, info, warn or error"))?;
        let period = match self.direction.as_deref().unwrap_or("forward").trim().to_ascii_lowercase().as_str()
        {
            "forward" => self.cursor.unwrap_or(i64::MIN)..=i64::MAX,
            "backward" => {
                entries.reverse();
                i64::MIN..=self.cursor.unwrap_or(i64::MAX)
            }
            _ => return Err(ApiError::invalid("direction must be forward or backward")),
        };
        let is_wanted = |entry: &LogEntry| {
            entry.level >= *least
                && period.contains(&entry.time.timestamp_millis())
                && self.search.as_ref().is_none_or(|text| entry.message.contains(text))
        };
        Ok(entries
            .into_iter()
            .filter(is_wanted)
            .take(self.limit.unwrap_or(DEFAULT_LOG_LIMIT))
            .map(Into::into)
            .collect())
    }
}

#[derive(Serialize, ToSchema)]
pub struct SandboxLogs {
    logs: Vec<SandboxLogEntry>,
}

/// A sandbox's log: its events and its console
///
/// It can still be read for a while after the sandbox has ended.
#[utoipa::path(get, path = "/v2/sandboxes/{sandboxID}/logs", params(SandboxPath, LogFilter),
    responses((status = 200, description = "The entries", body = SandboxLogs)))]
pub async fn logs(
    State(context): Shared,
    PathId(id): PathId,
    Query(filter): Query<LogFilter>,
) -> ApiResult<Json<SandboxLogs>> {
    Ok(Json(SandboxLogs { logs: filter.select(context.node.log(&id).await?.entries())? }))
}

#[derive(Serialize, ToSchema)]
pub struct LogLine {
    timestamp: DateTime<Utc>,
    /// The entry as a JSON object, with `level`, `message` and `logger`.
    line: String,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
pub struct OlderSandboxLogs {
    logs: Vec<LogLine>,
    log_entries: Vec<SandboxLogEntry>,
}

/// A sandbox's log, in the older shape
#[utoipa::path(get, path = "/sandboxes/{sandboxID}/logs", params(SandboxPath, LogFilter),
    responses((status = 200, description = "The entries", body = OlderSandboxLogs)))]
pub async fn logs_v1(
    context: Shared,
    id: PathId,
    filter: Query<LogFilter>,
) -> ApiResult<Json<OlderSandboxLogs>> {
    let Json(SandboxLogs { logs: log_entries }) = logs(context, id, filter).await?;
    let logs = log_entries.iter().map(|SandboxLogEntry { timestamp, level, message, fields }| {
        let line = serde_json::json!({ "level": level, "message": message, "logger": fields.get("source") });
        LogLine { timestamp: *timestamp, line: line.to_string() }
    });
    Ok(Json(OlderSandboxLogs { logs: logs.collect(), log_entries }))
}
