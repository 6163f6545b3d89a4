//! The bytes of a device.

use std::io;
use std::path::PathBuf;

use aenv_overlaybd::{Error, Layer, Source, Stack};

use super::layer_file::LayerFile;
use crate::protocol::{Content, Spec};

enum Opened {
    Layer(Layer),
    Stack(Stack),
}

impl Opened {
    fn source(&self) -> &dyn Source {
        match self {
            Self::Layer(layer) => layer.lsmt(),
            Self::Stack(stack) => stack,
        }
    }
}

/// A content between its margins.
pub struct Padded {
    content: Opened,
    start: u64,
    end: u64,
}

impl Padded {
    pub fn open(spec: &Spec) -> io::Result<Self> {
        let layer = |path: &PathBuf| {
            LayerFile::open(path)
                .and_then(Layer::open)
                .map_err(|error| io::Error::other(format!("layer {}: {error}", path.display())))
        };
        let content = match &spec.content {
            Content::Layer(path) => Opened::Layer(layer(path)?),
            Content::Stack(paths) => {
                let layers = paths.iter().map(layer).collect::<io::Result<_>>()?;
                Opened::Stack(Stack::new(layers).map_err(io::Error::other)?)
            }
        };
        let end = spec.margin.saturating_add(content.source().size().map_err(io::Error::other)?);
        Ok(Self { content, start: spec.margin, end })
    }

    pub fn bytes(&self) -> u64 {
        self.end.saturating_add(self.start)
    }
}

impl Source for Padded {
    fn size(&self) -> Result<u64, Error> {
        Ok(self.bytes())
    }

    fn read_into(&self, buf: &mut [u8], offset: u64) -> Result<(), Error> {
        let [start, end] =
            [self.start, self.end].map(|at| at.saturating_sub(offset).min(buf.len() as u64) as usize);
        buf[..start].fill(0);
        buf[end..].fill(0);
        if start == end {
            return Ok(());
        }
        self.content.source().read_into(&mut buf[start..end], offset + start as u64 - self.start)
    }
}
