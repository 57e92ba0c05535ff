//! A few agents try a new management URL, CA or TLS mode before the rest, wherever the value came from.
//!
//! Each of the three has a trial of its own, so that a wrong CA is also caught where every Cluster has its own URL.

use std::collections::HashMap;

use super::member::Member;
use crate::{api::fleet_agent::Phase, digest::Digest};

/// How many agents try a value before any has come back on it.
const FIRST_MOVERS: usize = 3;

#[derive(Clone, Copy, Default)]
struct Trial {
    arrived: usize,
    moving: usize,
    failed: usize,
}

pub struct Trials {
    by_value: HashMap<Digest, Trial>,
    /// The turns of Clusters whose settings we do not know just now. Each may be a move to any value.
    unknown: usize,
}

impl Trials {
    pub fn of(members: &[Member]) -> Self {
        let is_unknown = |member: &&Member| member.turn.is_some() && member.position.change.is_none();
        let mut trials = Self { by_value: HashMap::new(), unknown: members.iter().filter(is_unknown).count() };
        for member in members {
            trials.update(member, |trial| match member.phase() {
                _ if member.position.has_arrived => trial.arrived += 1,
                _ if member.position.has_failed_to_move => trial.failed += 1,
                Some(Phase::Failed) if !member.is_stale() => trial.failed += 1,
                _ => trial.moving += usize::from(member.holds_a_place()),
            });
        }
        trials
    }

    fn update(&mut self, member: &Member, change: impl Fn(&mut Trial)) {
        member.position.endpoint.iter().for_each(|value| change(self.by_value.entry(*value).or_default()));
    }

    fn all(&self, member: &Member, holds: impl Fn(Trial) -> bool) -> bool {
        let mut new = member.position.endpoint.iter().zip(member.position.moves).filter(|(_, is_new)| *is_new);
        new.all(|(value, _)| {
            let trial = self.by_value.get(value).copied().unwrap_or_default();
            holds(Trial { failed: trial.failed + self.unknown, ..trial })
        })
    }

    /// Each success makes room for one more, and failures stop it while they outnumber the successes.
    pub fn has_room_for(&self, member: &Member) -> bool {
        self.all(member, |it| it.moving + it.failed < FIRST_MOVERS.max(it.arrived) + usize::from(it.arrived > 0))
    }

    /// Whether an agent that could not tell us of its success may follow.
    pub fn is_passed_for(&self, member: &Member) -> bool {
        self.all(member, |it| it.arrived > it.failed)
    }

    pub fn enter(&mut self, member: &Member) {
        self.update(member, |trial| trial.moving += 1);
    }
}
