//! The value of `RUN --mount`. It is split into options with the Dockerfile, and understood at its step,
//! since any option but `from` may name variables.

use std::collections::BTreeMap;

use aenv_guest_protocol::build::Access;

use crate::origin::Origin;
use crate::word::Word;

/// A mount as it is written.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Mount {
    pub from: Option<Origin>,
    /// The build's context, which a bind mount takes if there is no `from`.
    pub context: Origin,
    /// By their names in lower case. One that stands alone has the value `true`.
    pub options: Vec<(String, Word)>,
}

/// A mount with its variables filled in. Paths are as they were given.
#[derive(Debug, PartialEq)]
pub(crate) enum Mounting {
    Bind {
        target: String,
        origin: Origin,
        source: String,
        is_read_only: bool,
    },
    Cache {
        target: String,
        cache: Cache,
        is_read_only: bool,
        is_locked: bool,
    },
    Tmpfs {
        target: String,
        bytes: u64,
        is_read_only: bool,
    },
    Secret {
        id: String,
        target: Option<String>,
        variable: Option<String>,
        access: Access,
        is_required: bool,
    },
    /// An SSH agent's socket that the step can do without.
    Nothing,
}

/// All that tells one cache from another.
#[derive(Debug, PartialEq)]
pub(crate) struct Cache {
    pub id: String,
    /// The directory that it starts as a copy of.
    pub seed: Option<(Origin, String)>,
    pub access: Access,
}

pub(crate) fn boolean(name: &str, value: &str) -> Result<bool, String> {
    match &*value.to_ascii_lowercase() {
        "true" | "t" | "1" => Ok(true),
        "false" | "f" | "0" => Ok(false),
        _ => Err(format!("{name} is true or false, not {value:.200?}")),
    }
}

/// Such as `64m` or `1.5GiB`. Every unit is a power of two.
fn bytes(text: &str) -> Option<u64> {
    let text = text.to_ascii_lowercase();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let unit = unit.trim().trim_end_matches('b').trim_end_matches('i');
    let power = ["", "k", "m", "g", "t", "p"].iter().position(|known| *known == unit)?;
    Some((number.parse::<f64>().ok()? * (1_u64 << (10 * power)) as f64) as u64)
}

/// Those that are yet to be understood.
struct Options(BTreeMap<String, String>);

impl Options {
    fn text(&mut self, names: &[&str]) -> Option<String> {
        names
            .iter()
            .filter_map(|name| self.0.remove(*name))
            .fold(None, |_, value| Some(value))
            .filter(|value| !value.is_empty())
    }

    fn flag(&mut self, names: &[&str]) -> Result<Option<bool>, String> {
        self.text(names).map(|value| boolean(names[0], &value)).transpose()
    }

    fn access(&mut self, mode: u32) -> Result<Access, String> {
        let mut number = |name, radix, default| match self.text(&[name]) {
            Some(text) => {
                u32::from_str_radix(&text, radix).map_err(|_| format!("{text:.200?} is not a {name}"))
            }
            None => Ok(default),
        };
        Ok(Access {
            uid: number("uid", 10, 0)?,
            gid: number("gid", 10, 0)?,
            mode: number("mode", 8, mode)? & 0o7777,
        })
    }
}

impl Mount {
    pub fn understood(&self, expand: &dyn Fn(&Word) -> Result<String, String>) -> Result<Mounting, String> {
        let options = self.options.iter().map(|(name, value)| Ok((name.clone(), expand(value)?)));
        let mut options = Options(options.collect::<Result<_, String>>()?);
        let kind = options.text(&["type"]).map_or("bind".into(), |kind| kind.to_ascii_lowercase());
        let (target, source, id) = (
            options.text(&["target", "dst", "destination"]),
            options.text(&["source", "src"]),
            options.text(&["id"]),
        );
        let is_read_only =
            options.flag(&["ro", "readonly"])?.or(options.flag(&["rw", "readwrite"])?.map(|rw| !rw));
        let is_read_only = is_read_only.unwrap_or(kind == "bind");
        let needed = || target.clone().ok_or_else(|| format!("a mount of type {kind} needs a target"));
        let mounting = match &*kind {
            "bind" => {
                let origin = self.from.clone().unwrap_or_else(|| self.context.clone());
                Mounting::Bind { target: needed()?, origin, source: source.unwrap_or_default(), is_read_only }
            }
            "cache" => {
                let is_locked =
                    match options.text(&["sharing"]).map(|mode| mode.to_ascii_lowercase()).as_deref() {
                        None | Some("shared" | "private") => false,
                        Some("locked") => true,
                        Some(other) => {
                            return Err(format!("sharing is shared, private or locked, not {other:.200?}"));
                        }
                    };
                let (target, seed) =
                    (needed()?, self.from.clone().map(|from| (from, source.unwrap_or_default())));
                let id = id.unwrap_or_else(|| target.trim_end_matches('/').into());
                Mounting::Cache {
                    target,
                    cache: Cache { id, seed, access: options.access(0o755)? },
                    is_read_only,
                    is_locked,
                }
            }
            "tmpfs" => {
                let size = options.text(&["size"]).unwrap_or("0".into());
                let bytes = bytes(&size).ok_or_else(|| format!("{size:.200?} is not a size"))?;
                Mounting::Tmpfs { target: needed()?, bytes, is_read_only }
            }
            "secret" => {
                let last_name = |path: &str| path.rsplit('/').next().unwrap_or_default().to_owned();
                let id = source
                    .or(id)
                    .or(target.as_deref().map(last_name))
                    .ok_or("a secret needs an id or a target")?;
                let variable = options.text(&["env"]);
                let target =
                    target.or_else(|| variable.is_none().then(|| format!("/run/secrets/{}", last_name(&id))));
                let (access, is_required) =
                    (options.access(0o400)?, options.flag(&["required"])? == Some(true));
                Mounting::Secret { id, target, variable, access, is_required }
            }
            "ssh" if options.flag(&["required"])? == Some(true) => return Err(NO_AGENT.into()),
            "ssh" => options.access(0).map(|_| Mounting::Nothing)?,
            _ => return Err(format!("{kind:.200?} is not a type of mount")),
        };
        match options.0.keys().next() {
            Some(name) => Err(format!("a mount of type {kind} has no option {name:.200?}")),
            None => Ok(mounting),
        }
    }
}

pub(crate) const NO_AGENT: &str = "RUN --mount=type=ssh,required is not supported: a build runs on the node, \
    which cannot reach your SSH agent; mount a key with type=secret";

#[cfg(test)]
mod tests {
    use super::*;

    fn understood(text: &str) -> Result<Mounting, String> {
        let options = text.split(',').map(|option| option.split_once('=').unwrap_or((option, "true")));
        let options = options.map(|(name, value)| (name.into(), Word::literal(value))).collect();
        let mount = Mount { from: None, context: Origin::Upload("context".into()), options };
        mount.understood(&|word| Ok(word.as_literal().unwrap().into()))
    }

    #[test]
    fn defaults_are_dockers() {
        let (origin, source) = (Origin::Upload("context".into()), String::new());
        assert_eq!(
            understood("dst=."),
            Ok(Mounting::Bind { target: ".".into(), origin, source, is_read_only: true })
        );
        let tmpfs = Mounting::Tmpfs { target: "/t".into(), bytes: 1536 << 10, is_read_only: false };
        assert_eq!(understood("type=tmpfs,target=/t,size=1.5MiB"), Ok(tmpfs));
        for (text, expected) in [
            ("type=secret,id=a", ("a", Some("/run/secrets/a"), None)),
            ("type=secret,target=/etc/b", ("b", Some("/etc/b"), None)),
            ("type=secret,id=a,env=A", ("a", None, Some("A"))),
        ] {
            let Ok(Mounting::Secret { id, target, variable, access, is_required: false }) = understood(text)
            else {
                panic!("{text}")
            };
            assert_eq!(((&*id, target.as_deref(), variable.as_deref()), access.mode), (expected, 0o400));
        }
    }
}
