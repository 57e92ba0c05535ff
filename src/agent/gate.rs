//! Whether a change may go ahead now. The first hold that applies to it is the one that is reported.

use std::{collections::HashMap, time::Duration};

use jiff::Timestamp;

use super::{
    agent_state::Hold,
    diff::Diff,
    inputs::{Inputs, Pacing},
};
use crate::{
    api::{Key, fleet_agent::Turn},
    time,
};

/// A Helm upgrade changes Fleet's objects within seconds. A longer difference is meant.
const UPGRADE_WINDOW: Duration = Duration::from_mins(10);
const LONGEST_REPAIR_BACKOFF: Duration = Duration::from_hours(6);
const MOMENT: Duration = Duration::from_millis(100);
const BURST: u32 = 5;

/// `None` lets the change go. Without `budgets`, as for commands, nothing is rationed.
pub fn gate(inputs: &Inputs, diff: &Diff, budgets: Option<&mut Budgets>, now: Timestamp) -> Option<Hold> {
    let Pacing { are_repairs_off, is_held_by_user, upgrade_since, is_busy, .. } = inputs.pacing;
    let (is_repair, is_forced, is_lost) = (diff.is_repair(), diff.is_forced(), diff.restores_a_vital_part());
    // Neither a forced redeploy nor an agent that is down waits for anything but the rules for repairs.
    let can_wait = diff.would_restart && !is_forced && !is_lost;
    let would_disturb = can_wait && diff.is_working && !diff.is_retreat();
    let is_damaged = is_repair || (is_lost && diff.was_installed && !is_forced);

    // The deadline counts from the first change that was held, also across a restart.
    let work_deadline = inputs.record.work_deadline.unwrap_or(time::after(now, inputs.pacing.hold_deadline));
    let upgrade = upgrade_since.map(|since| Hold::FleetUpgrade { until: time::after(since, UPGRADE_WINDOW) });
    let holds = [
        (are_repairs_off && is_damaged && !diff.has_begun).then_some(Hold::RepairsOff),
        repair_backoff(inputs, diff).filter(|_| is_repair && !inputs.record.is_underway),
        (would_disturb && !is_repair && inputs.interim.is_none() && inputs.settings().unknown_version.is_some())
            .then_some(Hold::UnknownVersion),
        upgrade.filter(|_| would_disturb && !is_held_by_user),
        guard(inputs, diff, now).filter(|_| can_wait),
        (would_disturb && is_busy).then_some(Hold::WorkInProgress { until: work_deadline }),
    ];
    let hold = holds.into_iter().flatten().find(|hold| hold.until().is_none_or(|until| until > now));
    let is_rationed = hold.is_none() && is_repair && !diff.writes.is_empty() && !inputs.record.is_underway;
    let (cluster, is_due) = (&inputs.settings().cluster, hold.is_none() && diff.begins_a_scheduled_rotation());
    hold.or(budgets.and_then(|Budgets { repairs, rotations }| {
        let rotation = rotations.book(cluster, is_due, now).map(|until| Hold::RotationRate { until });
        repairs.book(cluster, is_rationed, now).map(|until| Hold::RepairRate { until }).or(rotation)
    }))
}

/// What users and rollouts say against restarting the agent now. Silence alone lifts none of it, as that may be the
/// management cluster's fault.
pub fn guard(inputs: &Inputs, diff: &Diff, now: Timestamp) -> Option<Hold> {
    let (pacing, is_wanted) = (&inputs.pacing, inputs.interim.is_none());
    // Holds and windows protect a working agent, so they keep no fix from one that is down.
    let is_up = !is_down(inputs, diff) || diff.health.is_degraded;
    let has_closed = inputs.record.open_until.is_some_and(|end| end <= now);
    let closed_until = pacing.closed_until.max(has_closed.then_some(now));
    let applies_it_later = inputs.is_frozen() || (inputs.sources.is_silent && !inputs.settings().is_imported);
    // It may have been let ahead of its stage for being down.
    let has_recovered = diff.is_well && inputs.turn().is_some_and(Turn::is_unused_fix) && pacing.is_paced;
    let holds = [
        (is_wanted && pacing.is_rolling_back && !inputs.is_settled()).then_some(Hold::RolledBack),
        (is_up && pacing.is_held_by_user).then_some(Hold::ByUser),
        (is_up && pacing.has_windows && applies_it_later).then_some(Hold::OutOfTouch),
        // One that has opened or closed since the inputs were read is looked at again in a moment.
        closed_until.filter(|_| is_up).map(|until| Hold::Window { until: until.max(time::after(now, MOMENT)) }),
        (is_wanted && (inputs.awaits_turn() || has_recovered)).then_some(Hold::Rollout),
        (diff.moves.contains(&true) && !pacing.has_turn && !pacing.is_released).then_some(Hold::MoveTrial),
    ];
    holds.into_iter().flatten().next().filter(|_| !diff.is_retreat())
}

pub fn is_down(inputs: &Inputs, diff: &Diff) -> bool {
    let Pacing { has_failed_turn, has_not_returned, .. } = inputs.pacing;
    diff.health.pod_trouble.is_some() || ((has_failed_turn || has_not_returned) && !diff.is_well)
}

/// The first two repairs of a kind are made at once. Each further one waits twice as long.
fn repair_backoff(inputs: &Inputs, diff: &Diff) -> Option<Hold> {
    let streak = inputs.record.report.repairs.as_deref().filter(|streak| streak.count >= 2)?;
    let delay = time::backoff(inputs.pacing.repair_interval, streak.count - 1, LONGEST_REPAIR_BACKOFF);
    (diff.main_reason()?.field.name() == streak.field)
        .then(|| Hold::RepairNotHelping { until: time::after(streak.last, delay) })
}

/// Scheduled rotations have their own, so that no repair waits behind them.
pub struct Budgets {
    repairs: Budget,
    rotations: Budget,
}

impl Budgets {
    pub fn new(per_minute: u32) -> Self {
        Self { repairs: Budget::new(per_minute), rotations: Budget::new(per_minute) }
    }

    pub fn cancel(&mut self, cluster: &Key) {
        self.repairs.bookings.remove(cluster);
        self.rotations.bookings.remove(cluster);
    }
}

/// Spaces out one kind of change over the whole fleet, after a short burst.
struct Budget {
    spacing: Duration,
    booked_until: Timestamp,
    /// When each waiting Cluster's change is due.
    bookings: HashMap<Key, Timestamp>,
}

impl Budget {
    fn new(per_minute: u32) -> Self {
        Self {
            spacing: Duration::from_mins(1) / per_minute.max(1),
            booked_until: Timestamp::MIN,
            bookings: HashMap::new(),
        }
    }

    fn book(&mut self, cluster: &Key, is_needed: bool, now: Timestamp) -> Option<Timestamp> {
        let booked = self.bookings.remove(cluster);
        let until = is_needed.then(|| {
            booked.unwrap_or_else(|| {
                self.booked_until = time::after(self.booked_until, self.spacing).max(now - self.spacing * (BURST - 1));
                self.booked_until
            })
        });
        let until = until.filter(|until| *until > now)?;
        self.bookings.insert(cluster.clone(), until);
        Some(until)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn five_repairs_go_at_once_and_a_waiting_one_keeps_its_place() {
        let (mut budget, at) = (Budget::new(60), |second| Timestamp::from_second(second).unwrap());
        let mut due = |name: u8, now| budget.book(&Key::global(&name.to_string()), true, at(now));
        assert!((0..5).all(|name| due(name, 100).is_none()));
        assert_eq!([due(5, 100), due(6, 100), due(5, 100)], [101, 102, 101].map(|second| Some(at(second))));
        assert_eq!(due(5, 101), None);
    }
}
