//! Cutting a Dockerfile's text into instructions: its directives, comments, continued lines, flags and
//! here-documents.

use std::iter::{Peekable, Zip};
use std::ops::RangeFrom;
use std::str::Lines;

use super::{Parsed, at_most};
use crate::word::Syntax;

/// Of one instruction.
const MAX_HEREDOCS: usize = 64;
const MAX_FLAGS: usize = 256;

pub(super) struct Heredoc {
    /// As it stands in the instruction: `<<-"EOF"`.
    pub marker: String,
    pub name: String,
    /// As it stands in the file.
    lines: String,
    strips_tabs: bool,
}

impl Heredoc {
    pub fn body(&self) -> String {
        let lines = self.lines.split_inclusive('\n');
        lines.map(|line| if self.strips_tabs { line.trim_start_matches('\t') } else { line }).collect()
    }

    /// Whether variables in it are left alone.
    pub fn is_quoted(&self) -> bool {
        self.marker.contains(['"', '\''])
    }
}

pub(super) struct Instruction {
    /// In upper case.
    pub keyword: String,
    /// All that follows the keyword, in one line.
    pub text: String,
    pub heredocs: Vec<Heredoc>,
}

/// An instruction's flags: each name, and its value without quotes.
pub(super) type Flags = Vec<(String, Option<String>)>;

impl Instruction {
    /// `line`, and the here-documents as they were written.
    pub fn with_heredocs(&self, line: &str) -> String {
        self.heredocs
            .iter()
            .fold(line.into(), |text, Heredoc { lines, name, .. }| format!("{text}\n{lines}{name}"))
    }
}

/// The flags at the start of `text`, and what follows them.
pub(super) fn flags(mut text: &str, syntax: Syntax) -> Parsed<(Flags, &str)> {
    let mut flags = Flags::new();
    while let Some(flag) = syntax.split(text).next().filter(|word| word.starts_with("--")) {
        text = text.trim_start()[flag.len()..].trim_start();
        if flag == "--" {
            break;
        }
        at_most(MAX_FLAGS, "flags", flags.len() + 1)?;
        let flag = unquoted(&flag[2..], syntax.escape());
        flags.push(
            flag.split_once('=')
                .map_or((flag.clone(), None), |(name, value)| (name.into(), Some(value.into()))),
        );
    }
    Ok((flags, text))
}

fn unquoted(text: &str, escape: char) -> String {
    let (mut plain, mut quote, mut chars) = (String::new(), None, text.chars());
    while let Some(c) = chars.next() {
        match c {
            '"' | '\'' if quote.is_none_or(|open| open == c) => quote = quote.xor(Some(c)),
            _ if c == escape => plain.extend(chars.next()),
            _ => plain.push(c),
        }
    }
    plain
}

pub(super) fn first_word(text: &str) -> (&str, &str) {
    text.trim()
        .split_once(char::is_whitespace)
        .map_or((text.trim(), ""), |(first, rest)| (first, rest.trim()))
}

/// The words of `text`, in which `<< EOF` is one. Those within `$(( ))` are left out: there `<<` is a shift.
pub(super) fn words(text: &str, syntax: Syntax) -> impl Iterator<Item = &str> {
    let mut open_sums = 0_usize;
    let mut words = syntax.split(text).filter(move |word| {
        let was_outside = open_sums == 0;
        if !word.contains(['"', '\'']) {
            open_sums += word.matches("$((").count() + usize::from(word.starts_with("(("));
        }
        open_sums = open_sums.saturating_sub(word.matches("))").count());
        was_outside
    });
    let start = |word: &str| word.as_ptr().addr() - text.as_ptr().addr();
    std::iter::from_fn(move || {
        let word = words.next()?;
        let is_operator = matches!(after_operator(word), Some("" | "-"));
        let last = is_operator.then(|| words.next()).flatten().unwrap_or(word);
        Some(&text[start(word)..start(last) + last.len()])
    })
}

fn after_operator(word: &str) -> Option<&str> {
    word.trim_start_matches(|c: char| c.is_ascii_digit()).strip_prefix("<<")
}

fn is_blank(line: &str) -> bool {
    line.trim_start().chars().next().is_none_or(|first| first == '#')
}

pub(super) struct Reader<'a> {
    lines: Peekable<Zip<RangeFrom<usize>, Lines<'a>>>,
    pub syntax: Syntax,
    /// The line on which the latest instruction or directive starts.
    pub number: usize,
}

impl<'a> Reader<'a> {
    pub fn new(text: &'a str) -> Self {
        Reader { lines: (1..).zip(text.lines()).peekable(), syntax: Syntax::Quoted('\\'), number: 1 }
    }

    /// Reads those at the top. `syntax` and `check` choose Docker's own parser and its warnings.
    pub fn directives(&mut self) -> Parsed<()> {
        let mut seen = Vec::new();
        while let Some(&(number, line)) = self.lines.peek()
            && let Some((name, value)) = line.trim().strip_prefix('#').and_then(|line| line.split_once('='))
            && let Some(name) = ["syntax", "escape", "check"]
                .into_iter()
                .find(|known| name.trim().eq_ignore_ascii_case(known))
        {
            self.number = number;
            match (name, value.trim()) {
                _ if seen.contains(&name) => return Err(format!("there may be only one {name} directive")),
                ("escape", "`") => self.syntax = Syntax::Quoted('`'),
                ("escape", other) if other != "\\" => return Err("the escape character is \\ or `".into()),
                _ => {}
            }
            seen.push(name);
            self.lines.next();
        }
        Ok(())
    }

    pub fn instruction(&mut self) -> Parsed<Option<Instruction>> {
        let Some(line) = self.continued_line() else { return Ok(None) };
        let (keyword, text) = first_word(&line);
        let (keyword, text) = (keyword.to_ascii_uppercase(), text.to_owned());
        let (inner, arguments) = if keyword == "ONBUILD" { first_word(&text) } else { (&*keyword, &*text) };
        let may_have_heredocs = ["RUN", "COPY", "ADD"].iter().any(|known| inner.eq_ignore_ascii_case(known));
        let heredocs = if may_have_heredocs { self.heredocs(arguments)? } else { Vec::new() };
        Ok(Some(Instruction { keyword, text, heredocs }))
    }

    fn continued_line(&mut self) -> Option<String> {
        let (escape, mut text) = (self.syntax.escape(), String::new());
        let (number, mut line) = self.lines.find(|(_, line)| !is_blank(line))?;
        self.number = number;
        // An escape that is itself escaped does not continue the line.
        while let Some(start) = line.trim_end().strip_suffix(escape).filter(|start| !start.ends_with(escape))
        {
            text += start;
            line = self.lines.find(|(_, line)| !is_blank(line)).map_or("", |(_, line)| line);
        }
        Some(text + line)
    }

    fn heredocs(&mut self, text: &str) -> Parsed<Vec<Heredoc>> {
        let mut heredocs = Vec::new();
        // They are the shell's, whose escape is always a backslash.
        for marker in words(text, Syntax::Quoted('\\')) {
            let Some(word) = after_operator(marker) else { continue };
            let name = unquoted(word.strip_prefix('-').unwrap_or(word).trim_start(), '\\');
            if name.is_empty() || name.contains('<') {
                continue;
            }
            at_most(MAX_HEREDOCS, "here-documents in an instruction", heredocs.len() + 1)?;
            let (mut lines, strips_tabs) = (String::new(), word.starts_with('-'));
            loop {
                let (_, line) = self
                    .lines
                    .next()
                    .ok_or_else(|| format!("the here-document lacks its closing {name:.200}"))?;
                if if strips_tabs { line.trim_start_matches('\t') } else { line }.trim_end() == name {
                    break;
                }
                lines.extend([line, "\n"]);
            }
            heredocs.push(Heredoc { marker: marker.into(), name, lines, strips_tabs });
        }
        Ok(heredocs)
    }
}
