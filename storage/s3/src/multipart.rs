//! Uploading a large object in parts, several at once. It appears only when the last has arrived.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::time::{Duration, SystemTime};

use aenv_common::in_parallel;
use aenv_repo::Backend;
use aws_sdk_s3::error::ProvideErrorMetadata;
use aws_sdk_s3::types::{CompletedMultipartUpload, CompletedPart};

use crate::{S3, explain};

const PART: u64 = 8 << 20;
const MAX_PARTS: u64 = 10_000;
const PARTS_AT_ONCE: usize = 4;

fn read(file: &File, at: u64, len: u64) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; len as usize];
    file.read_exact_at(&mut bytes, at).map(|()| bytes)
}

impl S3 {
    pub(crate) fn upload(&self, key: &str, file: &File) -> io::Result<()> {
        let size = file.metadata()?.len();
        if size <= PART {
            return self.put(key, &read(file, 0, size)?);
        }
        let key = self.key(key);
        let begun = self.run(0, async |client| {
            client.create_multipart_upload().bucket(&self.bucket).key(&key).send().await.map_err(explain)
        })?;
        let id = begun.upload_id.unwrap_or_default();
        // If aborting fails too, a later collection does it.
        self.send_parts(&key, &id, file, size).inspect_err(|_| drop(self.abort(&key, &id)))
    }

    fn send_parts(&self, key: &str, id: &str, file: &File, size: u64) -> io::Result<()> {
        let part_size = PART.max(size.div_ceil(MAX_PARTS));
        let send = |(at, number): (u64, i32)| {
            let bytes = read(file, at, part_size.min(size - at))?;
            aenv_common::failpoint::reach("upload.part");
            self.run(part_size, async |client| {
                let request = client.upload_part().bucket(&self.bucket).key(key).upload_id(id);
                let sent = request.part_number(number).body(bytes.into()).send().await.map_err(explain)?;
                Ok(CompletedPart::builder().part_number(number).set_e_tag(sent.e_tag).build())
            })
        };
        let parts = in_parallel((0..size).step_by(part_size as usize).zip(1..), PARTS_AT_ONCE, send)?;
        let parts = CompletedMultipartUpload::builder().set_parts(Some(parts)).build();
        // Joining the parts may take minutes.
        self.run(size / 16, async |client| {
            let request = client.complete_multipart_upload().bucket(&self.bucket).key(key).upload_id(id);
            request.multipart_upload(parts).send().await.map(drop).map_err(explain)
        })
    }

    fn abort(&self, key: &str, id: &str) -> io::Result<()> {
        self.run(0, async |client| {
            let request = client.abort_multipart_upload().bucket(&self.bucket).key(key).upload_id(id);
            match request.send().await {
                // Another node's collection was quicker.
                Err(error) if error.code() == Some("NoSuchUpload") => Ok(()),
                other => other.map(drop).map_err(explain),
            }
        })
    }

    pub(crate) fn abort_uploads(&self, age: Duration) -> io::Result<()> {
        let mut after = (None, None);
        loop {
            let page = self.run(0, async |client| {
                let request =
                    client.list_multipart_uploads().bucket(&self.bucket).prefix(self.key("layers/"));
                let request = request.set_key_marker(after.0.clone()).set_upload_id_marker(after.1.clone());
                request.send().await.map_err(explain)
            })?;
            for upload in page.uploads() {
                let began = upload.initiated.and_then(|time| SystemTime::try_from(time).ok());
                if let (Some(key), Some(id)) = (upload.key(), upload.upload_id())
                    && began.is_some_and(|began| began.elapsed().unwrap_or_default() >= age)
                {
                    self.abort(key, id)?;
                }
            }
            let next = (page.next_key_marker, page.next_upload_id_marker);
            if page.is_truncated != Some(true) || next == after {
                return Ok(());
            }
            after = next;
        }
    }
}
