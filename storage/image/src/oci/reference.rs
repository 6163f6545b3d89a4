//! The name of an image in a registry: `[HOST/]NAME[:TAG][@DIGEST]`.

use super::digest::Digest;
use crate::error::{Result, invalid};

pub const DOCKER_HUB: &str = "docker.io";

/// Each part is safe in a URL.
#[derive(Debug, PartialEq)]
pub struct Reference {
    pub host: String,
    pub name: String,
    pub tag: String,
    pub digest: Option<Digest>,
}

/// A registry as settings and Docker's file may spell it, in its one form.
pub fn canonical_host(text: &str) -> String {
    let text = text.trim();
    let host = text.split_once("://").map_or(text, |(_, rest)| rest).split('/').next().unwrap_or_default();
    match host.to_ascii_lowercase().as_str() {
        "index.docker.io" | "registry-1.docker.io" => DOCKER_HUB.into(),
        host => host.into(),
    }
}

impl Reference {
    pub fn parse(text: &str, default_host: &str) -> Result<Self> {
        let rest = text.trim();
        let rest = rest.strip_prefix("docker://").unwrap_or(rest);
        let (rest, digest) = rest.split_once('@').map_or((rest, None), |(rest, digest)| (rest, Some(digest)));
        let (host, rest) = (rest.split_once('/'))
            .filter(|(first, _)| first.contains(['.', ':']) || *first == "localhost")
            .unwrap_or((default_host, rest));
        let (name, tag) = rest.split_once(':').unwrap_or((rest, "latest"));
        let (host, name) = (canonical_host(host), name.to_ascii_lowercase());

        let is_word = |word: &str, punctuation: &str| {
            word.len() < 256
                && word.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_' || c == '[')
                && word.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
        };
        if !(is_word(&host, ".-:[]")
            && name.split('/').all(|part| is_word(part, "._-"))
            && is_word(tag, "._-"))
        {
            return Err(invalid(format!(
                "{text:.300?} is not an image's name, such as ubuntu:24.04 or ghcr.io/team/app"
            )));
        }
        let name = if host == DOCKER_HUB && !name.contains('/') { format!("library/{name}") } else { name };
        Ok(Self {
            host,
            name,
            tag: tag.into(),
            digest: digest.map(|text| text.to_owned().try_into()).transpose()?,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_completed_as_docker_does() {
        for (text, meant) in [
            (" Ubuntu\r\n", "docker.io library/ubuntu latest"),
            ("index.docker.io/team/app:V1.2", "docker.io team/app V1.2"),
            ("docker://localhost:5000/a/b/c:d", "localhost:5000 a/b/c d"),
            ("[::1]:5000/app", "[::1]:5000 app latest"),
        ] {
            let Reference { host, name, tag, .. } = Reference::parse(text, DOCKER_HUB).unwrap();
            assert_eq!(format!("{host} {name} {tag}"), meant);
        }
        for text in [
            "",
            "/etc/passwd",
            "../a",
            "a/../b",
            "a:b?c",
            "a b",
            "a@sha256:../x",
            "u:p@host.io/a",
            "file:///a",
        ] {
            assert!(Reference::parse(text, DOCKER_HUB).is_err(), "{text}");
        }
    }
}
