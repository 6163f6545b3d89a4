//! A domain, or all the names below one.

use aenv_egress::Name;

/// A name, `*.name` for the names below it at any depth, or `*` for all.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Domain {
    /// For a wildcard it has its leading dot, or is empty.
    text: String,
    is_wildcard: bool,
}

impl Domain {
    /// Reads one in any letter case.
    pub fn parse(entry: &str) -> Option<Self> {
        let (text, is_wildcard) = match entry.trim() {
            "*" => (String::new(), true),
            entry => match entry.strip_prefix("*.") {
                Some(parent) => (format!(".{}", Name::parse(parent)?.as_str()), true),
                None => (Name::parse(entry)?.as_str().to_owned(), false),
            },
        };
        Some(Self { text, is_wildcard })
    }

    pub(crate) fn matches(&self, name: &Name) -> bool {
        if self.is_wildcard { name.as_str().ends_with(&self.text) } else { name.as_str() == self.text }
    }

    /// Of those that match a name, the name itself has the most, and then the longest wildcard.
    pub(crate) fn closeness(&self) -> usize {
        self.text.len()
    }
}

impl std::fmt::Display for Domain {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}{}", if self.is_wildcard { "*" } else { "" }, self.text)
    }
}
