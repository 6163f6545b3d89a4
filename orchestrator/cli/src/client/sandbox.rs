//! A sandbox, as the API describes it.

use super::http::segment;
use serde::Deserialize;
use std::collections::BTreeMap;

/// What the commands use of the API's various descriptions of a sandbox.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Sandbox {
    #[serde(rename = "sandboxID")]
    pub id: String,
    #[serde(rename = "templateID")]
    pub template_id: String,
    pub alias: Option<String>,
    pub envd_access_token: Option<String>,
    pub state: String,
    pub cpu_count: u32,
    #[serde(rename = "memoryMB")]
    pub memory_mb: u64,
    pub started_at: String,
    pub end_at: String,
    pub metadata: BTreeMap<String, String>,
}

impl Sandbox {
    pub fn is_paused(&self) -> bool {
        self.state == "paused"
    }

    /// The path of one of its routes: `rest` is empty or starts with a slash.
    pub fn path(&self, rest: &str) -> String {
        format!("/sandboxes/{}{rest}", segment(&self.id))
    }
}
