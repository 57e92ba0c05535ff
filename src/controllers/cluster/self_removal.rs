//! Has an agent that registered itself [remove itself](crate::swap::removal), once its Cluster is deleted.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::json;

use super::reconciler::Reconciler;
use crate::{
    agent::{agent_state::AgentState, bundle::LiveBundle},
    api::{JsonObject, Key, Kind, ObjectExt, Write, bundle::Errand, cluster::REVOKED_ANNOTATION},
    controllers::error::{Failure, Requeue, set_aside},
    fleet::names,
    kubernetes::RequestError,
    problem::{Cause, Problem},
    swap::{
        charts::Parcel,
        objects,
        removal::{self, Facts, Next},
    },
    telemetry::events::Severity,
    time,
};

/// An agent applies a small chart in a few seconds.
const GRACE: Duration = Duration::from_secs(60);
const RETRY: Duration = Duration::from_secs(10);

enum Progress {
    Waiting(Problem),
    DoneAt(Timestamp),
}

impl Reconciler<'_> {
    /// Ends in the Cluster's revocation, whether or not the agent is gone, so that what is left uninstalls nothing.
    pub async fn have_it_remove_itself(&mut self, deadline: Timestamp) -> Requeue {
        let namespace = self.context.caches.namespaces.get(&Key::global(&self.cluster_namespace()));
        if !self.has_any_credential() {
            return self.give_up("It has no credential, as after a deletion in the foreground.").await.map(|()| None);
        }
        let progress = match namespace.is_some_and(|namespace| !namespace.is_deleting) {
            true => set_aside(self.advance_removal().await)?.unwrap_or_else(Progress::Waiting),
            false => {
                let why =
                    "Fleet has deleted the Cluster's namespace, which the chart's admission policy would have kept.";
                return self.give_up(why).await.map(|()| None);
            }
        };
        let (problem, wake) = match (progress, time::until(deadline, Timestamp::now())) {
            (Progress::DoneAt(end), _) => match time::until(end, Timestamp::now()) {
                Some(left) => (None, left),
                None => {
                    self.revoke().await?;
                    let message = "The agent has been sent the last step of its removal, which it cannot confirm.";
                    self.context.announce(self.cluster.reference(), Severity::Normal, "AgentRemoved", message).await;
                    return Ok(None);
                }
            },
            (Progress::Waiting(problem), Some(left)) => (Some(problem), left.min(RETRY)),
            (Progress::Waiting(problem), None) => return self.give_up(&problem.message).await.map(|()| None),
        };
        let state = match problem.filter(|problem| problem.cause != Cause::WaitingForRemoval) {
            Some(problem) => AgentState::Failed(problem),
            None => AgentState::Removing { until: deadline },
        };
        // The deadline must be kept, whatever becomes of the report.
        let _ = self.report_state(state).await;
        Ok(Some(wake))
    }

    async fn give_up(&mut self, why: &str) -> Result<(), RequestError> {
        self.revoke().await?;
        let message = format!("The agent could not be removed, so it is revoked. Remove it by hand. {why}");
        self.context.announce(self.cluster.reference(), Severity::Warning, "AgentLeftBehind", &message).await;
        Ok(())
    }

    async fn revoke(&mut self) -> Result<(), RequestError> {
        self.update_cluster(&self.cluster.annotate(json!({REVOKED_ANNOTATION: "true"}))).await
    }

    async fn advance_removal(&mut self) -> Result<Progress, Failure> {
        let (context, id) = (self.context, objects::id(self.cluster.uid()));
        let own_bundle = context.bundle_removal(&self.cluster.key);
        self.send_all(own_bundle.as_slice()).await?;
        self.prepare_for_errands().await?;

        let key = self.cluster.key.sibling(&Errand::Removal.bundle(&id));
        let live = context.get_json::<JsonObject>(&Kind::Bundle.id(&key)).await?.map(LiveBundle::new);
        let deployment = context.caches.bundle_deployments.get(&Key::new(&self.cluster_namespace(), key.name()));
        let delivered =
            deployment.zip(live.as_ref()).filter(|(it, live)| *it.delivery.manifest_id == live.manifest_id());
        let facts = Facts {
            has_own_deployment: context.caches.agent_deployment(&self.cluster).is_some(),
            step: live.as_ref().and_then(|live| removal::step_of(&live.object)),
            is_delivered: delivered.is_some(),
            is_applied: delivered.is_some_and(|(deployment, _)| deployment.is_installed),
        };
        let awaited = match removal::next(&facts, GRACE.min(context.options.move_deadline), Timestamp::now()) {
            Next::DoneAt(end) => return Ok(Progress::DoneAt(end)),
            Next::Wait(awaited) => awaited,
            Next::Write(step) => {
                let seen = Some(self.cluster.status().agent.namespace).filter(|seen| names::is_dns_label(seen));
                let agent_namespace = &seen.unwrap_or_else(|| context.options.system_namespace.clone());
                let parcel = Parcel { cluster: &self.cluster, agent_namespace, id: &id };
                context.send(&Write::upsert(&removal::bundle(&parcel, step))).await?;
                context.runners.clusters.wake(&self.cluster.key);
                "the next step"
            }
        };
        let (fault, remedy) = (format!("its deletion has waited for {awaited}"), "Check that the site is online.");
        Ok(Progress::Waiting(Problem::new(Cause::WaitingForRemoval, self.cluster.id(), fault, remedy)))
    }
}
