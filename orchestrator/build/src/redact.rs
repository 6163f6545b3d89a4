//! Keeping the accounts in URLs out of builds' logs, which are saved.

/// `text`, with `***` in place of the name and password in each HTTP URL.
pub(crate) fn without_accounts(text: &str) -> String {
    let mut redacted = String::new();
    for part in text.split_inclusive("://") {
        let is_url = redacted.ends_with("http://") || redacted.ends_with("https://");
        let authority = part.split(|c: char| "/?#".contains(c) || c.is_whitespace()).next();
        match authority.filter(|_| is_url).and_then(|authority| authority.rfind('@')) {
            Some(at) => redacted.extend(["***", &part[at..]]),
            None => redacted += part,
        }
    }
    redacted
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn accounts_are_masked_and_nothing_else() {
        assert_eq!(
            without_accounts("http://u:p@ss@a.test/x https://token@b.test"),
            "http://***@a.test/x https://***@b.test"
        );
        for text in ["docker://app@sha256:0", "https://a.test/@scope/b", "http://a.test me@b.test", "://@é"]
        {
            assert_eq!(without_accounts(text), text);
        }
    }
}
