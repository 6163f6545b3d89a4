//! Host names, in the one form in which they are compared.

/// A host name in lower case, without a final dot. It is never an address.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Name(String);

impl Name {
    /// Reads a name in any letter case, with or without its final dot.
    pub fn parse(text: &str) -> Option<Self> {
        Self::from_labels(text.strip_suffix('.').unwrap_or(text).split('.').map(str::as_bytes))
    }

    /// The name that has these labels.
    pub fn from_labels<'a>(labels: impl Iterator<Item = &'a [u8]>) -> Option<Self> {
        let plain = |label: &'a [u8]| {
            let is_plain = label.iter().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(byte));
            str::from_utf8(label).ok().filter(|_| is_plain && (1..=63).contains(&label.len()))
        };
        let labels = labels.map(plain).collect::<Option<Vec<_>>>()?;
        let name = labels.join(".").to_ascii_lowercase();
        (name.len() <= 253 && !labels.last()?.bytes().all(|byte| byte.is_ascii_digit())).then_some(Self(name))
    }

    /// Its text.
    pub fn as_str(&self) -> &str {
        &self.0
    }
}
