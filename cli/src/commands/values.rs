//! Parsers for the values of flags.

/// A whole number of seconds, or a duration such as `5m` or `1h30m`.
pub fn seconds(text: &str) -> Result<u32, String> {
    let text = text.trim();
    let duration = || humantime::parse_duration(text).ok()?.as_secs().try_into().ok();
    text.parse()
        .ok()
        .or_else(duration)
        .ok_or_else(|| "expected seconds, or a duration such as 5m or 2h".to_owned())
}

/// A whole number of MiB, or a size such as `512M` or `2GiB`.
pub fn mebibytes(text: &str) -> Result<u32, String> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let scale = match unit.trim() {
        "" | "m" | "mb" | "mib" => Some(1),
        "g" | "gb" | "gib" => Some(1024),
        _ => None,
    };
    let size = scale.and_then(|scale| number.parse::<u32>().ok()?.checked_mul(scale));
    size.ok_or_else(|| "expected MiB, or a size such as 512MiB or 2GiB".to_owned())
}

pub fn pair(text: &str) -> Result<(String, String), String> {
    let pair = text.split_once('=').filter(|(name, _)| !name.is_empty());
    pair.map(|(name, value)| (name.to_owned(), value.to_owned()))
        .ok_or_else(|| "expected NAME=VALUE".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_read_as_people_write_them() {
        assert_eq!(["300", " 5m", "1h 30m"].map(seconds), [Ok(300), Ok(300), Ok(5400)]);
        assert_eq!(["512", "512M", "2 GiB"].map(mebibytes), [Ok(512), Ok(512), Ok(2048)]);
        assert_eq!(pair("A=b=c"), Ok(("A".into(), "b=c".into())));
        assert!(seconds("-1").is_err() && mebibytes("1.5G").is_err() && pair("=b").is_err());
    }
}
