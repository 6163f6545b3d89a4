//! Giving the host back the guest's own copies of pages that a capture has put in a layer.
//!
//! The layer is mapped in their place, so the guest sees the same bytes, and the host may drop them and read them
//! again. A page that has changed since that capture is never touched.

use std::fs::File;

use aenv_vmm_protocol::{Mapping, PAGE};

use crate::capture::Capturer;
use crate::error::{Context, Error};
use crate::vm::Vm;

pub fn remap(
    vm: &mut Vm,
    capturer: &mut Capturer,
    sources: &[File],
    mappings: &[Mapping],
    previous_kept: bool,
) -> Result<(), Error> {
    vm.while_frozen(|vm| {
        let changes = capturer.changes(vm, previous_kept)?;
        for &Mapping(offset, len, source) in mappings {
            let end = offset.checked_add(len).filter(|end| *end <= vm.ram.bytes());
            let end = end.ok_or(Error::BadRequest("a mapping lies outside the guest's memory"))?;
            let find = |(position, start): (usize, u64)| {
                sources
                    .get(position)
                    .map(|file| (file, start))
                    .ok_or(Error::BadRequest("a mapping names no layer"))
            };
            let source = source.map(find).transpose()?;
            let pages = Vec::from_iter((offset..end).step_by(PAGE as usize));
            let has_changed = |page: &u64| changes.contains((page / PAGE) as u32);
            for run in
                pages.chunk_by(|a, b| has_changed(a) == has_changed(b)).filter(|run| !has_changed(&run[0]))
            {
                let source = source.map(|(file, start)| (file, start.saturating_add(run[0] - offset)));
                vm.ram.remap(run[0], run.len() as u64 * PAGE, source).context("map a memory layer")?;
            }
        }
        Ok(())
    })
}
