//! A bound on the work that strangers can ask for in a second.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use aenv_common::lock;

/// When the present second began, and what has been spent in it.
#[derive(Default)]
pub struct Budget<const PER_SECOND: usize>(Mutex<Option<(Instant, usize)>>);

impl<const PER_SECOND: usize> Budget<PER_SECOND> {
    /// Spends `amount`, unless the second's budget is gone.
    pub fn spend(&self, amount: usize, now: Instant) -> bool {
        let mut window = lock(&self.0);
        window.take_if(|(began, _)| now.duration_since(*began) >= Duration::from_secs(1));
        let (_, spent) = window.get_or_insert((now, 0));
        std::mem::replace(spent, spent.saturating_add(amount)) < PER_SECOND
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_budget_runs_out_and_comes_back() {
        let (budget, start) = (Budget::<10>::default(), Instant::now());
        assert!(budget.spend(10, start));
        assert!(!budget.spend(1, start + Duration::from_millis(999)));
        assert!(budget.spend(1, start + Duration::from_secs(1)));
    }
}
