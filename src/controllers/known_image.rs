//! The last agent image whose manifest we knew, kept on Fleet's Lease so that it outlives a restart.

use k8s_openapi::api::coordination::v1::Lease;
use serde_json::json;

use super::context::{Context, Fleet};
use crate::{
    agent::unknown_version::{known_version, newest_known_image},
    api::{
        Key, Kind, ObjectExt, Verb, Write,
        fleet_agent::{Applied, StoredFleetAgent},
    },
    fleet::names,
    kubernetes::{Client, RequestError, Selector},
};

const ANNOTATION: &str = "fleet-agent-operator.io/last-known-image";
/// In place of an image, once an unknown Fleet has managed the agents. What they had before would be a downgrade.
const SUPERSEDED: &str = "superseded by Fleet";

fn lease(context: &Context) -> Key {
    context.fleet_key().sibling(names::FLEET_LEASE)
}

fn annotate(context: &Context, text: &str) -> Write {
    Write {
        id: Kind::Lease.id(&lease(context)),
        verb: Verb::Patch(json!({"metadata": {"annotations": {ANNOTATION: text}}})),
    }
}

async fn recorded(context: &Context) -> Result<String, RequestError> {
    let lease = context.client.get::<Lease>(&lease(context)).await?.unwrap_or_default();
    Ok(lease.annotation(ANNOTATION).unwrap_or_default().to_owned())
}

/// Keeps us from resuming with the old image whenever that Fleet restarts, and its Lease is free for a moment.
pub async fn supersede(context: &Context, client: &Client) -> Result<(), RequestError> {
    if recorded(context).await? != SUPERSEDED {
        client.send(&annotate(context, SUPERSEDED)).await?;
    }
    Ok(())
}

/// Records the ConfigMap's image, if we know its version.
pub async fn record(context: &Context, fleet: &Fleet<'_>) -> Result<(), RequestError> {
    let Some(image) = fleet.installation().image().ok().filter(|image| known_version(image).is_some()) else {
        return Ok(());
    };
    let mut known = context.known_image.lock().await;
    if known.as_ref().and_then(Option::as_ref) != Some(&*image) {
        context.client.send(&annotate(context, &image)).await?;
        *known = Some(Some(image.value));
    }
    Ok(())
}

/// Where nothing is recorded, as after a restore or an upgrade of the operator, the FleetAgents stand in.
pub async fn recall(context: &Context, fleet: &Fleet<'_>) -> Result<Option<String>, RequestError> {
    let mut known = context.known_image.lock().await;
    if let Some(known) = &*known {
        return Ok(known.clone());
    }
    match recorded(context).await? {
        image if image == SUPERSEDED => return Ok(known.insert(None).clone()),
        image if known_version(&image).is_some() => return Ok(known.insert(Some(image)).clone()),
        _ => {}
    }
    let applied = |report: StoredFleetAgent| {
        let Applied { image, mut sources, .. } = report.status.applied?;
        sources.retain(|setting, _| setting == "image" || setting == "fleetVersion");
        Some(Applied { image, sources, ..Applied::default() })
    };
    let agents = match context.client.list_all(Selector::default(), applied).await {
        Err(error) if error.is_unknown_kind() => Vec::new(),
        agents => agents?,
    };
    let current = fleet.installation().image().map(|image| image.value).unwrap_or_default();
    Ok(known.insert(newest_known_image(&agents, &current)).clone())
}
