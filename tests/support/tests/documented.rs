//! Each number in `docs/reference/limits.md` that links to a constant, as `[1 MiB](../../file.rs "NAME")`, is its value.
#![allow(clippy::unwrap_used)]

use std::fs;
use std::path::Path;

/// In bytes or milliseconds.
fn stated(text: &str) -> u64 {
    let (number, unit) = text.split_once(' ').unwrap_or((text, ""));
    let unit = match unit {
        "" | "ms" => 1,
        "KiB" => 1 << 10,
        "MiB" => 1 << 20,
        "GiB" => 1 << 30,
        "s" => 1000,
        "minutes" => 60_000,
        "hour" | "hours" => 3_600_000,
        _ => panic!("{text:?} has an unknown unit"),
    };
    number.replace(',', "").parse::<u64>().unwrap() * unit
}

fn value(expression: &str) -> u64 {
    if let Some((call, argument)) = expression.trim_end_matches(')').split_once('(') {
        return value(argument) * if call.ends_with("from_secs") { 1000 } else { 1 };
    }
    match expression.split_once("<<") {
        Some((number, shift)) => value(number) << value(shift),
        None => expression
            .split('*')
            .map(|factor| factor.trim().replace('_', "").parse::<u64>().unwrap())
            .product(),
    }
}

#[test]
fn the_documented_limits_are_those_of_the_code() {
    let docs = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs/reference");
    let page = fs::read_to_string(docs.join("limits.md")).unwrap();
    let link = |rest| {
        let (text, rest) = str::split_once(rest, "](")?;
        Some((text, rest.split_once("\")")?.0.split_once(" \"")?))
    };
    let links = Vec::from_iter(page.split('[').filter_map(link));
    assert!(links.len() > 50, "only {} limits are linked", links.len());
    for (text, (file, name)) in links {
        let source = fs::read_to_string(docs.join(file)).unwrap_or_else(|error| panic!("{file}: {error}"));
        let rest =
            source.split(&format!("const {name}: ")).nth(1).unwrap_or_else(|| panic!("{file} has no {name}"));
        let expression = rest.split(['=', ';']).nth(1).unwrap();
        assert_eq!(stated(text), value(expression), "{name} in {file}");
    }
}
