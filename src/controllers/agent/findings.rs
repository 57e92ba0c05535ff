//! Puts the inputs and the last look together, for the report and for pacing.

use std::time::Duration;

use super::{
    inputs::Inputs,
    memory::{Look, Verdict},
};
use crate::{
    agent::{
        endpoint::{ca_digest, public_url},
        health,
        pacing::{Position, Stage},
        plan::{Hold, Wait, endpoint_digest},
        report::{self, Findings, Standing},
    },
    api::fleet_agent::{Applied, Details, Phase},
    digest::Digest,
    problem::Cause,
};

const BY_HAND: &str = "The management URL or CA has changed since this agent registered itself, and the operator \
    cannot reach it. Install it again with the values of its token.";

impl Inputs<'_> {
    pub fn findings(&self, verdict: &Verdict) -> Findings {
        let Self { settings, described, cluster, .. } = self;
        let wanted = [public_url(&settings.url), ca_digest(&settings.ca)];
        let recorded = self.report.as_ref().map(|report| &report.endpoint).filter(|endpoint| !endpoint[0].is_empty());
        let registration = (!settings.is_imported).then(|| self.current_registration()).flatten();
        let is_up_to_date = verdict.standing == Standing::UpToDate;
        // An agent that registered itself keeps the endpoint that there was when it did.
        let keeps_its_own = match settings.is_imported {
            true => !is_up_to_date,
            false => {
                self.report.as_ref().is_some_and(|report| registration.is_some() && report.registration == registration)
            }
        };
        let [url, ca] = recorded
            .filter(|_| keeps_its_own)
            .map_or(wanted.clone(), |old| old.each_ref().map(|part| part.to_string()));
        let is_behind = !settings.url.is_empty() && [&url, &ca] != wanted.each_ref();

        let by_hand = (is_behind && !settings.is_imported).then(|| BY_HAND.to_owned());
        let details = Details {
            settings: report::settings(described),
            notes: settings.notes.iter().chain(&verdict.notes).cloned().chain(by_hand).collect(),
            old_endpoint: is_behind.then(|| if settings.is_imported { "Moving" } else { "NeedsHand" }.to_owned()),
            evidence: self.evidence.clone(),
        };
        let applied = is_up_to_date.then(|| Applied {
            api_server_url: url,
            api_server_ca: ca,
            registration: registration.map(|digest| digest.to_string()),
            checkin_seconds: self.checkin_period().as_secs().try_into().unwrap_or_default(),
            shared: self.shared.map(|digest| digest.to_string()),
            ..report::applied(settings, described, self.digest)
        });
        // With the last known image it has all that we can give it, but not what Fleet asks for.
        let has_all_it_can = is_up_to_date || verdict.standing.hold() == Some(Hold::UnknownVersion);
        let unknown_version = settings.unknown_version.clone().filter(|_| has_all_it_can);
        Findings {
            generation: cluster.generation,
            standing: unknown_version.map_or_else(|| verdict.standing.clone(), Standing::Failed),
            health: Some(health::assess(&verdict.sighting, cluster.check_in.map(|_| self.is_silent()))),
            details: Some(details),
            is_underway: verdict.is_underway,
            applied,
        }
    }

    fn current_registration(&self) -> Option<Digest> {
        let requests = self.context.caches.requests_of_client(&self.cluster.key.sibling(&self.cluster.client_id));
        requests.iter().rfind(|request| request.is_granted).map(|request| Digest::of(&*request.uid))
    }

    /// For an agent that we cannot look at: it has applied its Bundle, and checked in since its turn began.
    fn has_proved_itself(&self, is_delivered: bool) -> bool {
        let turn = self.turn();
        let heard_at = self.cluster.check_in.map(|check_in| check_in.heard_at(jiff::Timestamp::now()));
        let has_checked_in = turn.is_none_or(|turn| match turn.phase {
            Phase::Admitted => false,
            Phase::Soaking => turn.target == self.digest.to_string(),
            Phase::Changing | Phase::Failed => {
                turn.target == self.digest.to_string() && heard_at > Some(turn.since.0 + Duration::from_secs(1))
            }
        });
        has_checked_in
            && (is_delivered || turn.is_none())
            && self.bundle_deployment().is_none_or(|deployment| deployment.is_ready && !deployment.is_applying)
    }

    pub fn position(&self, look: &Look, holds: &[Hold]) -> Position {
        let (verdict, has_turn) = (&look.verdict, self.turn().is_some());
        let (sighting, is_imported) = (&verdict.sighting, self.settings.is_imported);
        let is_heard = self.cluster.check_in.is_some() && !self.is_silent();
        let is_proven =
            is_heard && if is_imported { sighting.is_proven } else { self.has_proved_itself(sighting.is_proven) };
        let stage = match &verdict.standing {
            Standing::Waiting(Wait::Held(Hold::Rollout | Hold::MoveTrial)) => Stage::Waiting {
                is_paced: holds.contains(&Hold::Rollout),
                is_moving: verdict.is_shared_move,
                is_offline: !is_heard,
            },
            Standing::Waiting(Wait::Held(Hold::FleetUpgrade { .. } | Hold::WorkInProgress { .. })) => Stage::Delayed,
            Standing::Failed(problem)
                if has_turn && matches!(problem.cause, Cause::Rejected | Cause::ManagementError) =>
            {
                Stage::Failing
            }
            // A change that has begun keeps its turn, and runs into the timeout.
            Standing::Failed(_) | Standing::Waiting(Wait::Paused) if has_turn && verdict.is_underway => Stage::Changing,
            Standing::Waiting(Wait::Held(_) | Wait::Paused) => Stage::Aside,
            Standing::Waiting(Wait::RolledBack | Wait::Stranded) => Stage::Failing,
            Standing::Waiting(_) => Stage::Changing,
            Standing::UpToDate if sighting.pod_trouble.is_some() => Stage::Failing,
            Standing::UpToDate if is_proven => Stage::Proven,
            Standing::UpToDate => Stage::Changing,
            Standing::Failed(_) | Standing::Differs | Standing::Skipped | Standing::Disabled => Stage::Aside,
        };
        Position {
            stage,
            target: self.digest,
            endpoint: endpoint_digest(&self.settings),
            has_arrived: is_imported && is_heard && verdict.standing == Standing::UpToDate && !sighting.is_registering,
            has_soaked: look.signs.has_soaked,
            grace: if is_imported { Duration::ZERO } else { self.checkin_period() },
        }
    }
}
