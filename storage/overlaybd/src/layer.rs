//! One sealed layer, open for reading, with its wrappings taken off.

use std::fs::File;
use std::sync::Arc;

use crate::{Error, LayerIndex, Source};

/// What lies around a layer's LSMT in its file, outermost first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Wrapping {
    /// Whether it is the one member of a tar archive, as in a registry.
    pub tar: bool,
    /// How it is compressed, if it is.
    #[cfg(feature = "compression")]
    pub zfile: Option<crate::zfile::Options>,
}

/// A sealed layer: its validated index, and the LSMT bytes that the index points into.
#[derive(Clone)]
pub struct Layer {
    lsmt: Arc<dyn Source>,
    index: Arc<LayerIndex>,
    wrapping: Wrapping,
}

impl Layer {
    /// Opens a bare LSMT.
    pub fn open_plain(file: File) -> Result<Self, Error> {
        let index = Arc::new(LayerIndex::read(&file)?);
        Ok(Self::from_parts(Arc::new(file), index))
    }

    /// A bare LSMT whose index has been read already.
    pub fn from_parts(lsmt: Arc<dyn Source>, index: Arc<LayerIndex>) -> Self {
        Self { lsmt, index, wrapping: Wrapping::default() }
    }

    /// Opens any layer: an LSMT, perhaps in a ZFile, perhaps in a tar archive.
    #[cfg(feature = "compression")]
    pub fn open(source: impl Source + 'static) -> Result<Self, Error> {
        use crate::{tar, zfile::ZFile};

        let mut lsmt: Arc<dyn Source> = Arc::new(source);
        let mut wrapping = Wrapping::default();
        if let Some(member) = tar::member(&lsmt)? {
            wrapping.tar = true;
            lsmt = Arc::new(member);
        }
        if ZFile::is_in(&*lsmt)? {
            let zfile = ZFile::open(lsmt)?;
            wrapping.zfile = Some(zfile.options());
            lsmt = Arc::new(zfile);
        }
        let index = Arc::new(LayerIndex::read(&*lsmt)?);
        Ok(Self { lsmt, index, wrapping })
    }

    /// What the layer defines.
    pub fn index(&self) -> &LayerIndex {
        &self.index
    }

    /// The bare LSMT.
    pub fn lsmt(&self) -> &dyn Source {
        &*self.lsmt
    }

    /// What was taken off to reach the LSMT.
    pub fn wrapping(&self) -> Wrapping {
        self.wrapping
    }
}
