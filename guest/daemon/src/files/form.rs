//! The name of a file in a multipart form, as its sender meant it.
//!
//! Senders escape names in two ways, and say nothing of which. Both write `%22`, `%0A` and `%0D` for a
//! quote and the line ends, and leave `%` itself alone. Browsers, Node and curl stop there. Python's and Go's
//! libraries also put a backslash before a backslash, and the former escape other control characters.

/// Whether the form with this boundary comes from the first kind of sender, who begin it with dashes.
pub fn is_from_browser(boundary: &str) -> bool {
    boundary.starts_with("--")
}

/// The `filename` in a part's `Content-Disposition`, if it is quoted.
pub fn file_name(disposition: &str, is_from_browser: bool) -> Option<String> {
    let is_escaped = |byte: &u8| matches!(byte, b'"' | b'\n' | b'\r') || !is_from_browser && *byte < b' ';
    let mut rest = disposition.split_once("filename=\"")?.1.chars();
    let mut name = String::new();
    loop {
        name.push(match rest.next()? {
            '"' => return Some(name),
            '\\' if !is_from_browser && rest.as_str().starts_with(['\\', '"']) => rest.next()?,
            '%' => {
                let digits = rest.as_str().get(..2).unwrap_or_default();
                let byte = u8::from_str_radix(digits, 16).ok().filter(|byte| format!("{byte:02X}") == digits);
                byte.filter(is_escaped).inspect(|_| _ = rest.nth(1)).map_or('%', char::from)
            }
            other => other,
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_senders_escapes_are_undone_and_no_others() {
        for (sent, is_from_browser, meant) in [
            (r"a\\b\\", false, r"a\b\"),
            (r"a\\b\", true, r"a\\b\"),
            (r#"say%22hi\"; é"#, false, r#"say"hi"; é"#),
            ("two%0D%0Alines%09", false, "two\r\nlines\t"),
            ("two%0Alines%09", true, "two\nlines%09"),
            ("a%20b%0a%+9%é100%", false, "a%20b%0a%+9%é100%"),
        ] {
            let disposition = format!(r#"form-data; name="file"; filename="{sent}""#);
            assert_eq!(file_name(&disposition, is_from_browser).as_deref(), Some(meant));
        }
        assert_eq!(file_name(r#"form-data; filename="open"#, false), None);
    }
}
