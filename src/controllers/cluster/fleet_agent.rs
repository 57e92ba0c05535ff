//! Writes a report to the Cluster's FleetAgent, and tells its news in Events.

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{OwnerReference, Time};
use serde_json::{Value, json};

use super::reconciler::Reconciler;
use crate::{
    agent::{
        agent_state::{APPLYING, AgentState, UP_TO_DATE},
        field::Field,
        report::Report,
        story,
    },
    api::{
        JsonObject, Kind, ObjectExt, Verb, Write,
        copied_labels::CopiedLabels,
        fleet_agent::{Applied, FleetAgentStatus, StoredFleetAgent},
        marks,
        summary::{self, FleetAgentSummary},
    },
    json,
    kubernetes::RequestError,
    telemetry::events::Severity,
    time,
};

/// How far `status.lastSeen` may fall behind before that alone is worth a write.
const LAST_SEEN_LAG: SignedDuration = SignedDuration::from_hours(1);

impl Reconciler<'_> {
    pub async fn write_fleet_agent(&mut self, report: &Report) -> Result<(), RequestError> {
        let (context, cluster, now) = (self.context, &*self.cluster, Timestamp::now());
        // The revision first: if the summary is newer, the write fails rather than lose anything.
        let (revision, known) = (context.caches.reports.revision(&cluster.key), context.caches.report_of(cluster));
        let conditions = |stored: &FleetAgentSummary| report.conditions(cluster.generation(), stored, now);
        let labels = CopiedLabels::wanted(&cluster.metadata);
        let last_seen = cluster.check_in.map(|check_in| Time(time::whole_seconds(check_in.time())));

        let is_detailed = |known: &&FleetAgentSummary| {
            self.memory.unreported.is_empty() && report.has_its_details_in(known) && known.labels == labels.digest()
        };
        if let Some(known) = known.as_deref().filter(is_detailed) {
            let conditions = conditions(known);
            let (has_its_credential, is_applied) = (report.has_its_credential_in(known), report.is_detailed_in(known));
            let is_current =
                known.conditions == summary::conditions_digest(&conditions) && has_its_credential && is_applied;
            if is_current && !self.is_last_seen_behind(known) {
                return Ok(());
            }
            // The usual news needs no read: health, the credential, or the end of a change. If the cache is behind, a
            // read puts that right.
            let is_usual = known.deployed_reason == if is_applied { UP_TO_DATE } else { APPLYING };
            if is_current || (is_usual && report.state == AgentState::UpToDate && report.returned.is_none()) {
                let mut status = json!({"conditions": conditions, "observedGeneration": cluster.generation(), "lastSeen": last_seen});
                if !has_its_credential {
                    status["credential"] = json!(report.credential);
                }
                if let Some(applied) = report.applied.as_ref().filter(|_| !is_applied) {
                    status["applied"] = replacing(applied);
                }
                let write = Write::patch_status(Kind::FleetAgent.id(&cluster.key), status);
                match context.send(&write.at(revision)).await {
                    Err(error) if error.is_stale_view() => {}
                    Err(error) => return Err(error),
                    Ok(_) => {
                        self.announce(story::news(report, known, &[])).await;
                        return Ok(());
                    }
                }
            }
        }
        let Some(mut live) = self.read_or_create_fleet_agent(known.is_some(), &labels).await? else { return Ok(()) };
        if CopiedLabels::stored(&live.metadata) != labels {
            let patch = json!({"metadata": labels.patch(&CopiedLabels::stored(&live.metadata))});
            let stored = context.send(&Write::patch(live.reference(), patch)).await?;
            live = serde_json::from_value(stored).unwrap_or(live);
        }
        let (old, was, observed_generation) = (&live.status, FleetAgentSummary::of(&live), cluster.generation());
        let conditions = conditions(&was);
        let new = FleetAgentStatus { conditions, observed_generation, ..report.status(old, &self.memory.unreported) };
        if let Some(mut status) = json::merge_patch(&stored_form(old), &stored_form(&new)) {
            status["lastSeen"] = json!(last_seen);
            context.send(&Write::patch_status(live.id(), status).at(live.revision())).await?;
        }
        let count = std::mem::take(&mut self.memory.unreported).len();
        self.announce(story::news(report, &was, &new.changes[..count.min(new.changes.len())])).await;
        Ok(())
    }

    /// Only for a check-in that we have seen arrive, so that a restart writes nothing.
    fn is_last_seen_behind(&self, known: &FleetAgentSummary) -> bool {
        let check_in = self.cluster.check_in.filter(|check_in| check_in.witnessed.is_some());
        check_in.zip(known.last_seen).is_some_and(|(new, old)| new.time().duration_since(old).abs() >= LAST_SEEN_LAG)
    }

    /// One from a backup, or from an earlier Cluster of this name, gets its owner back.
    async fn read_or_create_fleet_agent(
        &self,
        is_known: bool,
        labels: &CopiedLabels<'_>,
    ) -> Result<Option<StoredFleetAgent>, RequestError> {
        let (context, id) = (self.context, Kind::FleetAgent.id(&self.cluster.key));
        if is_known && let Some(live) = context.get_json(&id).await? {
            return Ok(Some(live));
        }
        // The garbage collector would delete it again.
        if self.cluster.is_deleting() {
            return Ok(None);
        }
        let owner = OwnerReference { controller: Some(true), ..marks::owner_reference(&self.cluster.reference()) };
        let mut new = json!(marks::owned_by(JsonObject::new(Kind::FleetAgent, &id.key, json!({})), owner));
        // One that exists keeps its list of copied labels, which tells what to remove.
        if context.caches.reports.get(&id.key).is_none() {
            json::merge(&mut new["metadata"], &labels.patch(&CopiedLabels::default()));
        }
        Ok(serde_json::from_value(context.send(&Write { id, verb: Verb::Upsert(new) }).await?).ok())
    }

    async fn announce(&self, news: Vec<story::News>) {
        for story::News { is_bad, reason, message } in news {
            let severity = if is_bad { Severity::Warning } else { Severity::Normal };
            self.context.announce(self.cluster.reference(), severity, &reason, &message).await;
        }
    }
}

/// A merge patch that leaves nothing of whatever was applied before.
fn replacing(applied: &Applied) -> Value {
    let sources: Value = Field::all().map(|field| (field.name(), json!(applied.sources.get(field.name())))).collect();
    let mut patch = json!(applied);
    [patch["sources"], patch["registration"], patch["shared"]] =
        [sources, json!(applied.registration), json!(applied.shared)];
    patch
}

/// As the API server stores it, which is without nulls. A FleetAgent that is new has no status at all.
fn stored_form(status: &FleetAgentStatus) -> Value {
    let mut stored = json!({});
    if !status.conditions.is_empty() {
        json::merge(&mut stored, &json!(status));
    }
    stored
}
