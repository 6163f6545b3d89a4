//! Renders the OpenAPI document as `docs/reference/routes.md`.

use aenv_test_support::reference::{assert_page, table};
use serde_json::Value;

const INTRODUCTION: &str = "
This page lists what each route takes. [The API](api.md) explains the behaviour, and `GET /openapi.json` also
describes the answers. A field in bold is required.
";

fn text(value: &Value) -> String {
    value.as_str().unwrap_or_default().to_owned()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

/// The fields of a schema and of those that it is made of, each with its description.
fn fields(document: &Value, schema: &Value) -> Vec<[String; 2]> {
    if let Some(target) = schema["$ref"].as_str() {
        return fields(document, document.pointer(&target[1..]).unwrap());
    }
    let parts =
        items(&schema["allOf"]).chain(items(&schema["oneOf"])).flat_map(|part| fields(document, part));
    let own = schema["properties"].as_object().into_iter().flatten().map(|(name, field)| {
        let described = std::iter::once(field).chain(items(&field["oneOf"]));
        let stars = if items(&schema["required"]).any(|other| other == name) { "**" } else { "" };
        [format!("{stars}`{name}`{stars}"), described.map(|part| text(&part["description"])).collect()]
    });
    parts.chain(own).collect()
}

#[test]
fn the_reference_is_up_to_date() {
    let document = serde_json::to_value(super::document()).unwrap();
    let mut page = INTRODUCTION.to_owned();
    let mut bodies: Vec<([String; 2], String)> = Vec::new();
    for (method, path, _) in super::table() {
        let (route, operation) =
            (format!("`{method} {path}`"), &document["paths"][path][method.as_str().to_lowercase()]);
        let about = format!(
            "{}. {}",
            text(&operation["summary"]).trim_end_matches('.'),
            text(&operation["description"])
        );
        page += &format!("\n## {route}\n\n{}\n", about.trim());
        let parameters = items(&operation["parameters"]).filter(|parameter| parameter["in"] != "path");
        let row = |one: &Value| [format!("`{}`", text(&one["name"])), text(&one["description"])];
        page += &table(["Parameter", "Meaning"], parameters.map(row));
        let mut body = fields(&document, &operation["requestBody"]["content"]["application/json"]["schema"]);
        // The three creates have most of their fields in common.
        let earlier =
            |field: &[String; 2]| bodies.iter().find(|(known, _)| known == field).map(|(_, route)| route);
        let first = body.iter().find_map(earlier).cloned();
        if let Some(first) = first.filter(|_| body.iter().filter_map(earlier).count() > 8) {
            let (known, own): (Vec<_>, _) =
                body.into_iter().partition(|field| earlier(field) == Some(&first));
            let names = Vec::from_iter(known.into_iter().map(|[name, _]| name));
            page += &format!("\nAs in {first}: {}.\n", names.join(", "));
            body = own;
        }
        bodies.extend(body.iter().map(|field| (field.clone(), route.clone())));
        page += &table(["Field", "Meaning"], body);
    }
    assert_page("routes.md", "Routes", &page);
}
