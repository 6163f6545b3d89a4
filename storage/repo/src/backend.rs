//! What a repository needs of the place that keeps it.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::time::Duration;

/// An object's contents.
#[derive(Debug)]
pub struct Object {
    /// Its bytes.
    pub bytes: Vec<u8>,
    /// Differs once they have changed.
    pub tag: String,
}

/// An object in a listing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Listed {
    /// Its whole key.
    pub key: String,
    /// Its size.
    pub bytes: u64,
}

/// Objects by keys, whose parts are joined by `/`.
///
/// A write is atomic, and once it returns it is durable and every node sees it. Reading a missing object
/// gives `NotFound`, and nothing else does. Deleting one succeeds.
pub trait Backend: Send + Sync {
    /// A whole object.
    fn get(&self, key: &str) -> io::Result<Object>;
    /// Exactly this range, which is not empty. `InvalidData` if the object is too short.
    fn get_range(&self, key: &str, range: Range<u64>) -> io::Result<Vec<u8>>;
    /// An object's size.
    fn size(&self, key: &str) -> io::Result<u64>;
    /// Writes a small object.
    fn put(&self, key: &str, bytes: &[u8]) -> io::Result<()>;
    /// Writes a small object if it has this tag, or with none if it is missing, and says whether it did.
    /// Some servers take a missing object to have any tag.
    fn put_if(&self, key: &str, bytes: &[u8], tag: Option<&str>) -> io::Result<bool>;
    /// Finds out whether [`Self::put_if`] keeps its promise. `Unsupported` says that it does not.
    fn check_conditional_writes(&self) -> io::Result<()> {
        Ok(())
    }
    /// Writes an object of any size.
    fn put_file(&self, key: &str, file: &File) -> io::Result<()>;
    /// Deletes an object.
    fn delete(&self, key: &str) -> io::Result<()>;
    /// Deletes an object unless it has another tag.
    fn delete_if(&self, key: &str, tag: &str) -> io::Result<()>;
    /// Every object below `folder`, which ends in `/`, in no order.
    fn list(&self, folder: &str) -> io::Result<Vec<Listed>>;
    /// Frees what writers began longer ago than `age`, and never finished.
    fn clear_unfinished(&self, age: Duration) -> io::Result<()>;
}
