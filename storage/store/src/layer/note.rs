//! A layer as manifests and journals record it.

use serde::{Deserialize, Serialize};

use super::{Layer, Summary};
use crate::LayerId;

/// A layer as it is recorded.
#[derive(Serialize, Deserialize)]
pub struct LayerNote {
    pub(crate) id: LayerId,
    virtual_size: u64,
    data_bytes: u64,
    index_crc32c: u32,
}

impl LayerNote {
    pub(crate) fn of(layer: &Layer) -> Self {
        let Summary { virtual_size, data_bytes, index_crc } = layer.summary();
        Self { id: layer.id(), virtual_size, data_bytes, index_crc32c: index_crc }
    }

    pub(crate) fn summary(&self) -> Summary {
        Summary { virtual_size: self.virtual_size, data_bytes: self.data_bytes, index_crc: self.index_crc32c }
    }
}
