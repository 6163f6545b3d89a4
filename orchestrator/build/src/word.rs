//! Text with variables in it, as a Dockerfile writes it. It is parsed before a build, and expanded in it.

use std::iter::Peekable;
use std::str::Chars;
use std::sync::atomic::{AtomicUsize, Ordering};

const MAX_DEPTH: usize = 16;
/// The longest argument or variable that Linux takes.
const MAX_BYTES: usize = 128 << 10;
const MAX_SUBSTITUTED_BYTES: usize = 4 << 20;

/// What the substitutions in one step, or in reading one Dockerfile, have cost. A few bytes of text can
/// name a long value, so the length of the text bounds neither their memory nor their time.
#[derive(Default)]
pub(crate) struct Budget(AtomicUsize);

impl Budget {
    pub fn spend(&self, bytes: usize) -> Result<(), String> {
        if self.0.fetch_add(bytes.min(MAX_SUBSTITUTED_BYTES + 1), Ordering::Relaxed).saturating_add(bytes)
            > MAX_SUBSTITUTED_BYTES
        {
            return Err(format!(
                "substituting variables goes through more than {} MiB",
                MAX_SUBSTITUTED_BYTES >> 20
            ));
        }
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq)]
enum Part {
    Text(String),
    /// `${name}`, or with an operator such as `:-` and its operand.
    Variable {
        name: String,
        operator: String,
        operand: Word,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Word(Vec<Part>);

/// How a text is read.
#[derive(Clone, Copy)]
pub(crate) struct Syntax {
    pub escape: char,
    /// Whether quotes group and are dropped; otherwise they are text, and the escape is only for `$`.
    pub has_quotes: bool,
}

impl Syntax {
    pub const PLAIN: Syntax = Syntax { escape: '\\', has_quotes: false };

    pub fn word(self, text: &str) -> Result<Word, String> {
        self.until(&mut text.chars().peekable(), None, 0)
    }

    /// Splits at white space that is not quoted or escaped. The parts keep their quotes.
    pub fn split(self, text: &str) -> Vec<&str> {
        let (mut quote, mut is_escaped) = (None, false);
        let is_gap = |c: char| {
            match c {
                _ if std::mem::take(&mut is_escaped) => {}
                _ if c == self.escape && quote != Some('\'') => is_escaped = true,
                '"' | '\'' if quote.is_none_or(|open| open == c) => quote = quote.xor(Some(c)),
                _ => return quote.is_none() && c.is_whitespace(),
            }
            false
        };
        text.split(is_gap).filter(|part| !part.is_empty()).collect()
    }

    fn until(self, chars: &mut Peekable<Chars>, end: Option<char>, depth: usize) -> Result<Word, String> {
        let (mut word, mut quote) = (Word::default(), None);
        loop {
            match (chars.next(), quote) {
                (next, None) if next == end => return Ok(word),
                (None, _) => return Err(format!("a closing {} is missing", quote.or(end).unwrap_or('}'))),
                (Some(c), Some(open)) if c == open => quote = None,
                (Some(c), Some('\'')) => word.push(c),
                (Some(c @ ('"' | '\'')), None) if self.has_quotes => quote = Some(c),
                (Some(c), _) if c == self.escape => {
                    let escapes = |next: &char| {
                        *next == '$' || self.has_quotes && (quote.is_none() || [c, '"'].contains(next))
                    };
                    word.push(chars.next_if(escapes).unwrap_or(c));
                }
                (Some('$'), _) if chars.peek().is_some_and(|next| *next == '{' || is_in_name(next)) => {
                    word.0.push(self.variable(chars, depth)?);
                }
                (Some(c), _) => word.push(c),
            }
        }
    }

    fn variable(self, chars: &mut Peekable<Chars>, depth: usize) -> Result<Part, String> {
        let is_braced = chars.next_if_eq(&'{').is_some();
        let name: String = std::iter::from_fn(|| chars.next_if(is_in_name)).collect();
        if !is_braced || (!name.is_empty() && chars.next_if_eq(&'}').is_some()) {
            return Ok(Part::Variable { name, operator: String::new(), operand: Word::default() });
        }
        let mut operator = String::from_iter(chars.next_if_eq(&':').into_iter().chain(chars.next()));
        if let "#" | "%" = operator.as_str() {
            operator.extend(chars.next_if(|next| operator.starts_with(*next)));
        }
        let is_known = [":-", "-", ":+", "+", ":?", "?", "#", "##", "%", "%%"].contains(&operator.as_str());
        if depth == MAX_DEPTH {
            return Err(format!("substitutions nest at most {MAX_DEPTH} deep"));
        }
        if name.is_empty() || !is_known {
            return Err(format!("cannot substitute ${{{name}{operator}"));
        }
        Ok(Part::Variable { name, operator, operand: self.until(chars, Some('}'), depth + 1)? })
    }
}

fn is_in_name(c: &char) -> bool {
    c.is_ascii_alphanumeric() || *c == '_'
}

impl Word {
    pub fn literal(text: &str) -> Word {
        Word(vec![Part::Text(text.into())])
    }

    fn push(&mut self, c: char) {
        match self.0.last_mut() {
            Some(Part::Text(text)) => text.push(c),
            _ => self.0.push(Part::Text(c.into())),
        }
    }

    pub fn expand(
        &self,
        value_of: &dyn Fn(&str) -> Option<String>,
        budget: &Budget,
    ) -> Result<String, String> {
        let mut expanded = String::new();
        for part in &self.0 {
            match part {
                Part::Text(text) => expanded += text,
                Part::Variable { name, operator, operand } => {
                    let value =
                        value_of(name).filter(|value| !(operator.starts_with(':') && value.is_empty()));
                    budget.spend(value.as_ref().map_or(0, String::len))?;
                    let operand = || operand.expand(value_of, budget);
                    expanded += &match (operator.trim_start_matches(':'), value) {
                        ("-", None) | ("+", Some(_)) => operand()?,
                        ("?", None) => {
                            return Err(format!("{name} is not set: {}", operand()?));
                        }
                        ("#" | "##" | "%" | "%%", Some(value)) => {
                            let pattern = operand()?;
                            // Every start or end of the value is matched; mostly that fails at once.
                            budget.spend(value.len().pow(2).saturating_mul(pattern.len() + 1) / 64)?;
                            trimmed(&value, operator, &pattern).into()
                        }
                        (_, value) => value.unwrap_or_default(),
                    };
                    if expanded.len() > MAX_BYTES {
                        return Err(format!("with {name}, a value is longer than {MAX_BYTES} bytes"));
                    }
                }
            }
        }
        Ok(expanded)
    }
}

/// `value` without the shortest or the longest start (`#`) or end (`%`) that matches `pattern`.
fn trimmed<'a>(value: &'a str, operator: &str, pattern: &str) -> &'a str {
    let cuts = (0..=value.len()).filter_map(|at| value.split_at_checked(at));
    let cuts = cuts.map(|(start, end)| if operator.starts_with('#') { (start, end) } else { (end, start) });
    let pattern = glob::Pattern::new(pattern).unwrap_or_default();
    let rests = cuts.filter(|(removed, _)| pattern.matches(removed)).map(|(_, rest)| rest);
    if operator.len() == 1 {
        rests.max_by_key(|rest| rest.len())
    } else {
        rests.min_by_key(|rest| rest.len())
    }
    .unwrap_or(value)
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHELL: Syntax = Syntax { escape: '\\', has_quotes: true };

    fn expand(syntax: Syntax, text: &str) -> Result<String, String> {
        let variables = [("V", "3.11.2"), ("EMPTY", "")];
        syntax.word(text)?.expand(
            &|name| Some(variables.iter().find(|(own, _)| *own == name)?.1.into()),
            &Budget::default(),
        )
    }

    #[test]
    fn words_expand_as_in_a_dockerfile() {
        for (text, expected) in [
            ("$V/${V}x$NO$", "3.11.2/3.11.2x$"),
            (r#"'$V' "$V \" \n" \$V a\ b"#, r#"$V 3.11.2 " \n $V a b"#),
            ("${EMPTY:-a}${EMPTY-b}${NO-${V:+c}}${EMPTY:+d}", "ac"),
            ("${V%.*} ${V%%.*} ${V#*.} ${V##*.}", "3.11 3 11.2 2"),
        ] {
            assert_eq!(expand(SHELL, text).as_deref(), Ok(expected));
        }
        assert_eq!(expand(Syntax::PLAIN, r#"it's "$V" \n \$V"#).as_deref(), Ok(r#"it's "3.11.2" \n $V"#));
        for text in ["${V", "'a", "${}", "${V/a/b}", "${NO:?set it}", &"${A:-".repeat(1000)] {
            assert!(expand(SHELL, text).is_err(), "{text}");
        }
        assert_eq!(SHELL.split(r#"a="b c"  d=e\ f 'g"'"#), [r#"a="b c""#, r"d=e\ f", r#"'g"'"#]);
    }
}
