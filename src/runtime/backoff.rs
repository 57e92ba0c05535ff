//! Delays that grow, and that spread a fleet's work over time.

use std::time::Duration;

/// `first`, doubled for each earlier attempt, at most `limit`, with jitter.
pub fn exponential(first: Duration, attempts: u32, limit: Duration) -> Duration {
    jittered(first.saturating_mul(2_u32.saturating_pow(attempts)).min(limit))
}

/// Up to a fifth less, so that clusters that failed together do not retry together.
pub fn jittered(delay: Duration) -> Duration {
    delay.mul_f64(rand::random_range(0.8..=1.0))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_double_up_to_the_limit() {
        let seconds = |attempts| exponential(Duration::from_secs(2), attempts, Duration::from_secs(600)).as_secs_f64();
        assert!((1.6..=2.0).contains(&seconds(0)));
        assert!((12.8..=16.0).contains(&seconds(3)));
        assert!((480.0..=600.0).contains(&seconds(u32::MAX)));
    }
}
