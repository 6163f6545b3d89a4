//! Sizes and durations as people write them, for flags, variables and settings files.

/// A whole number of seconds, or a duration such as `5m` or `1h30m`.
pub fn seconds(text: &str) -> Result<u32, String> {
    let text = text.trim();
    let duration = humantime::parse_duration(text).ok().filter(|duration| duration.subsec_nanos() == 0);
    let seconds = text.parse().ok().or_else(|| duration?.as_secs().try_into().ok());
    seconds.ok_or_else(|| "expected whole seconds, or a duration such as 5m or 2h".to_owned())
}

/// The same, but not zero.
pub fn some_seconds(text: &str) -> Result<u32, String> {
    Some(seconds(text)?).filter(|seconds| *seconds > 0).ok_or_else(|| "expected at least 1s".to_owned())
}

/// A whole number of MiB, or a size such as `512M` or `2GiB`. Every unit is a power of two.
pub fn mebibytes(text: &str) -> Result<u32, String> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let scale = match unit.trim().trim_end_matches('b').trim_end_matches('i') {
        "m" => Some(1),
        "g" => Some(1 << 10),
        "t" => Some(1 << 20),
        _ => unit.is_empty().then_some(1),
    };
    let size = scale.and_then(|scale| number.parse::<u32>().ok()?.checked_mul(scale));
    size.ok_or_else(|| "expected a whole number of MiB, or a size such as 512MiB or 2GiB".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_as_people_write_them() {
        assert_eq!(["300", " 5m", "1h 30m", "0"].map(seconds), [Ok(300), Ok(300), Ok(5400), Ok(0)]);
        assert!(["-1", "", "500ms"].iter().all(|text| seconds(text).is_err()) && some_seconds("0s").is_err());
    }

    #[test]
    fn sizes_read_as_people_write_them() {
        for text in ["2048", "2048M", "2g", " 2 GiB\r", "2GB", "2Gi"] {
            assert_eq!(mebibytes(text), Ok(2048), "{text:?}");
        }
        assert_eq!(mebibytes("2T"), Ok(2 << 20));
        for text in ["", "G", "1.5G", "-1", "2B", "2K", "4194304G"] {
            assert!(mebibytes(text).is_err(), "{text:?}");
        }
    }
}
