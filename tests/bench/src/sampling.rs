//! Taking samples of two things fairly.

use anyhow::Result;

/// Samples of two sides, which take turns. A first round is thrown away.
pub fn in_turns<T>(rounds: u32, mut sample: impl FnMut(usize, u32) -> Result<T>) -> Result<[Vec<T>; 2]> {
    let mut samples = [Vec::new(), Vec::new()];
    for round in 0..=rounds {
        for side in [round as usize % 2, 1 - round as usize % 2] {
            samples[side].extend(Some(sample(side, round)?).filter(|_| round > 0));
        }
    }
    Ok(samples)
}
