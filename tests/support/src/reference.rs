//! The pages of `docs/reference` that are generated from the programs' own descriptions.
//!
//! A test renders each page and compares it with the file. `make docs` writes the files instead.

use clap::{Arg, Command};

/// Fails unless `docs/reference/{name}` holds `title` and `body`.
pub fn assert_page(name: &str, title: &str, body: &str) {
    let page = format!("<!-- `make docs` writes this page. -->\n# {title}\n{body}");
    expect_test::expect_file![format!("{}/../../docs/reference/{name}", env!("CARGO_MANIFEST_DIR"))]
        .assert_eq(&page);
}

/// A Markdown table, after an empty line. It is left out if it has no rows.
pub fn table<const N: usize>(heads: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let cell = |text: String| text.replace('|', "\\|").replace('\n', " ");
    let rows = String::from_iter(rows.into_iter().map(|row| format!("| {} |\n", row.map(cell).join(" | "))));
    if rows.is_empty() { rows } else { format!("\n| {} |\n|{}\n{rows}", heads.join(" | "), "---|".repeat(N)) }
}

/// A table of the arguments of `command` that `is_wanted` accepts. It has a column of variables if some have one.
pub fn arguments(command: &Command, is_wanted: impl Fn(&Arg) -> bool) -> String {
    let is_shown = |arg: &&Arg| !arg.is_hide_set() && !["help", "version"].contains(&arg.get_id().as_str());
    let shown = Vec::from_iter(command.get_arguments().filter(is_shown).filter(|arg| is_wanted(arg)));
    let variable = |arg: &Arg| arg.get_env().map(|name| format!("`{}`", name.display())).unwrap_or_default();
    if shown.iter().any(|arg| arg.get_env().is_some()) {
        table(["Flag", "Variable", "Meaning"], shown.iter().map(|arg| [name(arg), variable(arg), help(arg)]))
    } else {
        table(["Argument", "Meaning"], shown.iter().map(|arg| [name(arg), help(arg)]))
    }
}

fn name(arg: &Arg) -> String {
    let short = arg.get_short().filter(|_| arg.get_long().is_some());
    format!("{}`{arg}`", short.map(|letter| format!("`-{letter}`, ")).unwrap_or_default())
}

fn help(arg: &Arg) -> String {
    let mut text = arg.get_long_help().or(arg.get_help()).map(ToString::to_string).unwrap_or_default();
    if arg.get_action().takes_values() {
        let values =
            Vec::from_iter(arg.get_possible_values().iter().map(|value| value.get_name().to_owned()));
        let defaults = arg.get_default_values().iter().map(|value| value.display().to_string()).collect();
        for (label, list) in [("one of", values), ("default", defaults)] {
            if !list.is_empty() {
                text += &format!(" [{label}: {}]", list.join(", "));
            }
        }
    }
    text.trim().to_owned()
}
