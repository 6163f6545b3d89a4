//! Patterns for paths, as Go's `filepath.Match` and `.dockerignore` have them.
//!
//! Paths are relative and clean. Matching takes time in proportion to the pattern times the path.

use regex_lite::{Regex, escape};

/// The longest path that Linux takes.
const MAX_BYTES: usize = 4096;

/// A pattern that cannot be read.
#[derive(Debug, thiserror::Error)]
#[error("{0:.200?} is not a valid pattern")]
pub struct BadPattern(String);

/// Whether `text` is a pattern, and not a plain path.
pub fn has_wildcards(text: &str) -> bool {
    text.contains(['*', '?', '['])
}

/// The directories of `path` before the first name with a wildcard, and the rest.
pub fn split_at_wildcard(path: &str) -> (&str, &str) {
    let Some(wildcard) = path.find(['*', '?', '[']) else { return (path, "") };
    path[..wildcard].rfind('/').map_or(("", path), |slash| (&path[..slash], &path[slash + 1..]))
}

/// One pattern.
#[derive(Clone, Debug)]
pub struct Pattern {
    /// Also matches all that is under a match.
    regex: Regex,
    /// What every match is, or is under.
    fixed: String,
    /// How many names a match has, unless `**` leaves that open.
    depth: Option<usize>,
}

impl Pattern {
    /// A source of a COPY, in which no wildcard matches a slash.
    pub fn shallow(text: &str) -> Result<Self, BadPattern> {
        Self::new(text, false)
    }

    /// A pattern in which `**` matches any number of directories.
    pub fn deep(text: &str) -> Result<Self, BadPattern> {
        Self::new(text, true)
    }

    fn new(given: &str, is_deep: bool) -> Result<Self, BadPattern> {
        let mut names = Vec::new();
        for name in given.split('/').filter(|name| !["", "."].contains(name)) {
            if name == ".." {
                names.pop();
            } else {
                names.push(name);
            }
        }
        let text = names.join("/");
        let regex =
            Some(&text).filter(|text| text.len() <= MAX_BYTES).and_then(|text| translate(text, is_deep));
        let regex = regex.and_then(|regex| Regex::new(&format!("(?s)^{regex}(?:/|$)")).ok());
        Ok(Self {
            regex: regex.ok_or_else(|| BadPattern(given.into()))?,
            fixed: if text.contains('\\') { "" } else { split_at_wildcard(&text).0 }.into(),
            depth: (!is_deep || !text.contains("**")).then_some(names.len()),
        })
    }

    /// Whether it matches `path`, or a directory above it.
    pub fn covers(&self, path: &str) -> bool {
        self.regex.is_match(path)
    }

    /// Whether it matches `path` itself. With `**`, also if it matches a directory above it.
    pub fn matches(&self, path: &str) -> bool {
        self.depth.is_none_or(|depth| path.split('/').count() == depth) && self.covers(path)
    }

    /// Whether it could match something under `directory`.
    pub fn may_match_under(&self, directory: &str) -> bool {
        let is_on_the_way =
            || directory.split('/').zip(self.fixed.split('/')).all(|(one, other)| one == other);
        self.depth.is_none_or(|depth| directory.split('/').count() < depth)
            && (self.fixed.is_empty() || is_on_the_way())
    }
}

fn translate(text: &str, is_deep: bool) -> Option<String> {
    let (mut regex, mut chars) = (String::new(), text.chars().peekable());
    let literal = |c: char| escape(c.encode_utf8(&mut [0; 4]));
    while let Some(c) = chars.next() {
        match c {
            '*' if is_deep && chars.next_if_eq(&'*').is_some() => {
                let is_whole_name = chars.next_if_eq(&'/').is_some();
                regex += if is_whole_name { "(?:.*/)?" } else { ".*" };
            }
            '*' => regex += "[^/]*",
            '?' => regex += "[^/]",
            '[' => {
                regex += if chars.next_if_eq(&'^').is_some() { "[^/" } else { "[" };
                loop {
                    match chars.next()? {
                        ']' => break regex.push(']'),
                        '-' => regex.push('-'),
                        '\\' => regex += &literal(chars.next()?),
                        c => regex += &literal(c),
                    }
                }
            }
            '\\' => regex += &literal(chars.next().unwrap_or(c)),
            c => regex += &literal(c),
        }
    }
    Some(regex)
}

/// The patterns of a `.dockerignore` or of `--exclude`, each with whether it takes back what earlier ones
/// left out.
#[derive(Clone, Default)]
pub struct Ignored(Vec<(Pattern, bool)>);

impl Ignored {
    /// Adds a pattern, which is an exception if it starts with `!`.
    pub fn add(&mut self, text: &str) -> Result<(), BadPattern> {
        let (text, is_exception) = text.strip_prefix('!').map_or((text, false), |rest| (rest.trim(), true));
        self.0.push((Pattern::deep(text)?, is_exception));
        Ok(())
    }

    /// The last pattern that matches `path`, or a directory above it, decides.
    pub fn has(&self, path: &str) -> bool {
        self.0
            .iter()
            .rfind(|(pattern, _)| pattern.covers(path))
            .is_some_and(|(_, is_exception)| !is_exception)
    }

    /// Whether an exception could take back something under `directory`.
    pub fn may_keep_under(&self, directory: &str) -> bool {
        self.0.iter().any(|(pattern, is_exception)| *is_exception && pattern.may_match_under(directory))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_as_in_go() {
        for (pattern, path, expected) in [
            ("*.txt", "a.txt", true),
            ("*.txt", "d/a.txt", false),
            ("**.txt", "d/a.txt", false),
            ("d*", "d/a.txt", false),
            ("./d/?.[a-t]xt", "d/a.txt", true),
            ("[^a]", "a", false),
            ("[!a]", "a", true),
            ("arr[[]0].txt", "arr[0].txt", true),
            (r"a\*", "a*", true),
            (r"a\*", "ab", false),
            ("(a|b)+", "a", false),
        ] {
            assert_eq!(Pattern::shallow(pattern).unwrap().matches(path), expected, "{pattern} {path}");
        }
        assert!(["[", "[]", "[z-a]"].iter().all(|text| Pattern::shallow(text).is_err()));
        assert!(!Pattern::shallow(&format!("{}b", "*a".repeat(50))).unwrap().matches(&"a".repeat(200)));
    }

    #[test]
    fn a_walk_enters_only_directories_that_may_hold_a_match() {
        let pattern = Pattern::deep("usr/lib/*/a").unwrap();
        let entered =
            ["usr", "usr/lib/x", "usr/lib/x/y", "usr/bin"].map(|path| pattern.may_match_under(path));
        assert_eq!(entered, [true, true, false, false]);
        assert!(Pattern::deep("src/**/*.c").unwrap().may_match_under("src/a/b/c"));
    }
}
