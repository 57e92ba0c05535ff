//! Writes the findings: the Cluster's status, the FleetAgent, Events and gauges. Unchanged ones cost no request.

use jiff::Timestamp;
use serde_json::{Value, json};

use super::memory::Memory;
use crate::{
    agent::{
        report::{self, Findings, Standing, UP_TO_DATE, Urgency},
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

/// Stands in for a read of the FleetAgent when only the agent's health is news. It has just enough
/// for a patch of the conditions.
fn recalled(summary: &ReportSummary, revision: u64, findings: &Findings) -> Option<Value> {
    let stays_up_to_date = summary.deployed_reason() == UP_TO_DATE && findings.standing == Standing::UpToDate;
    (stays_up_to_date && has_settings(summary, findings)).then(|| {
        let status = FleetAgentStatus {
            conditions: summary.conditions_without_messages(),
            details: findings.details.clone().unwrap_or_default(),
            applied: findings.applied.clone(),
            ..FleetAgentStatus::default()
        };
        json!({"metadata": {"resourceVersion": revision.to_string()}, "status": stored_form(&status)})
    })
}

async fn read_or_create(context: &Context, cluster: &Cluster, is_known: bool) -> Result<Value, RequestError> {
    if is_known && let Some(live) = context.read(&Kind::FleetAgent.id(&cluster.key)).await? {
        return Ok(live);
    }
    let mut owner = objectset::owner_reference(&cluster.as_owner());
    owner["controller"] = true.into();
    let fields = json!({"metadata": {"ownerReferences": [owner]}, "spec": FleetAgentSpec {}});
    context.send(&Write::Upsert(Kind::FleetAgent.object(&cluster.key, fields))).await
}

pub async fn fleet_agent(
    context: &Context,
    cluster: &Cluster,
    findings: &Findings,
    memory: &mut Memory,
) -> Result<(), RequestError> {
    let (id, now) = (Kind::FleetAgent.id(&cluster.key), Timestamp::now());
    // The revision first: if the summary is newer, the write fails rather than lose anything.
    let revision = context.caches.reports.revision(&cluster.key);
    let summary = context.caches.reports.get(&cluster.key);
    let is_current = |summary: &ReportSummary| {
        summary.cluster_uid == cluster.uid
            && summary.conditions == fleet_agent::conditions_digest(&findings.conditions(now))
            && has_settings(summary, findings)
    };
    if memory.unreported.is_empty() && summary.as_deref().is_some_and(is_current) {
        return Ok(());
    }

    // One from a backup, or from an earlier Cluster of this name, gets its owner back.
    let summary = summary.filter(|summary| summary.cluster_uid == cluster.uid);
    let write = async |live: Value| {
        let old: FleetAgentStatus = serde_json::from_value(live["status"].clone()).unwrap_or_default();
        let new = findings.status(&old, &memory.unreported, now);
        if let Some(status) = json::merge_patch(&live["status"], &stored_form(&new)) {
            let metadata = json!({"resourceVersion": live.text("/metadata/resourceVersion")});
            context.send(&Write::PatchStatus(id.clone(), json!({"metadata": metadata, "status": status}))).await?;
        }
        Ok::<_, RequestError>((old, new))
    };
    let mut written = None;
    if let Some(live) = summary.as_ref().and_then(|summary| recalled(summary, revision, findings))
        && memory.unreported.is_empty()
    {
        // If the cache is behind, a read puts that right.
        written = Some(write(live).await).filter(|result| !result.as_ref().is_err_and(RequestError::is_stale_view));
    }
    let (old, new) = match written {
        Some(written) => written?,
        None => write(read_or_create(context, cluster, summary.is_some()).await?).await?,
    };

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

#[cfg(test)]
mod tests {
    use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;

    use super::*;
    use crate::{
        agent::{health::Health, plan::Wait},
        api::{
            RawObject,
            fleet_agent::{Applied, Change, Details},
        },
    };

    fn findings(standing: Standing, health: Health, image: &str) -> Findings {
        Findings {
            generation: 1,
            standing,
            health: Some(health),
            details: Some(Details { notes: vec!["a note".to_owned()], ..Details::default() }),
            is_underway: false,
            applied: Some(Applied { image: image.to_owned(), ..Applied::default() }),
        }
    }

    /// A report with a history, and its summary.
    fn reported(findings: &Findings) -> (Value, ReportSummary) {
        let then = Timestamp::UNIX_EPOCH;
        let change = Change { time: Time(then), kind: "Rollout".to_owned(), repair: false, reasons: Vec::new() };
        let status = stored_form(&findings.status(&FleetAgentStatus::default(), &[change], then));
        let live = json!({"metadata": {}, "status": status});
        let summary = ReportSummary::from_raw(&RawObject::from_value(&live).unwrap());
        (live, summary)
    }

    #[test]
    fn news_of_health_is_the_same_patch_without_a_read() {
        let all = [Health::Registering, Health::CheckingIn, Health::AgentSilent]
            .map(|health| findings(Standing::UpToDate, health, "a"));
        for (before, after) in all.iter().flat_map(|before| all.iter().map(move |after| (before, after))) {
            let (live, summary) = reported(before);
            let patched = |view: &Value| {
                let old = serde_json::from_value(view["status"].clone()).unwrap();
                let new = stored_form(&after.status(&old, &[], Timestamp::from_second(60).unwrap()));
                let mut stored = live["status"].clone();
                json::merge(&mut stored, &json::merge_patch(&view["status"], &new).unwrap_or(json!({})));
                stored
            };
            assert_eq!(patched(&recalled(&summary, 1, after).unwrap()), patched(&live));
        }
    }

    #[test]
    fn any_other_news_needs_a_read() {
        let with = |standing, image| findings(standing, Health::CheckingIn, image);
        let (settled, paused) = (with(Standing::UpToDate, "a"), with(Standing::Waiting(Wait::Paused), "a"));
        for (before, after) in [(&settled, &paused), (&paused, &settled), (&settled, &with(Standing::UpToDate, "b"))] {
            assert_eq!(recalled(&reported(before).1, 1, after), None);
        }
    }
}
