//! The node's metrics, for Prometheus and the console. `docs/reference/monitoring.md` lists them.

use aenv_common::blocking;
use aenv_sandbox::Node;
use axum::Json;
use axum::extract::State;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use prometheus_client::metrics::counter::ConstCounter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::{ConstGauge, Gauge};
use prometheus_client::registry::{Metric, Registry};
use serde::Deserialize;
use utoipa::IntoParams;

use crate::extract::{Query, Shared};
use crate::history::Interval;

/// The content type of metrics.
pub const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

fn gauges(label: &'static str, values: &[(&'static str, u64)]) -> impl Metric {
    let family = Family::<[(&str, &str); 1], Gauge>::default();
    for &(name, value) in values {
        family.get_or_create(&[(label, name)]).set(value as i64);
    }
    family
}

fn read(node: &Node) -> String {
    let (now, counts) = (node.statistics(), node.counts());
    let gauge = |value: u64| ConstGauge::new(value as i64);
    let memory =
        [("allocated", now.allocated_bytes), ("private", now.private_bytes), ("shared", now.shared_bytes)];
    let overcommit = now.allocated_bytes as f64 / (now.private_bytes + now.shared_bytes).max(1) as f64;
    let mut all = Registry::with_prefix("aenv");
    all.register("stage_duration_seconds", "Each stage of the operations that succeeded", node.latencies());
    all.register("creates", "Sandboxes that were created", ConstCounter::new(counts.created));
    all.register("create_failures", "Creates that failed", ConstCounter::new(counts.failed));
    all.register(
        "sandboxes",
        "Sandboxes",
        gauges("state", &[("running", now.running), ("paused", now.paused)]),
    );
    all.register("warm_vmms", "VMMs in the warm pool", gauge(now.warm_vmms));
    all.register("guest_memory_bytes", "The memory of running guests", gauges("kind", &memory));
    all.register("memory_overcommit_ratio", "Allocated over private and shared", ConstGauge::new(overcommit));
    all.register("page_outs", "Guests whose memory was given back", ConstCounter::new(now.page_outs));
    all.register("memory_pauses", "Pauses for want of memory", ConstCounter::new(now.memory_pauses));
    all.register("cache_bytes", "Chunks of remote layers on the disk", gauge(now.cache_bytes));
    all.register("upload_backlog", "Changes that the repository has yet to get", gauge(now.upload_backlog));
    all.register(
        "upload_lag_seconds",
        "The age of the oldest of those",
        ConstGauge::new(now.upload_lag.as_secs_f64()),
    );
    let mut text = String::new();
    // Writing to a string cannot fail.
    let _ = prometheus_client::encoding::text::encode(&mut text, &all);
    text
}

/// The node's metrics
#[utoipa::path(get, path = "/metrics",
    responses((status = 200, description = "In OpenMetrics' text format", body = String, content_type = "application/openmetrics-text")))]
pub async fn node_metrics(State(context): Shared) -> Response {
    ([(CONTENT_TYPE, OPEN_METRICS)], blocking(move || read(&context.node)).await).into_response()
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct Since {
    /// The earliest `end`, in seconds since the Unix epoch.
    since: Option<i64>,
}

/// The node's last half hour, in intervals of ten seconds
#[utoipa::path(get, path = "/metrics/history", params(Since),
    responses((status = 200, description = "Oldest first. The last is still under way.", body = Vec<Interval>)))]
pub async fn metrics_history(State(context): Shared, Query(query): Query<Since>) -> Json<Vec<Interval>> {
    Json(blocking(move || context.history.since(query.since.unwrap_or(0), &context.node.statistics())).await)
}
