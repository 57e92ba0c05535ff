//! `rotate`: raises `spec.redeployAgentGeneration`, for which the operator gives an agent a new credential.

use std::process::ExitCode;

use serde_json::json;

use super::{
    output::Error,
    targets::{self, Selection},
};
use crate::{
    api::{Cluster, ObjectExt, Write},
    kubernetes::Client,
};

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    selection: Selection,
    #[command(flatten)]
    common: targets::Arguments,
}

pub async fn run(Arguments { selection, common }: Arguments) -> Result<ExitCode, Error> {
    let (client, mut is_well) = (common.client().await?, true);
    for cluster in common.clusters(&client, &selection.names, selection.selector.as_deref()).await? {
        let outcome = rotate(&client, &cluster, common.dry_run).await;
        is_well &= targets::show(&cluster.key, outcome.map(|()| format!("rotation requested{}", common.suffix())));
    }
    Ok(if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn rotate(client: &Client, cluster: &Cluster, is_dry_run: bool) -> Result<(), Error> {
    check_swappable(client, cluster).await?;
    let raise = |cluster: &Cluster| {
        let generation = cluster.spec().ok().and_then(|spec| spec.redeploy_agent_generation).unwrap_or_default();
        let patch = json!({"spec": {"redeployAgentGeneration": generation.wrapping_add(1)}});
        Write::patch(cluster.reference(), patch).at(cluster.revision())
    };
    targets::update(client, &cluster.key, is_dry_run, raise).await
}

/// Fails if the operator would not give the agent a new credential.
pub async fn check_swappable(client: &Client, cluster: &Cluster) -> Result<(), Error> {
    let obstacle = targets::report(client, &cluster.key).await?.credential.and_then(|it| it.cannot_swap);
    let fault = match obstacle {
        _ if cluster.is_shut_out() => "it is revoked or has moved away, so its agent cannot be reached.".to_owned(),
        _ if cluster.is_skipped() => "it is being deleted, or has another manager.".to_owned(),
        _ if cluster.is_imported() => return Ok(()),
        Some(obstacle) => obstacle.message,
        // The first generation that the operator sees counts as served.
        None if cluster.credential_record().is_none() => {
            "the operator has not seen its agent check in. Check that both run, and try again.".to_owned()
        }
        None => return Ok(()),
    };
    Err(fault.into())
}
