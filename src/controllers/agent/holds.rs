//! Finds the reasons that there may be to hold a Cluster's change. The plan decides which of them apply.

use std::time::Duration;

use jiff::Timestamp;

use super::{inputs::Inputs, memory::Memory};
use crate::{
    agent::{plan::Hold, settings::Source},
    api::fleet_agent::ReportSummary,
    fleet::keys,
};

/// A Helm upgrade changes Fleet's objects within seconds. A longer difference is meant.
const UPGRADE_WINDOW: Duration = Duration::from_secs(10 * 60);
/// The pause between two BundleDeployments of one series.
const LONGEST_PAUSE_IN_WORK: Duration = Duration::from_secs(15);
const LONGEST_REPAIR_BACKOFF: Duration = Duration::from_secs(6 * 3600);

fn after(start: Timestamp, span: Duration) -> Timestamp {
    start.checked_add(span).unwrap_or(Timestamp::MAX)
}

impl Inputs<'_> {
    /// In the order in which they are reported.
    pub fn holds(&self, memory: &Memory) -> Vec<Hold> {
        let Self { context, cluster, report, .. } = self;
        let has_opted_out = cluster.has_repairs_off || cluster.labels.contains_key(keys::NON_MANAGED_AGENT);
        let is_held_by_user = cluster.is_held || self.policies.rule(|rules| rules.holds_restarts) == Some(true);
        let has_turn = self.turn().is_some();
        let is_shared_change =
            self.shared.is_some() && !self.is_settled() && report.as_ref().and_then(|r| r.shared) != self.shared;
        let is_paced = is_shared_change && !has_turn && !context.agents.is_released(&cluster.key, self.digest);
        let holds = [
            (self.is_paused() || has_opted_out).then_some(Hold::RepairsOff),
            report.as_deref().and_then(|report| self.repair_backoff(report)),
            self.settings.unknown_version.as_ref().map(|_| Hold::UnknownVersion),
            is_held_by_user.then_some(Hold::ByUser),
            self.fleet_upgrade(),
            is_paced.then_some(Hold::Rollout),
            (!has_turn).then_some(Hold::MoveTrial),
            self.work_in_progress(memory),
        ];
        holds.into_iter().flatten().filter(|hold| hold.until().is_none_or(|until| until > Timestamp::now())).collect()
    }

    /// The first two repairs of a kind are made at once. Each further one waits twice as long.
    fn repair_backoff(&self, report: &ReportSummary) -> Option<Hold> {
        let streak = report.repairs.as_deref()?;
        let factor = 2_u32.saturating_pow(streak.count.checked_sub(2)? + 1);
        let delay = self.context.options.repair_interval.saturating_mul(factor).min(LONGEST_REPAIR_BACKOFF);
        Some(Hold::RepairNotHelping { field: streak.field, until: after(streak.last, delay) })
    }

    /// During an upgrade Fleet's ConfigMap and Deployment change one after the other. Acting on the
    /// first would restart every agent twice.
    fn fleet_upgrade(&self) -> Option<Hold> {
        let version = Some(&self.settings.version).filter(|version| version.source == Source::ImageTag)?;
        let versions = [self.fleet.controller.as_ref()?.version()?.minor(), version.minor()];
        let mut skew = self.context.agents.skew.lock();
        skew.take_if(|(known, _)| *known != versions);
        let (_, since) = skew.get_or_insert((versions, Timestamp::now()));
        (versions[0] != versions[1]).then(|| Hold::FleetUpgrade { until: after(*since, UPGRADE_WINDOW) })
    }

    /// When a series of BundleDeployments that has paused counts as over.
    pub fn end_of_work(&self) -> Option<Timestamp> {
        let pause = LONGEST_PAUSE_IN_WORK.min(self.context.options.hold_deadline / 10);
        Some(after(self.context.agents.last_work(&self.cluster.key)?, pause)).filter(|end| *end > Timestamp::now())
    }

    fn work_in_progress(&self, memory: &Memory) -> Option<Hold> {
        let Self { context, cluster, .. } = self;
        let deployments = context.caches.bundle_deployments.in_namespace(&context.caches.namespace_of(cluster));
        let own = usize::from(self.bundle_deployment().is_some_and(|own| own.is_applying));
        let is_busy = deployments.iter().filter(|deployment| deployment.is_applying).count() > own;
        // The deadline counts from the first change that was held, also across a restart.
        let known = memory.work_deadline.or(self.report.as_ref().and_then(|report| report.work_deadline));
        let until = known.unwrap_or_else(|| after(Timestamp::now(), context.options.hold_deadline));
        // A command has not watched the work, so it takes the operator's word.
        let is_pausing =
            self.end_of_work().is_some() || (context.options.is_observing && known.is_some() && memory.last.is_none());
        (is_busy || is_pausing).then_some(Hold::WorkInProgress { until })
    }
}
