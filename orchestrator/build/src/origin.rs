//! Where the files of a stage or a step come from.

/// E2B's default image, which is our `base`.
const E2B_BASE: [&str; 4] =
    ["e2bdev/base", "e2bdev/base:latest", "docker.io/e2bdev/base", "docker.io/e2bdev/base:latest"];
const TEMPLATE_SCHEME: &str = "template://";

/// Where a stage, or files to copy, come from.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Base {
    Image(String),
    Template(String),
    /// An earlier stage.
    Stage(usize),
}

impl Base {
    pub fn named(name: &str) -> Base {
        match name.trim() {
            name if E2B_BASE.contains(&name) => Base::Template("base".into()),
            name => name
                .strip_prefix(TEMPLATE_SCHEME)
                .map_or(Base::Image(name.into()), |name| Base::Template(name.into())),
        }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Origin {
    /// By its hash, which is empty if the client sent no context.
    Upload(String),
    Disk(Base),
}
