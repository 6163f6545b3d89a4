//! The repository's back end for S3, or for any server that has its conditional writes.
//!
//! The SDK tries a request three times, and every call ends by a deadline that grows with its bytes. Calls
//! block, on a runtime of this crate's own, so they must not come from an asynchronous task.

mod client;
mod conditions;
mod multipart;

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::time::Duration;

use aenv_common::describe;
use aenv_repo::{Backend, Listed, Object};
use aws_sdk_s3::config::http::HttpResponse;
use aws_sdk_s3::error::{ProvideErrorMetadata, SdkError};

pub use self::client::S3;
use self::client::WRONG_ADDRESSING;

/// How often a request is made while its body keeps breaking off, or it keeps meeting another.
const ATTEMPTS: usize = 3;
/// The most that a whole object is expected to hold, when setting its deadline.
const SMALL_OBJECT: u64 = 1 << 20;

fn status<E>(error: &SdkError<E, HttpResponse>) -> Option<u16> {
    error.raw_response().map(|response| response.status().as_u16())
}

/// Says in one line what went wrong, with the kind that the repository goes by.
fn explain<E: ProvideErrorMetadata + std::error::Error + 'static>(
    error: SdkError<E, HttpResponse>,
) -> io::Error {
    let kind = match (status(&error), error.code()) {
        // Any other 404 is about the bucket, or comes from a proxy that has lost its server.
        (Some(404), Some("NoSuchKey")) => ErrorKind::NotFound,
        // Alibaba's and Tencent's words for that.
        (_, Some("SecondLevelDomainForbidden" | "PathStyleDomainForbidden")) => WRONG_ADDRESSING,
        (Some(501), _) | (_, Some("NotImplemented")) => ErrorKind::Unsupported,
        (Some(403), _) => ErrorKind::PermissionDenied,
        (Some(416), _) => ErrorKind::InvalidData,
        _ => ErrorKind::Other,
    };
    let words = match status(&error).filter(|status| *status >= 300) {
        Some(status) => {
            let said = [error.code(), error.message()].into_iter().flatten().map(str::to_owned);
            std::iter::once(format!("S3 answered {status}")).chain(said).collect::<Vec<_>>().join(": ")
        }
        None => describe(&error),
    };
    io::Error::new(kind, words)
}

impl S3 {
    fn read(&self, key: &str, range: Option<&Range<u64>>) -> io::Result<Object> {
        self.run(range.map_or(SMALL_OBJECT, |range| range.end - range.start), async |client| {
            let mut broken = String::new();
            for _ in 0..ATTEMPTS {
                let request = client.get_object().bucket(&self.bucket).key(self.key(key));
                let range = range.map(|range| format!("bytes={}-{}", range.start, range.end - 1));
                let answer = request.set_range(range).send().await.map_err(explain)?;
                match answer.body.collect().await {
                    Ok(body) => {
                        return Ok(Object { bytes: body.to_vec(), tag: answer.e_tag.unwrap_or_default() });
                    }
                    Err(error) => broken = describe(&error),
                }
            }
            Err(io::Error::other(broken))
        })
    }

    fn remove(&self, key: &str, tag: Option<&str>) -> io::Result<()> {
        self.run(0, async |client| {
            let request = || client.delete_object().bucket(&self.bucket).key(self.key(key));
            match request().set_if_match(tag.map(Into::into)).send().await {
                Err(error) if status(&error) == Some(412) || error.code() == Some("NoSuchKey") => Ok(()),
                Err(error) if status(&error) == Some(501) || error.code() == Some("NotImplemented") => {
                    request().send().await.map(drop).map_err(explain)
                }
                other => other.map(drop).map_err(explain),
            }
        })
    }
}

impl Backend for S3 {
    fn get(&self, key: &str) -> io::Result<Object> {
        self.read(key, None)
    }

    fn get_range(&self, key: &str, range: Range<u64>) -> io::Result<Vec<u8>> {
        let Object { bytes, .. } = self.read(key, Some(&range))?;
        if bytes.len() as u64 != range.end - range.start {
            return Err(io::Error::new(ErrorKind::InvalidData, "it is truncated"));
        }
        Ok(bytes)
    }

    fn size(&self, key: &str) -> io::Result<u64> {
        self.run(0, async |client| {
            let answer = client.head_object().bucket(&self.bucket).key(self.key(key)).send().await;
            match answer {
                // This answer has no body to give a code in.
                Err(error) if status(&error) == Some(404) => Err(ErrorKind::NotFound.into()),
                answer => Ok(answer.map_err(explain)?.content_length.unwrap_or(0).unsigned_abs()),
            }
        })
    }

    fn put(&self, key: &str, bytes: &[u8]) -> io::Result<()> {
        self.run(bytes.len() as u64, async |client| {
            let request = client.put_object().bucket(&self.bucket).key(self.key(key));
            request.body(bytes.to_vec().into()).send().await.map(drop).map_err(explain)
        })
    }

    fn put_if(&self, key: &str, bytes: &[u8], tag: Option<&str>) -> io::Result<bool> {
        if !self.has_conditions {
            return self.compare_and_put(key, bytes, tag);
        }
        self.run(bytes.len() as u64, async |client| {
            let request = || {
                let request = client.put_object().bucket(&self.bucket).key(self.key(key));
                request.set_if_match(tag.map(Into::into)).set_if_none_match(tag.is_none().then(|| "*".into()))
            };
            let mut attempts = 0;
            loop {
                attempts += 1;
                return match request().body(bytes.to_vec().into()).send().await {
                    // It met another write, which may have failed too.
                    Err(error) if status(&error) == Some(409) && attempts < ATTEMPTS => continue,
                    Err(error) if status(&error) == Some(412) || error.code() == Some("NoSuchKey") => {
                        Ok(false)
                    }
                    other => other.map(|_| true).map_err(explain),
                };
            }
        })
    }

    fn check_conditional_writes(&self) -> io::Result<()> {
        self.prove_conditions()
    }

    fn put_file(&self, key: &str, file: &File) -> io::Result<()> {
        self.upload(key, file)
    }

    fn delete(&self, key: &str) -> io::Result<()> {
        self.remove(key, None)
    }

    fn delete_if(&self, key: &str, tag: &str) -> io::Result<()> {
        // Some servers ignore the condition. Looking first leaves them only an instant to go wrong in.
        match self.get(key) {
            Ok(current) if current.tag == tag => self.remove(key, self.has_conditions.then_some(tag)),
            Err(error) if error.kind() != ErrorKind::NotFound => Err(error),
            _ => Ok(()),
        }
    }

    fn list(&self, folder: &str) -> io::Result<Vec<Listed>> {
        let (mut listed, mut token, root) = (Vec::new(), None, self.key(""));
        loop {
            let page = self.run(SMALL_OBJECT, async |client| {
                let request = client.list_objects_v2().bucket(&self.bucket).prefix(self.key(folder));
                request.set_continuation_token(token.take()).send().await.map_err(explain)
            })?;
            listed.extend(page.contents().iter().filter_map(|object| {
                // Some tools leave an empty object for each folder.
                let key = object.key()?.strip_prefix(&root).filter(|key| !key.ends_with('/'))?;
                Some(Listed { key: key.to_owned(), bytes: object.size.unwrap_or(0).unsigned_abs() })
            }));
            // A listing that ended early would make a collection take live layers for garbage.
            token = match (page.is_truncated, page.next_continuation_token) {
                (Some(false), _) => return Ok(listed),
                (_, Some(token)) => Some(token),
                (_, None) => return Err(io::Error::other("S3 did not say how its listing goes on")),
            };
        }
    }

    fn clear_unfinished(&self, age: Duration) -> io::Result<()> {
        self.abort_uploads(age)
    }
}
