//! The sources of ADD that are addresses: a file to download, or a git repository.

use base64::prelude::{BASE64_STANDARD, Engine};

use crate::Secrets;
use crate::mount::boolean;

#[derive(Debug, PartialEq)]
pub(crate) enum Remote {
    File { url: String, name: String },
    Git(Git),
}

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Git {
    pub url: String,
    /// A branch, a tag or a commit; with none, the default branch.
    pub reference: String,
    pub directory: String,
    pub checksum: Option<String>,
    pub keeps_git_dir: Option<bool>,
    pub skips_submodules: bool,
}

pub(crate) const NO_SSH: &str = "ADD over SSH is not supported: a build runs on the node, which cannot reach \
    your SSH agent; use https:// and the secret GIT_AUTH_TOKEN";

/// The host of a URL, with its port.
fn authority(url: &str) -> &str {
    let authority = url.split_once("://").and_then(|(_, rest)| rest.split(['/', '?', '#']).next());
    authority.and_then(|authority| authority.rsplit('@').next()).unwrap_or_default()
}

impl Remote {
    /// Nothing, if `source` is a path.
    pub fn parse(source: &str) -> Result<Option<Remote>, String> {
        let (address, fragment) = source.split_once('#').unwrap_or((source, ""));
        let (url, query) = address.split_once('?').unwrap_or((address, ""));
        match url.split_once("://") {
            Some(("http" | "https", rest)) if !url.ends_with(".git") => {
                let path = rest.split_once('/').map_or("", |(_, path)| path);
                let path = percent_encoding::percent_decode_str(path).decode_utf8_lossy();
                let name =
                    path.rsplit('/').find(|name| !name.is_empty()).filter(|name| ![".", ".."].contains(name));
                Ok(Some(Remote::File { url: address.into(), name: name.unwrap_or("__unnamed__").into() }))
            }
            Some(("http" | "https" | "git", _)) => {
                Git::new(url, query, fragment).map(|git| Some(Remote::Git(git)))
            }
            Some(("ssh", _)) => Err(NO_SSH.into()),
            _ if source.starts_with("git@") && source.contains(':') => Err(NO_SSH.into()),
            _ => Ok(None),
        }
    }

    /// Whether it can only ever be one thing, if it has this `--checksum`.
    pub fn is_pinned_by(&self, checksum: &str) -> bool {
        const COMMIT_DIGITS: usize = 40;
        match self {
            Remote::File { .. } => !checksum.is_empty(),
            Remote::Git(_) => checksum.len() >= COMMIT_DIGITS,
        }
    }

    /// The `Authorization` header that the build's secrets have for it, under Docker's names for those.
    pub fn authorization(&self, secrets: &Secrets) -> Option<String> {
        let secret = |id: String| Some(String::from_utf8_lossy(secrets.get(&id)?).trim().to_owned());
        match self {
            Remote::File { url, .. } => {
                let host = authority(url);
                let host =
                    host.rsplit_once(':').filter(|_| !host.ends_with(']')).map_or(host, |(host, _)| host);
                let token = || Some(format!("Bearer {}", secret(format!("HTTP_AUTH_TOKEN_{host}"))?));
                secret(format!("HTTP_AUTH_HEADER_{host}")).or_else(token)
            }
            Remote::Git(Git { url, .. }) => [&format!(".{}", authority(url)), ""].iter().find_map(|host| {
                let basic =
                    |token| format!("Basic {}", BASE64_STANDARD.encode(format!("x-access-token:{token}")));
                secret(format!("GIT_AUTH_HEADER{host}"))
                    .or_else(|| secret(format!("GIT_AUTH_TOKEN{host}")).map(basic))
            }),
        }
    }
}

impl Git {
    fn new(url: &str, query: &str, fragment: &str) -> Result<Git, String> {
        let (reference, directory) = fragment.split_once(':').unwrap_or((fragment, ""));
        let mut git = Git {
            url: url.into(),
            reference: reference.into(),
            directory: directory.into(),
            ..Git::default()
        };
        for (name, value) in form_urlencoded::parse(query.as_bytes()) {
            let is_on = || boolean(&name, if value.is_empty() { "true" } else { &value });
            match &*name {
                "ref" => git.reference = value.to_string(),
                "tag" => git.reference = format!("refs/tags/{}", value.trim_start_matches("refs/tags/")),
                "branch" => git.reference = format!("refs/heads/{}", value.trim_start_matches("refs/heads/")),
                "subdir" => git.directory = value.to_string(),
                "checksum" | "commit" => git.checksum = Some(value.to_string()),
                "keep-git-dir" => git.keeps_git_dir = Some(is_on()?),
                "submodules" => git.skips_submodules = !is_on()?,
                // These choose only the files' times, and how the same commit is fetched.
                "mtime" | "fetch-by-commit" => {}
                _ => return Err(format!("a repository's address has no option {name:.200?}")),
            }
        }
        if git.reference.starts_with(['-', '+']) || git.reference.contains(':') {
            return Err(format!("{:.200?} is not a branch, a tag or a commit", git.reference));
        }
        Ok(git)
    }

    /// What its credentials are sent to: submodules on the same server have them too.
    pub fn server(&self) -> String {
        format!("{}://{}/", self.url.split(':').next().unwrap_or_default(), authority(&self.url))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(source: &str) -> Remote {
        Remote::parse(source).unwrap().unwrap()
    }

    #[test]
    fn addresses_read_as_in_docker() {
        for (source, expected) in
            [("http://a.test/b/c%20d.tgz?e=f/g", "c d.tgz"), ("https://a.test", "__unnamed__")]
        {
            assert!(matches!(parse(source), Remote::File { name, .. } if name == expected), "{source}");
        }
        let (url, reference, directory) =
            ("https://a.test/b.git".into(), "refs/tags/v1".into(), "docs".into());
        let git = Remote::Git(Git { url, reference, directory, ..Git::default() });
        assert_eq!(parse("https://a.test/b.git#refs/tags/v1:docs"), git);
        assert_eq!(parse("https://a.test/b.git?tag=v1&subdir=docs"), git);
        assert_eq!(Remote::parse("vendor/b.git"), Ok(None));
        assert!(
            ["git@a.test:b.git", "git://a.test/b#--upload-pack=x"]
                .iter()
                .all(|source| Remote::parse(source).is_err())
        );
    }

    #[test]
    fn a_secret_goes_only_to_its_host() {
        let given = [("HTTP_AUTH_TOKEN_a.test", "t\n"), ("GIT_AUTH_HEADER.a.test:8", "h")];
        let secrets = Secrets::new(given.map(|(id, secret)| (id.into(), secret.into())).into()).unwrap();
        let sources =
            ["http://a.test:8/f", "http://a.test@b.test/f", "http://a.test:8/r.git", "http://b.test/r.git"];
        let sent = sources.map(|source| parse(source).authorization(&secrets));
        assert_eq!(sent, [Some("Bearer t".into()), None, Some("h".into()), None]);
    }
}
