//! When the management cluster has not answered us, as the renewals of our Lease show.

use std::time::Duration;

use jiff::Timestamp;
use parking_lot::Mutex;

use crate::{absences::Absences, time};

/// It outlasts a term as leader, because an outage may be what has ended the last.
#[derive(Default)]
pub struct Presence(Mutex<Renewals>);

#[derive(Default)]
struct Renewals {
    absences: Absences,
    /// The last answer, and when the next is overdue.
    last: Option<(Timestamp, Timestamp)>,
}

impl Renewals {
    /// A server that hangs gives no error, and neither does a process that is frozen.
    fn note_lateness(&mut self, now: Timestamp) {
        if let Some((answered, _)) = self.last.filter(|(_, overdue)| *overdue < now) {
            self.absences.begin(answered);
        }
    }
}

impl Presence {
    /// The next answer is expected within `patience`.
    pub fn note_answer(&self, now: Timestamp, patience: Duration) {
        let mut renewals = self.0.lock();
        renewals.note_lateness(now);
        renewals.absences.end(now);
        renewals.last = Some((now, time::after(now, patience)));
    }

    pub fn note_failure(&self, now: Timestamp) {
        let mut renewals = self.0.lock();
        let since = renewals.last.map_or(now, |(answered, _)| answered);
        renewals.absences.begin(since);
    }

    pub fn absences(&self, now: Timestamp) -> Absences {
        let mut renewals = self.0.lock();
        renewals.note_lateness(now);
        renewals.absences.clone()
    }
}
