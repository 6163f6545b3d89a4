//! The CRC32C of many pages, for which every read of a guest waits.
//!
//! The processor's CRC instruction can begin a step each cycle, but a step takes three. Libraries fill that time by
//! cutting one buffer in parts and joining their CRCs, which on a single page costs as much as it saves. Separate
//! pages need no joining.

#![allow(unsafe_code)]

use crate::PAGE;

const LANES: usize = 4;

/// The CRC of each of `pages`, which may be of any length.
pub fn of_each(pages: &[&[u8]]) -> Vec<u32> {
    let mut crcs = Vec::with_capacity(pages.len());
    for group in pages.chunks(LANES) {
        #[cfg(target_arch = "x86_64")]
        if let Ok(group) = <[&[u8]; LANES]>::try_from(group)
            && let [Ok(a), Ok(b), Ok(c), Ok(d)] = group.map(TryInto::try_into)
            && is_x86_feature_detected!("sse4.2")
        {
            // SAFETY: the processor has the feature.
            crcs.extend(unsafe { side_by_side([a, b, c, d]) });
            continue;
        }
        crcs.extend(group.iter().map(|page| crc32c::crc32c(page)));
    }
    crcs
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "sse4.2")]
fn side_by_side(pages: [&[u8; PAGE as usize]; LANES]) -> [u32; LANES] {
    let mut crcs = [u64::from(u32::MAX); LANES];
    for word in 0..PAGE as usize / 8 {
        for lane in 0..LANES {
            let bytes = pages[lane].as_chunks().0[word];
            crcs[lane] = std::arch::x86_64::_mm_crc32_u64(crcs[lane], u64::from_le_bytes(bytes));
        }
    }
    crcs.map(|crc| !(crc as u32))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn it_agrees_with_the_library(bytes in prop::collection::vec(any::<u8>(), 0..10 * PAGE as usize)) {
            let pages = Vec::from_iter(bytes.chunks(PAGE as usize));
            prop_assert_eq!(of_each(&pages), Vec::from_iter(pages.iter().map(|page| crc32c::crc32c(page))));
        }
    }
}
