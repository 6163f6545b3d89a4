//! `/build/export`: the files that one source of a COPY can mean, from which the server then chooses.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use aenv_context::{Packer, Pattern};

use super::super::Walk;
use super::super::archive::send;
use super::resolve;
use crate::error::{Code, Result};
use crate::http::{Query, Response};

/// What is at `path` under `root`, or what `pattern` matches there, each under its whole path from `root`.
/// With `parents`, the pattern may have `**`, and a link that it matches is not followed.
pub fn export(query: &Query) -> Result<Response> {
    let [root, path] = ["root", "path"].map(|name| PathBuf::from(query.get(name).unwrap_or("/")));
    let has_parents = query.get("parents").is_some();
    let pattern = query.get("pattern").map(if has_parents { Pattern::deep } else { Pattern::shallow });
    let pattern = pattern.transpose().map_err(|error| Code::InvalidArgument.because(error))?;
    let top = resolve(&root, &path)?;
    let name = Path::new(".").join(path.strip_prefix("/").unwrap_or(&path));
    Ok(send(move |archive| {
        let mut packer = Packer::default();
        let Some(pattern) = pattern else { return append_tree(archive, &mut packer, &top, &name) };
        let mut pending = Vec::from_iter(Walk::below(&top, 1));
        while let Some((found, kind)) = pending.pop() {
            let relative = found.strip_prefix(&top).map_err(io::Error::other)?;
            if pattern.matches(&relative.to_string_lossy()) {
                let followed = resolve(&root, &path.join(relative)).ok();
                let real = followed.filter(|real| !has_parents && real.exists()).unwrap_or(found.clone());
                append_tree(archive, &mut packer, &real, &name.join(relative))?;
            } else if kind.is_dir() && pattern.may_match_under(&relative.to_string_lossy()) {
                packer.append(archive, &found, &name.join(relative))?;
                pending.extend(Walk::below(&found, 1));
            }
        }
        Ok(())
    }))
}

/// Appends nothing if `top` is missing.
fn append_tree(
    archive: &mut tar::Builder<impl Write>,
    packer: &mut Packer,
    top: &Path,
    name: &Path,
) -> io::Result<()> {
    let Ok(metadata) = top.symlink_metadata() else { return Ok(()) };
    packer.append(archive, top, name)?;
    for (path, _) in Walk::below(top, if metadata.is_dir() { u32::MAX } else { 0 }) {
        packer.append(archive, &path, &name.join(path.strip_prefix(top).map_err(io::Error::other)?))?;
    }
    Ok(())
}
