//! Which of an agent's credentials to keep.

use std::time::Instant;

/// An admitted request.
#[derive(Clone, Copy, Debug, Default)]
pub struct Attempt {
    pub is_granted: bool,
    /// We ship its credential, which may then lie unused on a site for any length of time.
    pub is_issued: bool,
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

/// What is known of the agent that made the attempts.
#[derive(Clone, Copy, Debug, Default)]
pub struct Agent {
    pub has_checked_in: bool,
    /// When we last saw it do so.
    pub check_in: Option<Instant>,
    /// The token that it asked with is marked as used. If not, the API server may be marking none, as
    /// with `--service-account-lookup=false`.
    pub is_use_marked: bool,
}

/// `attempts` are oldest first. An agent tries a token before it stores it, so use alone proves
/// nothing: a check-in must follow.
pub fn fates(attempts: &[Attempt], agent: Agent) -> Vec<Fate> {
    let is_proven = |it: &Attempt| it.used.is_some_and(|used| it.is_granted || agent.check_in > Some(used));
    let newest_used = attempts.iter().rposition(|attempt| attempt.used.is_some());
    let newest = attempts.len().checked_sub(1);
    let proven = attempts.iter().rposition(is_proven);
    // An agent that checks in has a credential, whatever the marks say.
    let may_be_in_use = agent.has_checked_in || !agent.is_use_marked;
    let granted = attempts.iter().rposition(|attempt| attempt.is_granted && may_be_in_use);
    let current = proven.or(granted).or(newest_used).or(newest);
    let fate = |index| match Some(index) {
        at if at == current => Fate::Current,
        at if at == newest_used || at == newest => Fate::Successor,
        at if attempts[index].is_issued && at > current => Fate::Successor,
        at if !agent.is_use_marked && at > proven => Fate::Successor,
        _ => Fate::Retire,
    };
    (0..attempts.len()).map(fate).collect()
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::{Fate::*, *};

    /// On an API server that marks use.
    fn fates(attempts: &[Attempt], check_in: Option<Instant>) -> Vec<Fate> {
        super::fates(attempts, Agent { has_checked_in: check_in.is_some(), check_in, is_use_marked: true })
    }

    #[test]
    fn where_use_is_not_marked_every_credential_that_may_be_in_use_stays() {
        let (granted, later) = (Attempt { is_granted: true, used: None, is_issued: false }, Attempt::default());
        assert_eq!(super::fates(&[granted, later, later], Agent::default()), [Current, Successor, Successor]);
        let marked_earlier = Attempt { used: Some(Instant::now()), ..granted };
        let history = [later, marked_earlier, later, later];
        assert_eq!(super::fates(&history, Agent::default()), [Retire, Current, Successor, Successor]);
        assert_eq!(fates(&[granted, later], Some(Instant::now())), [Current, Successor], "one mark was lost");
    }

    #[test]
    fn the_credential_in_use_outlives_any_number_of_attempts() {
        let now = Instant::now();
        let (in_use, unused) = (Attempt { is_granted: true, used: Some(now), is_issued: false }, Attempt::default());
        assert_eq!(fates(&[in_use, unused, unused], Some(now + Duration::from_secs(1))), [Current, Retire, Successor]);
    }

    #[test]
    fn a_newer_credential_takes_over_only_after_a_check_in_that_follows_its_use() {
        let [before, used, after] = [0, 1, 2].map(|seconds| Some(Instant::now() + Duration::from_secs(seconds)));
        let attempts = [
            Attempt { is_granted: true, used: before, is_issued: false },
            Attempt { is_granted: false, used, is_issued: false },
        ];
        assert_eq!(fates(&attempts, None), [Current, Successor]);
        assert_eq!(fates(&attempts, before), [Current, Successor]);
        assert_eq!(fates(&attempts, after), [Retire, Current]);
        assert_eq!(fates(&[attempts[0], attempts[1], Attempt::default()], before), [Current, Successor, Successor]);
    }

    #[test]
    fn an_issued_credential_stays_until_a_newer_one_has_taken_over() {
        let [before, used, after] = [0, 1, 2].map(|seconds| Some(Instant::now() + Duration::from_secs(seconds)));
        let old = Attempt { is_granted: true, used: before, is_issued: false };
        let attempts = [old, Attempt { is_issued: true, ..Attempt::default() }, Attempt { used, ..Attempt::default() }];
        assert_eq!(fates(&attempts, before), [Current, Successor, Successor]);
        assert_eq!(fates(&attempts, after), [Retire, Retire, Current]);
    }

    #[test]
    fn with_none_in_use_the_newest_attempt_wins() {
        let abandoned = Attempt { is_granted: true, used: None, is_issued: false };
        assert_eq!(fates(&[abandoned, Attempt::default()], None), [Retire, Current]);
        assert_eq!(fates(&[], None), []);
    }
}
