//! Arithmetic on times that come from outside, which must not overflow.

use std::time::Duration;

use jiff::Timestamp;

pub fn after(start: Timestamp, span: Duration) -> Timestamp {
    start.checked_add(span).unwrap_or(Timestamp::MAX)
}

/// The time left until `end`, unless that has passed.
pub fn until(end: Timestamp, now: Timestamp) -> Option<Duration> {
    end.duration_since(now).try_into().ok()
}

/// As Kubernetes stores it.
pub fn whole_seconds(time: Timestamp) -> Timestamp {
    Timestamp::from_second(time.as_second()).unwrap_or_default()
}

/// A time as Kubernetes writes it: UTC, in whole seconds.
pub fn format(time: Timestamp) -> String {
    time.strftime("%Y-%m-%dT%H:%M:%SZ").to_string()
}

/// `first`, doubled for each earlier attempt, at most `limit`.
pub fn backoff(first: Duration, attempts: u32, limit: Duration) -> Duration {
    first.saturating_mul(2_u32.saturating_pow(attempts)).min(limit)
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
        let seconds = |attempts| backoff(Duration::from_secs(2), attempts, Duration::from_secs(600)).as_secs();
        assert_eq!([0, 3, u32::MAX].map(seconds), [2, 16, 600]);
    }
}
