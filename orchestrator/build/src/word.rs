//! Text with variables in it, as a Dockerfile writes it. It is parsed before a build, and expanded in it.

use std::iter::Peekable;
use std::str::Chars;
use std::sync::atomic::{AtomicUsize, Ordering};

use regex_lite::{NoExpand, Regex};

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
    /// `${name}`, or with an operator such as `:-` and its operand. Only `/` and `//` have a replacement.
    Variable {
        name: String,
        operator: String,
        operand: Word,
        replacement: Word,
    },
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Word(Vec<Part>);

/// How a text is read.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Syntax {
    /// An instruction's arguments, with this escape character. Quotes group, and are dropped.
    Quoted(char),
    /// A here-document. Quotes are text, and a backslash escapes whatever follows it.
    Heredoc,
    /// One of E2B's values. Quotes are text, and a backslash escapes only `$`.
    Plain,
}

impl Syntax {
    pub fn escape(self) -> char {
        if let Syntax::Quoted(escape) = self { escape } else { '\\' }
    }

    pub fn word(self, text: &str) -> Result<Word, String> {
        self.until(&mut text.chars().peekable(), None, false, 0)
    }

    /// Splits at white space that is not quoted or escaped. The parts keep their quotes.
    pub fn split(self, text: &str) -> impl Iterator<Item = &str> {
        let (mut quote, mut is_escaped) = (None, false);
        let is_gap = move |c: char| {
            match c {
                _ if std::mem::take(&mut is_escaped) => {}
                _ if c == self.escape() && quote != Some('\'') => is_escaped = true,
                '"' | '\'' if quote.is_none_or(|open| open == c) => quote = quote.xor(Some(c)),
                _ => return quote.is_none() && c.is_whitespace(),
            }
            false
        };
        text.split(is_gap).filter(|part| !part.is_empty())
    }

    /// A pattern `keeps_escapes`, since they mean something to it.
    fn until(
        self,
        chars: &mut Peekable<Chars>,
        end: Option<char>,
        keeps_escapes: bool,
        depth: usize,
    ) -> Result<Word, String> {
        let (mut word, mut quote) = (Word::default(), None);
        loop {
            match (chars.next(), quote) {
                (next, None) if next == end => {
                    word.0.shrink_to_fit();
                    return Ok(word);
                }
                (None, _) => return Err(format!("a closing {} is missing", quote.or(end).unwrap_or('}'))),
                (Some(c), Some(open)) if c == open => quote = None,
                (Some(c), Some('\'')) => word.push(c),
                (Some(c @ ('"' | '\'')), None) if matches!(self, Syntax::Quoted(_)) => quote = Some(c),
                (Some(c), _) if c == self.escape() => {
                    let escapes = |next: &char| match self {
                        Syntax::Plain if !keeps_escapes => *next == '$',
                        _ => quote.is_none() || [c, '"', '$'].contains(next),
                    };
                    let escaped = chars.next_if(escapes);
                    let is_text = escaped.is_none() && (self == Syntax::Plain || quote.is_some());
                    (keeps_escapes || is_text)
                        .then_some(c)
                        .into_iter()
                        .chain(escaped)
                        .for_each(|c| word.push(c));
                }
                (Some('$'), _) => match self.variable(chars, depth)? {
                    Some(variable) => word.0.push(variable),
                    None => word.push('$'),
                },
                (Some(c), _) => word.push(c),
            }
        }
    }

    fn name(self, chars: &mut Peekable<Chars>) -> String {
        // The shell's own, such as `$$`, are variables that are never set.
        if let Some(special) = chars.next_if(|c| self != Syntax::Plain && "@*#?-$!".contains(*c)) {
            return special.into();
        }
        let is_number = chars.peek().is_some_and(char::is_ascii_digit);
        let fits = |c: &char| if is_number { c.is_ascii_digit() } else { c.is_alphanumeric() || *c == '_' };
        std::iter::from_fn(|| chars.next_if(fits)).collect()
    }

    /// What follows a `$`, unless that is only text.
    fn variable(self, chars: &mut Peekable<Chars>, depth: usize) -> Result<Option<Part>, String> {
        let is_braced = chars.next_if_eq(&'{').is_some();
        let name = self.name(chars);
        if !is_braced || (!name.is_empty() && chars.next_if_eq(&'}').is_some()) {
            let (operator, operand, replacement) = Default::default();
            return Ok((!name.is_empty()).then_some(Part::Variable { name, operator, operand, replacement }));
        }
        let mut operator = String::from_iter(chars.next_if_eq(&':').into_iter().chain(chars.next()));
        let has_pattern = matches!(&*operator, "#" | "%" | "/");
        if has_pattern {
            operator.extend(chars.next_if(|next| operator.starts_with(*next)));
        }
        if depth == MAX_DEPTH {
            return Err(format!("substitutions nest at most {MAX_DEPTH} deep"));
        }
        if name.is_empty() || !(has_pattern || matches!(&*operator, ":-" | "-" | ":+" | "+" | ":?" | "?")) {
            return Err(format!("cannot substitute ${{{name}{operator}"));
        }
        let mut until = |end| self.until(chars, Some(end), has_pattern, depth + 1);
        let (operand, replacement) = if operator.starts_with('/') {
            (until('/')?, until('}')?)
        } else {
            (until('}')?, Word::default())
        };
        Ok(Some(Part::Variable { name, operator, operand, replacement }))
    }
}

impl Word {
    pub fn literal(text: &str) -> Word {
        Word(vec![Part::Text(text.into())])
    }

    /// Its text, if it has no variables; then it can be checked before the build.
    pub fn as_literal(&self) -> Option<&str> {
        match &self.0[..] {
            [] => Some(""),
            [Part::Text(text)] => Some(text),
            _ => None,
        }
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
        let (mut expanded, mut substituted_bytes) = (String::new(), 0);
        for part in &self.0 {
            match part {
                Part::Text(text) => expanded += text,
                Part::Variable { name, operator, operand, replacement } => {
                    let value =
                        value_of(name).filter(|value| !(operator.starts_with(':') && value.is_empty()));
                    budget.spend(value.as_ref().map_or(0, String::len))?;
                    let operand = || operand.expand(value_of, budget);
                    let substituted = match (operator.trim_start_matches(':'), value) {
                        ("-", None) | ("+", Some(_)) => operand()?,
                        ("?", None) => {
                            return Err(format!("{name} is not set: {}", operand()?));
                        }
                        ("#" | "##" | "%" | "%%" | "/" | "//", value) => {
                            let (pattern, replacement) = (operand()?, replacement.expand(value_of, budget)?);
                            let value = value.unwrap_or_default();
                            // Compiling a pattern costs about as much as matching it against 64 bytes.
                            budget.spend(
                                (value.len() + 64).saturating_mul(pattern.len() + replacement.len() + 1),
                            )?;
                            edited(&value, operator, &pattern, &replacement)?
                        }
                        (_, value) => value.unwrap_or_default(),
                    };
                    expanded += &substituted;
                    // The text of a here-document may be longer than a value.
                    substituted_bytes += substituted.len();
                    if substituted_bytes > MAX_BYTES {
                        return Err(format!("with {name}, a value is longer than {MAX_BYTES} bytes"));
                    }
                }
            }
        }
        Ok(expanded)
    }
}

/// `value` without its shortest or longest start (`#`) or end (`%`) that matches `pattern`, or with the first
/// match or all of them replaced (`/`). As in Docker, the only wildcards are `*` and `?`.
fn edited(value: &str, operator: &str, pattern: &str, replacement: &str) -> Result<String, String> {
    let (mut parts, mut chars) = (Vec::new(), pattern.chars());
    while let Some(c) = chars.next() {
        parts.push(match c {
            '*' if matches!(operator, "#" | "%") => ".*?".into(),
            '*' => ".*".into(),
            '?' => ".".into(),
            '\\' => regex_lite::escape(&chars.next().unwrap_or(c).to_string()),
            c => regex_lite::escape(&c.to_string()),
        });
    }
    let compiled =
        |regex: String| Regex::new(&regex).map_err(|error| format!("the pattern {pattern:.200?}: {error}"));
    let reversed = |text: &str| String::from_iter(text.chars().rev());
    Ok(match operator {
        "#" | "##" => compiled(format!("^{}", parts.concat()))?.replace(value, "").into(),
        "%" | "%%" => {
            parts.reverse();
            reversed(&compiled(format!("^{}", parts.concat()))?.replace(&reversed(value), ""))
        }
        _ => compiled(parts.concat())?
            .replacen(value, usize::from(operator == "/"), NoExpand(replacement))
            .into(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHELL: Syntax = Syntax::Quoted('\\');

    fn expand(syntax: Syntax, text: &str) -> Result<String, String> {
        let variables = [("V", "3.11.2"), ("EMPTY", ""), ("P", "a/b*[c]"), ("S", "foobarbaz")];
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
            ("${EMPTY:-a}${EMPTY-b}${NO-${V:+c}}${EMPTY:+d}${EMPTY+e}", "ace"),
            ("${V%.*} ${V%%.*} ${V#*.} ${V##*.}", "3.11 3 11.2 2"),
            ("${S#f*b} ${S##f*b} ${S%b*} ${S%%b*}", "arbaz az foobar foo"),
            ("${S/ba/fo} ${S//ba/fo} ${V//./} ${S/b*a/$V} ${NO/a/b}", "fooforbaz fooforfoz 3112 foo3.11.2z "),
            (r"${P/\//-} ${P%\**} ${P%[c]} ${P#?}", "a-b*[c] a/b a/b* /b*[c]"),
            ("$1a $$ $?x", "a  x"),
        ] {
            assert_eq!(expand(SHELL, text).as_deref(), Ok(expected));
        }
        for text in ["${V", "'a", "${}", "${V/a}", "${V:1}", "${NO:?set it}", &"${A:-".repeat(1000)] {
            assert!(expand(SHELL, text).is_err(), "{text}");
        }
        assert!(SHELL.split(r#"a="b c"  d=e\ f 'g"'"#).eq([r#"a="b c""#, r"d=e\ f", r#"'g"'"#]));
    }

    #[test]
    fn here_documents_and_e2bs_values_keep_their_quotes() {
        let text = r#"it's "$V" \n \\ \$V $$"#;
        assert_eq!(expand(Syntax::Heredoc, text).as_deref(), Ok(r#"it's "3.11.2" n \ $V "#));
        assert_eq!(expand(Syntax::Plain, text).as_deref(), Ok(r#"it's "3.11.2" \n \\ $V $$"#));
    }
}
