//! Failed requests that keep coming back. One that passes is only retried, but one that lasts is reported.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use super::error::RETRY;
use crate::{
    api::{Key, ObjectId},
    problem::Problem,
};

/// Longer than an API server's restart or a webhook's.
pub const LASTING: Duration = Duration::from_secs(10);
const ATTEMPTS: u32 = 2;
/// On a busy day a few conflicts in a row can take as long.
const CONFLICTS: u32 = 8;

/// The controller whose request has failed.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Source {
    Agent,
    Token,
    Registration,
}

pub struct Attempt {
    pub began: Instant,
    pub problem: Problem,
    pub is_conflict: bool,
}

struct Series {
    began: Instant,
    count: u32,
    /// Set once it has lasted.
    problem: Option<Problem>,
}

#[derive(Default)]
pub struct Failures {
    /// By the Cluster that they hold up.
    series: Mutex<HashMap<(Key, Source), Series>>,
    shown: Mutex<HashMap<ObjectId, (Problem, Instant)>>,
}

impl Failures {
    /// Takes the end of a reconcile: its failure, or `None`. Returns whether a lasting one has begun or ended.
    pub fn note(&self, cluster: &Key, source: Source, failed: Option<Attempt>, now: Instant) -> bool {
        let (mut all, key) = (self.series.lock(), (cluster.clone(), source));
        let Some(Attempt { began, problem, is_conflict }) = failed else {
            return all.remove(&key).is_some_and(|series| series.problem.is_some());
        };
        let series = all.entry(key).or_insert(Series { began, count: 0, problem: None });
        series.count = series.count.saturating_add(1);
        let has_lasted =
            now - series.began >= LASTING && series.count >= if is_conflict { CONFLICTS } else { ATTEMPTS };
        has_lasted && series.problem.replace(problem).is_none()
    }

    pub fn lasting(&self, cluster: &Key, source: Source) -> Option<Problem> {
        self.series.lock().get(&(cluster.clone(), source))?.problem.clone()
    }

    pub fn forget(&self, cluster: &Key) {
        for source in [Source::Agent, Source::Token, Source::Registration] {
            self.series.lock().remove(&(cluster.clone(), source));
        }
    }

    /// The problem to show on an object. A server's words may differ each time, and writing them wakes us for another
    /// attempt, so the last ones stand for a while.
    pub fn steady(&self, object: &ObjectId, problem: Problem) -> Problem {
        if !problem.cause.quotes_a_server() {
            return problem;
        }
        let mut shown = self.shown.lock();
        if shown.len() == shown.capacity() {
            shown.retain(|_, (_, since)| since.elapsed() < RETRY);
        }
        match shown.get(object) {
            Some((last, since)) if last.cause == problem.cause && since.elapsed() < RETRY / 2 => last.clone(),
            _ => shown.entry(object.clone()).insert_entry((problem, Instant::now())).get().0.clone(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::problem::Cause;

    #[test]
    fn only_a_failure_that_has_come_back_and_gone_on_is_lasting() {
        let (failures, key, start) = (Failures::default(), Key::new("a", "b"), Instant::now());
        let fail = |seconds, is_conflict| {
            let problem = Problem::new(Cause::ManagementError, "it", "fails", "Wait.");
            let attempt = Attempt { began: start, problem, is_conflict };
            failures.note(&key, Source::Agent, Some(attempt), start + Duration::from_secs(seconds))
        };
        assert_eq!([fail(15, false), fail(16, true), fail(17, false), fail(18, false)], [false, false, true, false]);
        assert!(failures.lasting(&key, Source::Agent).is_some() && failures.lasting(&key, Source::Token).is_none());
        assert!(failures.note(&key, Source::Agent, None, start));
        assert_eq!([fail(1, false), fail(2, false)], [false, false]);
    }
}
