//! Refusing the fields of a request that the API does not know.
//!
//! One that was misspelt may be a restriction, so to ignore it would be to lift that. What is known is read from
//! the request's OpenAPI schema, which the same type declares.

use std::any::TypeId;
use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex};

use aenv_common::lock;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::error::{ApiError, ApiResult};

/// Of a name that is quoted, or compared with the known ones.
const MAX_NAME_CHARS: usize = 100;

/// A type's schema, and by their names those that it refers to.
struct Schemas(Value, HashMap<String, Value>);

static SCHEMAS: Mutex<BTreeMap<TypeId, Arc<Schemas>>> = Mutex::new(BTreeMap::new());

/// Whether a value is anything but null or empty.
pub fn has_content(value: &Value) -> bool {
    match value {
        Value::Null => false,
        Value::String(text) => !text.is_empty(),
        Value::Array(items) => !items.is_empty(),
        Value::Object(fields) => !fields.is_empty(),
        _ => true,
    }
}

/// Fails if `body` has a field with content that `T` lacks, at any depth.
pub fn check_fields<T: ToSchema + 'static>(body: &Value) -> ApiResult<()> {
    let read = || {
        let mut named = Vec::new();
        T::schemas(&mut named);
        let named = named.into_iter().map(|(name, schema)| (name, json!(schema))).collect();
        Arc::new(Schemas(json!(T::schema()), named))
    };
    let schemas = lock(&SCHEMAS).entry(TypeId::of::<T>()).or_insert_with(read).clone();
    schemas.check(&schemas.0, body, "")
}

impl Schemas {
    /// `schema` and all that it is made of. Alternatives count together: serde has chosen one already.
    fn parts<'a>(&'a self, schema: &'a Value) -> Vec<&'a Value> {
        let referred = schema["$ref"].as_str().and_then(|path| self.1.get(path.rsplit('/').next()?));
        let combined =
            ["allOf", "anyOf", "oneOf"].into_iter().filter_map(|key| schema[key].as_array()).flatten();
        referred.into_iter().chain(combined).flat_map(|part| self.parts(part)).chain([schema]).collect()
    }

    fn check(&self, schema: &Value, value: &Value, path: &str) -> ApiResult<()> {
        if !value.is_array() && !value.is_object() {
            return Ok(());
        }
        let parts = self.parts(schema);
        let under = |key| parts.iter().map(move |part| &part[key]).filter(|found| found.is_object());
        if let Some((items, schema)) = value.as_array().zip(under("items").next()) {
            return items
                .iter()
                .enumerate()
                .try_for_each(|(at, item)| self.check(schema, item, &format!("{path}{at}.")));
        }
        let known = BTreeMap::from_iter(under("properties").filter_map(Value::as_object).flatten());
        for (name, value) in value.as_object().into_iter().flatten().filter(|(_, value)| has_content(value)) {
            match known.get(name).copied().or(under("additionalProperties").next()) {
                Some(schema) => self.check(schema, value, &format!("{path}{name:.MAX_NAME_CHARS$}."))?,
                None => nearest(name, known.keys().copied()).map_or(Ok(()), |nearest| {
                    let unknown = format!("{path}{name:.MAX_NAME_CHARS$}");
                    Err(ApiError::invalid(format!(
                        "unknown field {unknown:?}; the nearest known one is {nearest:?}"
                    )))
                })?,
            }
        }
        Ok(())
    }
}

/// None, for an object that may hold anything.
fn nearest<'a>(name: &str, known: impl Iterator<Item = &'a String>) -> Option<&'a String> {
    let name = format!("{name:.MAX_NAME_CHARS$}").to_lowercase();
    let likeness = |other: &String| strsim::jaro_winkler(&name, &other.to_lowercase());
    known.max_by(|one, other| likeness(one).total_cmp(&likeness(other)))
}
