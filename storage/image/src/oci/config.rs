//! How an image's programs are meant to run: the `config` object of its configuration.
//!
//! Templates store it as it stands here, so fields are never removed or renamed.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Deserializer, Serialize};
use serde_json::Value;

/// How an image's programs are meant to run.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct RunConfig {
    /// Variables, as `NAME=VALUE`.
    pub env: Option<Vec<String>>,
    /// The account.
    pub user: Option<String>,
    /// The directory.
    pub working_dir: Option<String>,
    /// What comes before a command.
    pub entrypoint: Option<Vec<String>>,
    /// The command, unless another is given.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "or_default")]
    pub cmd: Option<Vec<String>>,
    /// What runs a Dockerfile's commands.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shell: Option<Vec<String>>,
    /// Instructions for the builds that start from the image.
    #[serde(skip_serializing_if = "Vec::is_empty", deserialize_with = "or_default")]
    pub on_build: Vec<String>,
    /// Its labels.
    #[serde(skip_serializing_if = "BTreeMap::is_empty", deserialize_with = "or_default")]
    pub labels: BTreeMap<String, String>,
    /// Each as `80/tcp`.
    #[serde(skip_serializing_if = "BTreeMap::is_empty", deserialize_with = "or_default")]
    pub exposed_ports: BTreeMap<String, Present>,
    /// The directories that hold its data.
    #[serde(skip_serializing_if = "BTreeMap::is_empty", deserialize_with = "or_default")]
    pub volumes: BTreeMap<String, Present>,
    /// The signal that asks its command to end.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "or_default")]
    pub stop_signal: Option<String>,
    /// How to tell that its command works.
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "or_default")]
    pub healthcheck: Option<Healthcheck>,
}

/// The format writes a set as a map to empty objects.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Present {}

/// A HEALTHCHECK. Times are in nanoseconds, and zero means Docker's default.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "PascalCase", default)]
pub struct Healthcheck {
    /// `NONE`, `CMD` and a program with its arguments, or `CMD-SHELL` and a line.
    pub test: Vec<String>,
    /// Between two checks.
    #[serde(skip_serializing_if = "is_zero")]
    pub interval: u64,
    /// For one check.
    #[serde(skip_serializing_if = "is_zero")]
    pub timeout: u64,
    /// In which failures do not count.
    #[serde(skip_serializing_if = "is_zero")]
    pub start_period: u64,
    /// Between two checks in that period.
    #[serde(skip_serializing_if = "is_zero")]
    pub start_interval: u64,
    /// How many failures in a row make it unhealthy.
    #[serde(skip_serializing_if = "is_zero")]
    pub retries: u64,
}

fn is_zero(number: &u64) -> bool {
    *number == 0
}

/// Builders write `null` for what is empty, and an image boots even if such a field is malformed.
fn or_default<'de, D: Deserializer<'de>, T: DeserializeOwned + Default>(field: D) -> Result<T, D::Error> {
    Ok(serde_json::from_value(Value::deserialize(field)?).unwrap_or_default())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn null_and_malformed_fields_read_as_empty() {
        let text = r#"{"Labels":null,"OnBuild":null,"Volumes":[],"Cmd":["a"],"ExposedPorts":{"80/tcp":{}}}"#;
        let config: RunConfig = serde_json::from_str(text).unwrap();
        let exposed_ports = [("80/tcp".into(), Present {})].into();
        assert_eq!(config, RunConfig { cmd: Some(vec!["a".into()]), exposed_ports, ..Default::default() });
        assert_eq!(serde_json::from_value::<RunConfig>(serde_json::json!(config)).unwrap(), config);
    }
}
