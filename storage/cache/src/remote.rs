//! Where a remote layer is, and how a node remembers that.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use aenv_common::{parse_versioned, sha256};
use serde::{Deserialize, Serialize};

const STUB_VERSION: u32 = 1;

/// A compressed layer that is kept elsewhere.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Remote {
    /// The URL of the place that has it; none for the node's repository.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<String>,
    /// `sha256:` and 64 hexadecimal digits.
    pub digest: String,
    /// Its size there.
    pub bytes: u64,
}

impl Remote {
    /// The digest's digits, which are safe in a path.
    pub fn hex(&self) -> io::Result<&str> {
        let is_hex = |hex: &&str| hex.len() == 64 && hex.bytes().all(|byte| byte.is_ascii_hexdigit());
        let hex = self.digest.strip_prefix("sha256:").filter(is_hex);
        hex.ok_or_else(|| io::Error::other(format!("{:?} is not a SHA-256 digest", self.digest)))
    }

    /// 64 hexadecimal digits that stand for its bytes. Only the repository proves each chunk against the
    /// digest; any other place may serve what it likes under one, so the place is part of the name.
    pub fn identity(&self) -> io::Result<String> {
        let hex = self.hex()?;
        Ok(self.origin.as_ref().map_or_else(|| hex.to_owned(), |origin| sha256(format!("{origin}@{hex}"))))
    }
}

/// The bytes of one remote layer. Calls block, and come from plain threads.
pub trait Origin: Send + Sync {
    /// Makes one attempt, bounded in time. Only `NotFound`, `PermissionDenied` and `InvalidData` are
    /// taken for failures that will not pass.
    fn fetch(&self, range: Range<u64>) -> io::Result<Vec<u8>>;

    /// Checks the chunk with this number, where the origin knows its hash.
    fn verify(&self, _chunk: u64, _bytes: &[u8]) -> io::Result<()> {
        Ok(())
    }
}

/// Finds a layer's origin, without a request.
pub type Origins = Arc<dyn Fn(&Remote) -> io::Result<Arc<dyn Origin>> + Send + Sync>;

/// The file beside a layer's, or in its place, that says where else the layer is.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Stub {
    version: u32,
    /// Where.
    pub remote: Remote,
    /// What keeps it there.
    pub hold: Option<String>,
}

impl Stub {
    /// A stub of the present version.
    pub fn new(remote: Remote, hold: Option<String>) -> Self {
        Self { version: STUB_VERSION, remote, hold }
    }

    /// The path of the stub of the layer at `layer`.
    pub fn beside(layer: &Path) -> PathBuf {
        layer.with_extension("remote")
    }

    /// Reads the stub of the layer at `layer`.
    pub fn read(layer: &Path) -> io::Result<Self> {
        let stub = parse_versioned(&fs::read(Self::beside(layer))?, STUB_VERSION);
        stub.map_err(|problem| io::Error::other(format!("its stub {problem}")))
    }
}
