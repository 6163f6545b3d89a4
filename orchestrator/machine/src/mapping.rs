//! Having a VMM map a snapshot's memory, and knowing what a warm one has mapped.

use std::sync::{Arc, Weak};

use aenv_store::MemoryMap;
use aenv_vmm_protocol::{Descriptors, Mapping, PAGE, Request};

use crate::Error;
use crate::error::Context;
use crate::fork_point::EarlyLayer;
use crate::vmm::Vmm;

impl Vmm {
    /// Whether it has mapped `map` ahead of its start.
    pub fn has_mapped(&self, map: &Weak<MemoryMap>) -> bool {
        self.mapped.as_ref().is_some_and(|mapped| mapped.ptr_eq(map))
    }

    /// Maps `map` in place of what it had, or else nothing. It does not keep the map.
    pub async fn map_ahead(&mut self, map: Option<&Arc<MemoryMap>>) -> Result<(), Error> {
        let (request, descriptors) = map_request(map.map_or(&MemoryMap::default(), Arc::as_ref), None)?;
        self.mapped = map.map(Arc::downgrade);
        self.call(&request, descriptors).await.map(drop)
    }
}

pub fn map_request(map: &MemoryMap, early: Option<&EarlyLayer>) -> Result<(Request, Descriptors), Error> {
    let mut descriptors = Descriptors::default();
    let files = map.sources.iter().chain(early.map(|layer| &layer.file));
    let sources = files.map(|file| Ok(descriptors.add(file.try_clone().context("share a memory layer")?)));
    let sources = sources.collect::<Result<_, Error>>()?;
    let mut mappings: Vec<_> = map.mappings.iter().map(|m| Mapping(m.offset, m.len, m.source)).collect();
    if let Some(EarlyLayer { index, .. }) = early {
        let mut file_offset = PAGE;
        for run in &index.written {
            mappings.push(Mapping(run.offset(), run.bytes(), Some((map.sources.len(), file_offset))));
            file_offset += run.bytes();
        }
        mappings.extend(index.freed.iter().map(|run| Mapping(run.offset(), run.bytes(), None)));
    }
    Ok((Request::MapMemory { sources, mappings }, descriptors))
}
