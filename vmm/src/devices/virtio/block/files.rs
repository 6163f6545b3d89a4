//! The files that a drive is made of, as the server sends them.

use std::fs::File;

use aenv_vmm_protocol::{Descriptors, Drive, Fd, FrameError, Upper};

/// See [`Drive`]. Without an upper it is read-only.
pub struct DriveFiles {
    pub lowers: Vec<LowerFiles>,
    pub upper: Option<UpperFiles>,
    pub is_durable: bool,
}

pub struct LowerFiles {
    pub layer: File,
    pub checksums: Option<File>,
}

/// See [`Upper`].
pub struct UpperFiles {
    pub writer: File,
    pub reader: File,
}

impl DriveFiles {
    pub fn take(drive: &Drive, descriptors: &mut Descriptors) -> Result<Self, FrameError> {
        Ok(Self {
            lowers: LowerFiles::take_all(&drive.lowers, &drive.checksums, descriptors)?,
            upper: Some(UpperFiles::take(&drive.upper, descriptors)?),
            is_durable: drive.is_durable,
        })
    }
}

impl LowerFiles {
    pub fn take_all(
        layers: &[Fd],
        checksums: &[Option<Fd>],
        descriptors: &mut Descriptors,
    ) -> Result<Vec<Self>, FrameError> {
        let take = |(position, layer): (usize, &Fd)| {
            let checksums =
                checksums.get(position).copied().flatten().map(|fd| descriptors.take(fd)).transpose()?;
            Ok(Self { layer: descriptors.take(*layer)?, checksums })
        };
        layers.iter().enumerate().map(take).collect()
    }
}

impl UpperFiles {
    pub fn take(upper: &Upper, descriptors: &mut Descriptors) -> Result<Self, FrameError> {
        Ok(Self { writer: descriptors.take(upper.writer)?, reader: descriptors.take(upper.reader)? })
    }
}
