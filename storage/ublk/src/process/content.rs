//! The bytes of a device.

use std::io;
use std::sync::OnceLock;

use aenv_cache::Stub;
use aenv_common::in_parallel;
use aenv_overlaybd::{Error, Layer, Source, Stack};

use super::remote::open_layer;
use crate::protocol::{Content, Spec};

enum Shown {
    Layer(Layer),
    Stack(Stack),
}

struct Opened {
    shown: Shown,
    is_remote: bool,
}

impl Opened {
    fn new(content: &Content) -> io::Result<Self> {
        Ok(match content {
            Content::Layer(path) => {
                let (layer, is_remote) = open_layer(path)?;
                Self { shown: Shown::Layer(layer), is_remote }
            }
            Content::Stack(paths) => {
                let threads = paths.iter().filter(|path| !path.exists()).count();
                let (layers, remote): (_, Vec<_>) =
                    in_parallel(paths, threads, |path| open_layer(path))?.into_iter().unzip();
                let stack = Stack::new(layers).map_err(io::Error::other)?;
                Self { shown: Shown::Stack(stack), is_remote: remote.contains(&true) }
            }
        })
    }

    fn source(&self) -> &dyn Source {
        match &self.shown {
            Shown::Layer(layer) => layer.lsmt(),
            Shown::Stack(stack) => stack,
        }
    }
}

/// A content between its margins.
pub struct Padded {
    spec: Spec,
    opened: OnceLock<Opened>,
}

impl Padded {
    pub fn open(spec: &Spec) -> io::Result<Self> {
        Ok(Self { spec: spec.clone(), opened: Opened::new(&spec.content)?.into() })
    }

    /// For a device that exists already. Remote layers are opened at the first read, so that an origin
    /// that is away does not cost the device.
    pub fn reopen(spec: &Spec) -> io::Result<Self> {
        let paths = match &spec.content {
            Content::Layer(path) => std::slice::from_ref(path),
            Content::Stack(paths) => paths,
        };
        if paths.iter().any(|path| !path.exists() && Stub::beside(path).exists()) {
            return Ok(Self { spec: spec.clone(), opened: OnceLock::new() });
        }
        Self::open(spec)
    }

    /// Whether a read may wait for the network.
    pub fn may_stall(&self) -> bool {
        self.opened.get().is_none_or(|opened| opened.is_remote)
    }

    fn content(&self) -> io::Result<&dyn Source> {
        let opened = match self.opened.get() {
            Some(opened) => opened,
            None => Opened::new(&self.spec.content).map(|opened| self.opened.get_or_init(|| opened))?,
        };
        Ok(opened.source())
    }

    pub fn bytes(&self) -> io::Result<u64> {
        self.size().map_err(io::Error::other)
    }
}

impl Source for Padded {
    fn size(&self) -> Result<u64, Error> {
        Ok(self.content()?.size()?.saturating_add(self.spec.margin.saturating_mul(2)))
    }

    fn read_into(&self, buf: &mut [u8], offset: u64) -> Result<(), Error> {
        let (content, margin) = (self.content()?, self.spec.margin);
        let [start, end] = [margin, margin.saturating_add(content.size()?)]
            .map(|at| at.saturating_sub(offset).min(buf.len() as u64) as usize);
        buf[..start].fill(0);
        buf[end..].fill(0);
        if start == end {
            return Ok(());
        }
        content.read_into(&mut buf[start..end], offset + start as u64 - margin)
    }
}
