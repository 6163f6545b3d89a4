//! Which sizes the warm pool holds VMMs for: the default one, and the few others that were used last.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use aenv_common::lock;

use crate::error::Result;
use crate::machine::Host;
use aenv_types::Size;

const OTHER_SIZES: usize = 3;

#[derive(Clone)]
pub(crate) struct WarmSizes {
    host: Host,
    default: Size,
    count: usize,
    /// The latest first.
    others: Arc<Mutex<VecDeque<Size>>>,
}

impl WarmSizes {
    pub fn new(host: Host, default: Size, count: usize) -> WarmSizes {
        WarmSizes { host, default, count, others: Arc::default() }
    }

    /// Fills or empties the pool of one size, as is due now.
    pub async fn adjust(&self, size: Size) -> Result<()> {
        let is_warm = size == self.default || lock(&self.others).contains(&size);
        Ok(self.host.keep_warm(size.shape(), if is_warm { self.count } else { 0 }).await?)
    }

    /// Takes note that a sandbox of this size has started.
    pub fn used(&self, size: Size) {
        let mut others = lock(&self.others);
        if size == self.default || self.count == 0 {
            return;
        }
        let known = others.iter().position(|other| *other == size).and_then(|place| others.remove(place));
        others.push_front(size);
        if known.is_none() {
            let (sizes, evicted) = (self.clone(), others.remove(OTHER_SIZES));
            tokio::spawn(async move {
                for size in evicted.into_iter().chain([size]) {
                    if let Err(error) = sizes.adjust(size).await {
                        tracing::warn!("cannot keep VMMs of {size} warm: {error}");
                    }
                }
            });
        }
    }
}
