//! Writes the findings: the Cluster's status, the FleetAgent, Events and gauges. Unchanged ones cost no request.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::memory::Memory;
use crate::{
    agent::{
        report::{self, Findings, Urgency},
        status::{self, Progress},
    },
    api::{
        Kind, Write,
        cluster::Cluster,
        fleet_agent::{self, DEPLOYED, FleetAgentSpec, FleetAgentStatus, HEALTHY, ReportSummary},
    },
    controllers::Context,
    digest::Digest,
    fleet::objectset,
    json::{self, JsonExt},
    runtime::error::RequestError,
    telemetry::events::Severity,
};

pub async fn cluster_status(
    context: &Context,
    cluster: &Cluster,
    progress: Progress<'_>,
    memory: &mut Memory,
) -> Result<(), RequestError> {
    let fields = |patch: &Value| Digest::of_json(&patch["status"]);
    let Some(patch) = status::patch(cluster, progress, Timestamp::now()) else { return Ok(()) };
    if memory.pruned_status == Some(fields(&patch)) {
        return Ok(());
    }
    let stored = context.send(&Write::PatchStatus(Kind::Cluster.id(&cluster.key), patch)).await?;
    // An older CRD drops fields that it does not know. Writing them again would never end.
    let stored = crate::api::RawObject::from_value(&stored).map(|raw| Cluster::from_raw(&raw, None));
    memory.pruned_status =
        stored.ok().and_then(|stored| status::patch(&stored, progress, Timestamp::now())).as_ref().map(fields);
    Ok(())
}

/// As the API server stores it, which is without nulls.
fn stored_form(status: &FleetAgentStatus) -> Value {
    let mut stored = json!({});
    json::merge(&mut stored, &json!(status));
    stored
}

pub fn has_settings(summary: &ReportSummary, findings: &Findings) -> bool {
    findings.details.as_ref().is_none_or(|details| summary.settings == fleet_agent::digest(details))
        && findings.applied.as_ref().is_none_or(|applied| summary.applied == fleet_agent::digest(applied))
}

pub async fn fleet_agent(
    context: &Context,
    cluster: &Cluster,
    findings: &Findings,
    memory: &mut Memory,
) -> Result<(), RequestError> {
    let (id, now) = (Kind::FleetAgent.id(&cluster.key), Timestamp::now());
    let summary = context.caches.reports.get(&cluster.key);
    let is_current = |summary: &ReportSummary| {
        summary.cluster_uid == cluster.uid
            && summary.conditions == fleet_agent::conditions_digest(&findings.conditions(now))
            && has_settings(summary, findings)
    };
    if memory.unreported.is_empty() && summary.as_deref().is_some_and(is_current) {
        return Ok(());
    }

    let mut owner = objectset::owner_reference(&cluster.as_owner());
    owner["controller"] = true.into();
    let blank = Kind::FleetAgent
        .object(&cluster.key, json!({"metadata": {"ownerReferences": [owner]}, "spec": FleetAgentSpec {}}));
    let existing = match summary {
        Some(summary) if summary.cluster_uid == cluster.uid => context.read(&id).await?,
        // One from a backup, or from an earlier Cluster of this name, gets its owner back.
        _ => None,
    };
    let live = match existing {
        Some(live) => live,
        None => context.send(&Write::Upsert(blank)).await?,
    };
    let old: FleetAgentStatus = serde_json::from_value(live["status"].clone()).unwrap_or_default();
    let new = findings.status(&old, &memory.unreported, now);
    if let Some(status) = json::merge_patch(&live["status"], &stored_form(&new)) {
        let metadata = json!({"resourceVersion": live.text("/metadata/resourceVersion")});
        context.send(&Write::PatchStatus(id, json!({"metadata": metadata, "status": status}))).await?;
    }

    let cluster = cluster.as_owner();
    for change in new.changes.iter().take(std::mem::take(&mut memory.unreported).len()).rev() {
        let (reason, prefix) =
            if change.repair { ("Repair", format!("{}: ", change.kind)) } else { (&*change.kind, String::new()) };
        context.announce(&cluster, Severity::Normal, reason, &(prefix + &report::summary(change))).await;
    }
    for (of_type, is_bad) in
        [(DEPLOYED, Urgency::of(findings.standing.reason()) == Urgency::Troubled), (HEALTHY, findings.is_unhealthy())]
    {
        let before = old.condition(of_type).map(|condition| &condition.reason);
        if let Some(condition) = new.condition(of_type).filter(|now| is_bad && before != Some(&now.reason)) {
            context.announce(&cluster, Severity::Warning, &condition.reason, &condition.message).await;
        }
    }
    Ok(())
}
