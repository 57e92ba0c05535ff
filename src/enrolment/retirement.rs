//! Which of an agent's credentials to keep.

use std::time::Instant;

/// An admitted request.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attempt {
    pub is_granted: bool,
    /// When we learnt that its token has been used.
    pub used: Option<Instant>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// The credential in use, or the best hope of one. Only this one is marked as granted, because
    /// Fleet's upgrade Job deletes every request older than the newest granted one.
    Current,
    /// It works, and may take over.
    Successor,
    Retire,
}

/// `attempts` are oldest first. An agent tries a token before it stores it, so use alone proves
/// nothing: a check-in must follow.
pub fn fates(attempts: &[Attempt], check_in: Option<Instant>) -> Vec<Fate> {
    let is_proven = |attempt: &Attempt| attempt.used.is_some_and(|used| attempt.is_granted || check_in > Some(used));
    let newest_used = attempts.iter().rposition(|attempt| attempt.used.is_some());
    let newest = attempts.len().checked_sub(1);
    let current = attempts.iter().rposition(is_proven).or(newest_used).or(newest);
    let fate = |index| match Some(index) {
        at if at == current => Fate::Current,
        at if at == newest_used || at == newest => Fate::Successor,
        _ => Fate::Retire,
    };
    (0..attempts.len()).map(fate).collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::{Fate::*, *};

    #[test]
    fn the_credential_in_use_outlives_any_number_of_attempts() {
        let now = Instant::now();
        let (in_use, unused) = (Attempt { is_granted: true, used: Some(now) }, Attempt::default());
        assert_eq!(fates(&[in_use, unused, unused], Some(now + Duration::from_secs(1))), [Current, Retire, Successor]);
    }

    #[test]
    fn a_newer_credential_takes_over_only_after_a_check_in_that_follows_its_use() {
        let [before, used, after] = [0, 1, 2].map(|seconds| Some(Instant::now() + Duration::from_secs(seconds)));
        let attempts = [Attempt { is_granted: true, used: before }, Attempt { is_granted: false, used }];
        assert_eq!(fates(&attempts, None), [Current, Successor]);
        assert_eq!(fates(&attempts, before), [Current, Successor]);
        assert_eq!(fates(&attempts, after), [Retire, Current]);
        assert_eq!(fates(&[attempts[0], attempts[1], Attempt::default()], before), [Current, Successor, Successor]);
    }

    #[test]
    fn with_none_in_use_the_newest_attempt_wins() {
        let abandoned = Attempt { is_granted: true, used: None };
        assert_eq!(fates(&[abandoned, Attempt::default()], None), [Retire, Current]);
        assert_eq!(fates(&[], None), []);
    }
}
