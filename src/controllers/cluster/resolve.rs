//! Step 1: gathers the objects that settings come from, resolves them, and adds what the caches show of the agent.

use std::{sync::Arc, time::Duration};

use jiff::Timestamp;

use super::reconciler::Reconciler;
use crate::{
    agent::{
        agent_state::{APPLYING, Hold, MOVING, ROTATING},
        cluster_status,
        health::Health,
        inputs::{Desired, Doubt, Inputs, Pacing, Record, Sources},
        kubeconfig_rules::{self, SecretSummary},
        rancher,
        resolve::{Origins, resolve},
        settings::{Settings, Source},
        unknown_version::{KnownImage, known_version},
    },
    api::{Key, ObjectExt, cluster::ALLOW_UNINSTALL_ANNOTATION, fleet_agent::Phase, summary::FleetAgentSummary},
    controllers::{context::Fleet, error::Failure, known_image},
    digest::Digest,
    policy::{PolicySet, window::Opening},
    problem::Cause,
    time,
};

/// The pause between two BundleDeployments of one series.
const LONGEST_PAUSE_IN_WORK: Duration = Duration::from_secs(15);

impl Reconciler<'_> {
    pub async fn resolve(&mut self, now: Timestamp) -> Result<Inputs, Failure> {
        let (context, cluster) = (self.context, self.cluster.clone());
        let (fleet, policies) = (context.fleet()?, context.policies(&cluster).checked()?);
        self.refresh_secret(&fleet.installation()).await?;
        let (report, secret) = (context.caches.report_of(&cluster).unwrap_or_default(), self.memory.secret.as_ref());

        let bare = secret.filter(|secret| !secret.has_endpoint()).map(|secret| rancher::BareSecret {
            created: secret.created,
            is_ranchers_local: secret.is_ranchers && rancher::is_local(&cluster, &fleet.config),
            had_endpoint: report.was_ever_applied().then_some(report.has_own_endpoint),
        });
        self.secret_due = bare.as_ref().and_then(rancher::endpoint_expected_until).filter(|end| *end > now);
        let known_image = match (fleet.installation().unknown_version(), known_version(&report.applied_image)) {
            (None, _) => None,
            (Some(_), Some(_)) => Some(KnownImage::Own(report.applied_image.to_string())),
            (Some(_), None) => known_image::recall(context, &fleet).await?.map(KnownImage::Shared),
        };
        let mut settings = resolve(Origins {
            secret: secret.map(SecretSummary::endpoint).as_ref(),
            expects_secret: self.secret_due.is_some(),
            known_image: known_image.as_ref(),
            ..Origins::new(fleet.installation(), &cluster, &policies)
        })?;
        let server = secret.and_then(|secret| secret.server.as_ref().ok().copied());
        self.memory.held_endpoint.take_if(|_| !settings.url.is_empty());
        self.memory.held_endpoint.iter().for_each(|deployed| settings.hold_endpoint(Some(deployed)));

        let pull_secrets = self.pull_secrets(&settings).await?;
        let desired = Desired::new(settings, pull_secrets, server);
        let opening = policies.rule(|rules| rules.windows.as_ref()).map_or(Opening::Always, |it| Opening::of(it, now));
        let record =
            Record { credential: self.credential_in_use(&policies), ..self.record(report, &desired, opening, now) };
        let mut inputs = Inputs {
            sources: self.sources(&fleet, &desired.settings, &record),
            pacing: self.pacing(&fleet, &policies, &desired, &record, opening, now),
            heard_at: cluster.check_in.map(|check_in| check_in.heard_at),
            desired,
            record,
            interim: None,
        };
        let stage = policies.rule(|rules| Some(rules.pace.as_ref()?.stage_of(cluster.labels()))).unwrap_or_default();
        inputs.pacing.set_turn(&inputs.desired, inputs.record.report.turn.as_deref(), stage);
        inputs.judge_silence(now);
        inputs.sources.credential = self.credential_sources(&fleet, &inputs, now);
        self.memory.silent_after = inputs.heard_at.filter(|_| inputs.sources.is_silent);
        self.memory.checkin_period = Some(inputs.checkin_period());
        Ok(inputs)
    }

    /// For [`Record::is_without_excuse`]. The FleetAgent remembers a silence across a restart.
    pub fn is_without_excuse(&self) -> bool {
        let heard_at = self.cluster.check_in.map(|check_in| check_in.heard_at);
        let was_found_silent = |report: Arc<FleetAgentSummary>| {
            let is_silent = [Health::AgentSilent, Health::APIUnreachable]
                .iter()
                .any(|it| report.healthy_reason == <&str>::from(it));
            is_silent && heard_at < Some(report.transitions[2].1)
        };
        match self.memory.checkin_period {
            Some(_) => self.memory.silent_after.is_some() && self.memory.silent_after == heard_at,
            None => self.context.caches.report_of(&self.cluster).is_none_or(was_found_silent),
        }
    }

    fn record(
        &mut self,
        report: Arc<FleetAgentSummary>,
        desired: &Desired,
        opening: Opening,
        now: Timestamp,
    ) -> Record {
        let is_without_excuse = self.is_without_excuse();
        let Self { context, cluster, memory, .. } = self;
        let (caches, namespace) = (&context.caches, context.caches.namespace_of(cluster));
        let requests = caches.requests_of_client(&cluster.client());
        let has_credential_in_use = requests.iter().any(|request| caches.used_since(request, &namespace).is_some());
        memory.credentials_lost += u32::from(memory.has_credential_in_use && !has_credential_in_use);
        memory.has_credential_in_use = has_credential_in_use;
        let was_interrupted =
            memory.last_check.is_none() && [APPLYING, MOVING, ROTATING].contains(&&*report.deployed_reason);
        let work_deadline = match memory.last_check.as_ref().and_then(|check| check.outcome.state.hold()) {
            Some(Hold::WorkInProgress { until }) => Some(until),
            _ => report.work_deadline,
        };
        memory.given = memory.given.still_wanted(desired.given);
        if cluster_status::records_its_scheduling(cluster) {
            memory.given.scheduling = desired.given.scheduling;
        }
        let is_changing = report.turn.is_some() || was_interrupted;
        if let Some(inexact) = cluster.check_in.filter(|check_in| !check_in.is_exact && is_changing) {
            memory.doubt = Some(Box::new(Doubt { heard_at: inexact.heard_at, about: Timestamp::MIN }));
        }
        Record {
            status: cluster.status(),
            evidence: memory
                .evidence
                .as_ref()
                .or(report.evidence.as_ref())
                .map(|it| (**it).clone())
                .unwrap_or_default(),
            given: memory.given,
            is_underway: memory.underway == Some(desired.digest) || was_interrupted,
            work_deadline,
            open_until: opening.until().filter(|_| opening.closed_until().is_none()),
            absences: context.absences(now),
            is_without_excuse,
            doubt: memory.doubt.as_deref().copied(),
            pending_at: memory.pending_at,
            registration: requests.iter().rfind(|request| request.is_granted).map(|request| Digest::of(&*request.uid)),
            has_requests: !requests.is_empty(),
            has_credential_in_use,
            credential: None,
            is_applying: caches.agent_deployment(cluster).is_some_and(|it| it.is_applying || !it.is_ready),
            report,
        }
    }

    fn sources(&self, fleet: &Fleet, settings: &Settings, record: &Record) -> Sources {
        let Self { context, cluster, memory, .. } = self;
        let (caches, checks_in_from) = (&context.caches, &record.status.agent.namespace);
        let workspace = caches.namespaces.get(&Key::global(cluster.namespace()));
        Sources {
            cluster_uid: cluster.uid().to_owned(),
            is_paused: cluster.spec().is_ok_and(|spec| spec.paused),
            is_silent: false,
            move_deadline: context.options.move_deadline,
            bundle_owner: workspace
                .filter(|it| !it.is_deleting && !fleet.config.leave_bundles_alone)
                .map(|it| it.uid.clone()),
            bundle: caches.bundles.get(&cluster.bundle()).map(|bundle| (bundle.spec, bundle.is_deleting)),
            kubeconfig_revision: memory.secret.as_ref().map_or(0, |secret| secret.revision),
            may_target_management: kubeconfig_rules::may_target_management(&cluster.key, &fleet.installation()),
            import_token: self.import_token_state(),
            dead_signing_key: context.signing_keys.last_refused(),
            credentials_lost: memory.credentials_lost,
            stray_namespace: (!["", &settings.namespace].contains(&&**checks_in_from)).then(|| checks_in_from.clone()),
            rival: self.rival_state(),
            credential: Default::default(),
            may_uninstall: cluster.annotation(ALLOW_UNINSTALL_ANNOTATION) == Some("true"),
            offered: match record.report.deployed_reason == Cause::WouldUninstall.name() {
                true => caches.bundle_deployments.in_namespace(&self.cluster_namespace()).len(),
                false => 0,
            },
        }
    }

    fn pacing(
        &self,
        fleet: &Fleet,
        policies: &PolicySet,
        desired: &Desired,
        record: &Record,
        opening: Opening,
        now: Timestamp,
    ) -> Pacing {
        let Self { context, cluster, .. } = self;
        let (caches, options) = (&context.caches, &context.options);
        let own = caches.agent_deployment(cluster);
        let deployments = caches.bundle_deployments.in_namespace(&caches.namespace_of(cluster));
        let applying = deployments.iter().filter(|it| it.is_applying && !it.is_errand).count();
        // A command has not watched the work, so it takes the operator's word that it goes on.
        let is_pausing = self.end_of_work() > Some(now)
            || (options.is_observing && record.work_deadline.is_some() && self.memory.last_check.is_none());
        Pacing {
            delivery: own.as_ref().map(|own| own.delivery.clone()),
            are_repairs_off: cluster.has_opted_out_of_repairs() || cluster.spec().is_ok_and(|spec| spec.paused),
            repair_interval: options.repair_interval,
            is_held_by_user: cluster.is_held() || policies.rule(|rules| rules.holds_restarts) == Some(true),
            upgrade_since: self.upgrade_since(fleet, &desired.settings, now),
            has_windows: opening != Opening::Always,
            closed_until: opening.closed_until(),
            is_paced: policies.pacer().is_some(),
            has_soaked: self.end_of_soak(&record.report).is_some_and(|end| end <= now),
            is_released: context.memories.released.lock().get(&cluster.key) == Some(&desired.change),
            is_busy: is_pausing || applying > usize::from(own.is_some_and(|own| own.is_applying)),
            hold_deadline: options.hold_deadline,
            ..Pacing::default()
        }
    }

    /// During an upgrade Fleet's ConfigMap and Deployment change one after the other. Acting on the
    /// first would restart every agent twice.
    fn upgrade_since(&self, fleet: &Fleet, settings: &Settings, now: Timestamp) -> Option<Timestamp> {
        let version = Some(&settings.version).filter(|version| version.source == Source::ImageTag)?;
        let versions = [fleet.controller.as_ref()?.version()?.minor(), version.minor()];
        let mut known = self.context.memories.versions.lock();
        known.take_if(|(known, _)| *known != versions);
        Some(known.get_or_insert((versions, now)).1).filter(|_| versions[0] != versions[1])
    }

    /// When a series of BundleDeployments that has paused counts as over.
    pub fn end_of_work(&self) -> Option<Timestamp> {
        let pause = LONGEST_PAUSE_IN_WORK.min(self.context.options.hold_deadline / 10);
        Some(time::after(*self.context.memories.last_work.lock().get(&self.cluster.key)?, pause))
    }

    pub fn end_of_soak(&self, report: &FleetAgentSummary) -> Option<Timestamp> {
        let since = report.turn.as_ref().filter(|turn| turn.phase == Phase::Soaking)?.since.0;
        let soak = self.context.policies(&self.cluster).rule(|rules| Some(rules.pace.as_ref()?.soak));
        Some(time::after(since, soak.unwrap_or_default()))
    }
}
