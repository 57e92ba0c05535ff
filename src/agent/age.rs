//! When `rotateCredentialsAfter` calls for a new credential.

use std::time::Duration;

use jiff::Timestamp;

use crate::{api::Key, digest::Digest, time};

const LONGEST_SPREAD: Duration = Duration::from_hours(24);

/// Each Cluster is late by its own share of a tenth of the period, so that those that joined together drift apart.
pub fn rotation_time(cluster: &Key, issued_at: Timestamp, period: Duration) -> Timestamp {
    let spread = (period / 10).min(LONGEST_SPREAD).mul_f64(Digest::of(cluster.to_string()).fraction());
    time::after(issued_at, period.saturating_add(Duration::from_secs(spread.as_secs())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn clusters_that_joined_together_are_due_all_over_the_following_day() {
        let (joined, mut by_hour) = (Timestamp::UNIX_EPOCH, [0; 24]);
        for number in 0..1000 {
            let due = rotation_time(&Key::new("ws", &format!("shop-{number}")), joined, Duration::from_hours(720));
            by_hour[usize::try_from(due.duration_since(joined).as_hours() - 720).unwrap()] += 1;
        }
        assert!(by_hour.iter().all(|count| (20..70).contains(count)), "{by_hour:?}");
    }
}
