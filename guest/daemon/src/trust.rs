//! Having the guest trust the node's certificate authority, with which the egress gateway signs.
//!
//! The system's bundle gets it, and so does the directory from which that bundle is rebuilt. Programs that bring a
//! bundle of their own are led to the system's by variables. Containers get it from [`container`].

pub mod container;

use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, MutexGuard, PoisonError};

/// Of Debian and Alpine, Fedora, and SUSE.
const BUNDLES: [&str; 3] =
    ["etc/ssl/certs/ca-certificates.crt", "etc/pki/tls/certs/ca-bundle.crt", "etc/ssl/ca-bundle.pem"];
/// The first is always written, and tells later what must be taken out of the bundle.
const ANCHORS: [&str; 3] = [
    "usr/local/share/ca-certificates/aenv-egress.crt",
    "etc/pki/ca-trust/source/anchors/aenv-egress.crt",
    "etc/pki/trust/anchors/aenv-egress.crt",
];
/// What `update-ca-certificates` makes of the first.
const ANCHOR_LINK: &str = "aenv-egress.pem";
/// These two enclose the usual authorities, in an image that had none.
const SUPPLIED: &str = "# The image had no bundle, so aenv supplied this one.\n";
const SUPPLIED_END: &str = "# Here ends what aenv supplied.\n";
/// Python's `ssl` and `httpx`, uv, cargo and Go read the first; pip and `requests` the second.
const BUNDLE_VARIABLES: [&str; 2] = ["SSL_CERT_FILE", "REQUESTS_CA_BUNDLE"];
const NODE_VARIABLE: &str = "NODE_EXTRA_CA_CERTS";
/// Comes before every other `runc` on the usual path.
const RUNC: &str = "usr/local/sbin/runc";
/// Leads to the daemon's own program. It goes at a reboot, so [`RUNC`] never leads to another process's.
const OWN_PROGRAM: &str = "/dev/.aenv-runc";

/// The authority that is trusted, and the bundle that has it.
static TRUSTED: Mutex<Option<(String, PathBuf)>> = Mutex::new(None);

/// The directories that were made for it, which an image must not gain.
static MADE: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

pub enum Trusted {
    Done,
    NeedsRoots,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

fn make_parent(path: &Path) -> io::Result<()> {
    let missing = Vec::from_iter(path.ancestors().skip(1).take_while(|directory| !directory.exists()));
    missing
        .into_iter()
        .rev()
        .try_for_each(|directory| fs::create_dir(directory).map(|()| lock(&MADE).push(directory.into())))
}

/// What every command gets, unless it has its own values.
pub fn variables() -> Vec<(&'static str, PathBuf)> {
    let Some((_, bundle)) = lock(&TRUSTED).clone() else { return Vec::new() };
    let node = (NODE_VARIABLE, Path::new("/").join(ANCHORS[0]));
    BUNDLE_VARIABLES.map(|name| (name, bundle.clone())).into_iter().chain([node]).collect()
}

/// Blocks.
pub fn set(authority: Option<String>, roots: Option<String>) -> io::Result<Trusted> {
    let root = Path::new("/");
    let Some(authority) = authority else {
        *lock(&TRUSTED) = None;
        remove(root)?;
        // Those that hold anything by now stay.
        lock(&MADE).drain(..).rev().for_each(|directory| drop(fs::remove_dir(directory)));
        return Ok(Trusted::Done);
    };
    if lock(&TRUSTED).as_ref().is_some_and(|(known, _)| *known == authority) {
        return Ok(Trusted::Done);
    }
    let Some(bundle) = install(root, &authority, roots.as_deref())? else { return Ok(Trusted::NeedsRoots) };
    // These fail if they are there already, or if the image has a runc of its own in that place.
    let _ = symlink(format!("/proc/{}/exe", std::process::id()), OWN_PROGRAM);
    let _ = make_parent(&root.join(RUNC)).and_then(|()| symlink(OWN_PROGRAM, root.join(RUNC)));
    *lock(&TRUSTED) = Some((authority, bundle));
    Ok(Trusted::Done)
}

/// The system's bundle under `root`, and its contents.
fn read_bundle(root: &Path) -> Option<(PathBuf, Vec<u8>)> {
    let read = |path: &&str| {
        Some((root.join(path), fs::read(root.join(path)).ok().filter(|bytes| !bytes.is_empty())?))
    };
    BUNDLES.iter().find_map(read)
}

fn find(bundle: &[u8], certificate: &[u8]) -> Option<usize> {
    bundle.windows(certificate.len().max(1)).rposition(|part| part == certificate)
}

/// Gives the bundle's path, unless there is none and no `roots` to make it of.
fn install(root: &Path, authority: &str, roots: Option<&str>) -> io::Result<Option<PathBuf>> {
    if fs::read(root.join(ANCHORS[0])).is_ok_and(|former| former != authority.as_bytes()) {
        remove(root)?;
    }
    let supplied =
        roots.map(|roots| (root.join(BUNDLES[0]), format!("{SUPPLIED}{roots}{SUPPLIED_END}").into_bytes()));
    let Some((path, mut bundle)) = read_bundle(root).or(supplied) else { return Ok(None) };
    make_parent(&root.join(ANCHORS[0]))?;
    for anchor in ANCHORS.map(|anchor| root.join(anchor)) {
        if anchor.with_file_name("").exists()
            && fs::read(&anchor).ok().as_deref() != Some(authority.as_bytes())
        {
            replace(&anchor, authority.as_bytes())?;
        }
    }
    if find(&bundle, authority.as_bytes()).is_none() {
        bundle.extend((!bundle.ends_with(b"\n")).then_some(b'\n').into_iter().chain(authority.bytes()));
        make_parent(&path)?;
        replace(&path, &bundle)?;
    }
    Ok(Some(path))
}

/// Takes the node's authority off the disk at `root`.
pub fn remove(root: &Path) -> io::Result<()> {
    let Ok(authority) = fs::read(root.join(ANCHORS[0])) else { return Ok(()) };
    if let Some((path, mut bundle)) = read_bundle(root) {
        let before = bundle.len();
        if let Some(at) = find(&bundle, &authority) {
            bundle.drain(at..at + authority.len());
        }
        if let Some(at) =
            find(&bundle, SUPPLIED_END.as_bytes()).filter(|_| bundle.starts_with(SUPPLIED.as_bytes()))
        {
            bundle.drain(..at + SUPPLIED_END.len());
        }
        if bundle.is_empty() {
            fs::remove_file(path)?;
        } else if bundle.len() != before {
            replace(&path, &bundle)?;
        }
    }
    let certificates = root.join(BUNDLES[0]).with_file_name("");
    let links = fs::read_dir(&certificates).into_iter().flatten().flatten().map(|entry| entry.path());
    let leads_to =
        |link: &PathBuf, target: &str| fs::read_link(link).is_ok_and(|found| found == Path::new(target));
    let mut ours = Vec::from_iter(links.filter(|link| leads_to(link, ANCHOR_LINK)));
    ours.extend(Some(root.join(RUNC)).filter(|link| leads_to(link, OWN_PROGRAM)));
    ours.extend(ANCHORS.iter().rev().map(|anchor| root.join(anchor)).chain([certificates.join(ANCHOR_LINK)]));
    ours.into_iter().try_for_each(|path| match fs::remove_file(path) {
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
        _ => Ok(()),
    })
}

/// A full disk must not cost a guest its bundle. A link stays a link.
fn replace(path: &Path, contents: &[u8]) -> io::Result<()> {
    let path = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
    let draft = path.with_added_extension("aenv");
    fs::write(&draft, contents)
        .and_then(|()| fs::rename(&draft, path))
        .inspect_err(|_| drop(fs::remove_file(&draft)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bundle_gains_the_authority_once_and_is_then_as_it_was() {
        for (path, original) in
            [(BUNDLES[0], Some("ROOT\n")), (BUNDLES[1], Some("ROOT\r\n")), (BUNDLES[0], None)]
        {
            let root = tempfile::tempdir().unwrap();
            let (root, bundle) = (root.path(), root.path().join(path));
            if let Some(original) = original {
                fs::create_dir_all(bundle.parent().unwrap()).and(fs::write(&bundle, original)).unwrap();
            }
            assert_eq!(install(root, "FIRST\n", None).unwrap().is_some(), original.is_some());
            for authority in ["FIRST\n", "SECOND\n", "SECOND\n"] {
                assert_eq!(install(root, authority, Some("ROOT\n")).unwrap().as_ref(), Some(&bundle));
                let expected =
                    original.map_or(format!("{SUPPLIED}ROOT\n{SUPPLIED_END}"), String::from) + authority;
                assert_eq!(fs::read_to_string(&bundle).unwrap(), expected);
            }
            remove(root).unwrap();
            assert_eq!(fs::read_to_string(&bundle).ok().as_deref(), original);
            assert!(!root.join(ANCHORS[0]).exists());
        }
    }
}
