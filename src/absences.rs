//! The times at which we could not hear the agents: before we started, and while the management cluster was away.
//!
//! Every deadline that blames an agent stands still during them.

use std::time::Duration;

use jiff::Timestamp;

use crate::time;

/// Beyond this the two oldest count as one, which can only lengthen a deadline.
const MOST: usize = 64;

/// Each has a start and an end, which is `Timestamp::MAX` while it lasts.
#[derive(Clone, Debug, Default)]
pub struct Absences(Vec<(Timestamp, Timestamp)>);

impl Absences {
    /// For something that has not been present yet.
    pub fn from_the_start() -> Self {
        Self(vec![(Timestamp::MIN, Timestamp::MAX)])
    }

    pub fn begin(&mut self, at: Timestamp) {
        if self.0.last().is_none_or(|(_, end)| *end != Timestamp::MAX) {
            self.0.push((at, Timestamp::MAX));
        }
        if self.0.len() > MOST {
            self.0[0].1 = self.0.remove(1).1;
        }
    }

    pub fn end(&mut self, at: Timestamp) {
        self.0.last_mut().into_iter().for_each(|(_, end)| *end = at.min(*end));
    }

    /// These and those, as they stand at `now`.
    pub fn with(&self, other: &Self, now: Timestamp) -> Self {
        let mut all: Vec<_> = self.0.iter().chain(&other.0).map(|(start, end)| (*start, now.min(*end))).collect();
        all.sort();
        Self(all)
    }

    /// When we will have been present for `span` since `from`.
    pub fn after(&self, mut from: Timestamp, mut span: Duration) -> Timestamp {
        for (start, end) in &self.0 {
            let present = time::until(*start, from).unwrap_or_default();
            if present >= span && *start >= from {
                break;
            }
            (from, span) = (from.max(*end), span.saturating_sub(present));
        }
        time::after(from, span)
    }

    /// Whether the management cluster has been away since then, so that a check-in may have been lost.
    pub fn has_outage_since(&self, since: Timestamp) -> bool {
        self.0.iter().any(|(start, end)| *start > Timestamp::MIN && *end > since)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deadline_counts_only_the_time_in_which_we_were_present() {
        let at = |second| Timestamp::from_second(second).unwrap();
        let (mut watch, mut lease) = (Absences::from_the_start(), Absences::default());
        watch.end(at(100));
        watch.begin(at(200));
        watch.end(at(300));
        lease.begin(at(250));
        lease.end(at(320));
        lease.begin(at(400));
        let all = watch.with(&lease, at(450));
        let after = |from, span| all.after(at(from), Duration::from_secs(span)).as_second();
        assert_eq!([after(0, 50), after(150, 50), after(150, 60), after(210, 10)], [150, 200, 330, 330]);
        assert_eq!([after(330, 10), after(390, 20)], [340, 460]);
    }
}
