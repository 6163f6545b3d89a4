//! What the commands print: tables on a terminal, JSON in a pipe.
//!
//! Names, metadata, log lines and error messages come from users and guests. All of them pass through
//! here, where whatever a terminal would act on is spelled out instead.

use std::io::{self, IsTerminal, Write};
use std::time::{Duration, SystemTime};

use clap::{Args, ValueEnum};
use console::{Alignment, measure_text_width, pad_str, style};
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum FormatName {
    Table,
    Json,
}

#[derive(Args)]
pub struct Format {
    /// How to print it [default: a table on a terminal, JSON in a pipe]
    #[arg(short, long, value_name = "FORMAT", ignore_case = true)]
    output: Option<FormatName>,
}

impl Format {
    pub fn is_json(&self) -> bool {
        self.output.map_or(!io::stdout().is_terminal(), |name| name == FormatName::Json)
    }
}

/// Control characters, and those that reorder the text around them.
fn is_active(character: char) -> bool {
    character.is_control()
        || matches!(character, '\u{61c}' | '\u{200e}'..='\u{200f}' | '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn escape_active(text: &str, escape: impl Fn(char) -> String) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if is_active(character) { escaped += &escape(character) } else { escaped.push(character) }
    }
    escaped
}

/// `text` on one line, with nothing that a terminal acts on.
pub fn inert(text: &str) -> String {
    escape_active(text, |character| character.escape_default().collect())
}

/// Unlike `println!`, it does not panic when the reader has gone.
pub fn line(text: impl std::fmt::Display) -> io::Result<()> {
    writeln!(io::stdout(), "{text}")
}

/// A line for the person at the terminal, on standard error.
pub fn tell(text: impl AsRef<str>) {
    // There is nowhere else to say it.
    let _ = writeln!(io::stderr(), "{}", inert(text.as_ref()));
}

pub fn complain(error: &anyhow::Error) {
    format!("error: {error:#}").lines().for_each(tell);
}

pub fn json(value: &impl Serialize) -> io::Result<()> {
    encoded_json(&serde_json::to_string_pretty(value)?)
}

pub fn json_line(value: &impl Serialize) -> io::Result<()> {
    encoded_json(&serde_json::to_string(value)?)
}

/// JSON's own escaping stops at U+001F. A line break that is left is the layout's.
fn encoded_json(text: &str) -> io::Result<()> {
    line(escape_active(text, |c| if c == '\n' { c.into() } else { format!("\\u{:04x}", u32::from(c)) }))
}

pub fn table<const N: usize>(
    headings: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> io::Result<()> {
    let mut lines = layout(headings, rows).into_iter();
    line(style(lines.next().unwrap_or_default()).bold())?;
    lines.try_for_each(line)
}

fn layout<const N: usize>(headings: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> Vec<String> {
    let rows: Vec<_> = [headings.map(String::from)]
        .into_iter()
        .chain(rows)
        .map(|row| row.map(|cell| inert(&cell)))
        .collect();
    let widths: [usize; N] = std::array::from_fn(|column| {
        rows.iter().map(|row| measure_text_width(&row[column])).max().unwrap_or(0)
    });
    let join = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| pad_str(cell, width, Alignment::Left, None));
        cells.collect::<Vec<_>>().join("  ").trim_end().to_owned()
    };
    rows.iter().map(join).collect()
}

pub fn bytes(count: u64) -> String {
    indicatif::HumanBytes(count).to_string()
}

/// An RFC 3339 time as `5m ago` or `in 2h`.
pub fn relative_time(time: &str) -> String {
    match humantime::parse_rfc3339(time).map(|time| SystemTime::now().duration_since(time)) {
        Ok(Ok(since)) => format!("{} ago", roughly(since)),
        Ok(Err(until)) => format!("in {}", roughly(until.duration())),
        Err(_) => time.to_owned(),
    }
}

fn roughly(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let units = [(86_400, 'd'), (3600, 'h'), (60, 'm')];
    let (length, unit) = units.into_iter().find(|(length, _)| seconds >= 2 * length).unwrap_or((1, 's'));
    format!("{}{unit}", (seconds + length / 2) / length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cell_cannot_move_the_cursor_or_shift_its_neighbours() {
        let rows = [["\x1b[2J\r\u{9b}\u{202e}", "x"], ["日本語", "y"]].map(|row| row.map(String::from));
        let lines = layout(["NAME", "VALUE"], rows);
        assert_eq!(lines[1], r"\u{1b}[2J\r\u{9b}\u{202e}  x");
        assert_eq!(measure_text_width(&lines[2]), lines[1].len());
    }

    #[test]
    fn durations_keep_a_useful_unit() {
        assert_eq!([90, 299, 7200, 400_000].map(Duration::from_secs).map(roughly), ["90s", "5m", "2h", "5d"]);
    }
}
