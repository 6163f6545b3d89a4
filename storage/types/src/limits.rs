//! How much a client may attach to a sandbox.
//!
//! All of it is kept in memory, copied to each fork and stored with each capture. These checks are made
//! where it comes in and never where it is read back, so what was stored opens whatever the limits are.

use std::collections::BTreeMap;

use serde_json::Value;

use crate::ExtensionParams;
use crate::{Invalid, Result};

/// How many volumes and drives a sandbox may have beside its root disk.
pub const MAX_MOUNTS: usize = aenv_vmm_protocol::MAX_DRIVES as usize - 1;
/// A list carries that of a thousand sandboxes.
const MAX_METADATA_BYTES: usize = 64 << 10;
/// Linux starts no program with a longer `NAME=VALUE`, its NUL included.
const MAX_VARIABLE_BYTES: usize = 128 << 10;
/// Half of what Linux takes for a program's arguments and variables together.
const MAX_VARIABLES_BYTES: usize = 1 << 20;
/// A record lies some levels deep in its file, and JSON of over 128 levels could not be read again.
const MAX_PARAMS_DEPTH: usize = 32;

fn check_bytes(what: &str, pairs: &BTreeMap<String, String>, max: usize) -> Result<(), String> {
    match serde_json::to_vec(pairs).map_or(usize::MAX, |json| json.len()) {
        bytes if bytes > max => Err(format!("{what} would take {bytes} bytes as JSON, of at most {max}")),
        _ => Ok(()),
    }
}

/// Refuses labels that are too large.
pub fn check_metadata(metadata: &BTreeMap<String, String>) -> Result<()> {
    check_bytes("the metadata", metadata, MAX_METADATA_BYTES).map_err(Invalid)
}

/// Says why no command could be started with these variables.
pub fn check_variables(variables: &BTreeMap<String, String>) -> Result<(), String> {
    for (name, value) in variables {
        if name.is_empty() || name.contains(['=', '\0']) || value.contains('\0') {
            return Err(format!("the variable {name:?} needs a name without '=', and no NUL anywhere"));
        }
        if name.len() + value.len() + "=\0".len() > MAX_VARIABLE_BYTES {
            return Err(format!("the variable {name:.100} takes more than {MAX_VARIABLE_BYTES} bytes"));
        }
    }
    check_bytes("the variables", variables, MAX_VARIABLES_BYTES)
}

/// Refuses parameters that nest too deeply.
pub fn check_params(params: &ExtensionParams) -> Result<()> {
    fn depth(value: &Value) -> usize {
        match value {
            Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
            Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
            _ => 0,
        }
    }
    if params.values().any(|value| 1 + depth(value) > MAX_PARAMS_DEPTH) {
        return Err(Invalid(format!("customExtensionParams nest at most {MAX_PARAMS_DEPTH} levels deep")));
    }
    Ok(())
}
