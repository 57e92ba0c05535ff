//! `revoke`: annotates a Cluster as revoked, and waits until its agent has no credential.

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use serde_json::json;

use super::{flags::positive_duration, output::Error, status::state_of, targets};
use crate::{
    api::{Cluster, ObjectExt, Token, cluster::REVOKED_ANNOTATION, swap::MOVE_TO_ANNOTATION},
    kubernetes::Client,
};

const ELSEWHERE: &str = "But `move` may have given it a credential of another management cluster. Revoke it there too.";

#[derive(clap::Args)]
pub struct Arguments {
    /// The Clusters, by name
    #[arg(value_name = "CLUSTER", required = true)]
    names: Vec<String>,
    /// How long to wait for the operator
    #[arg(long, default_value = "1m", value_parser = positive_duration, value_name = "DURATION")]
    timeout: Duration,
    #[command(flatten)]
    common: targets::Arguments,
}

pub async fn run(Arguments { names, timeout, common }: Arguments) -> Result<ExitCode, Error> {
    let (client, started) = (common.client().await?, Instant::now());
    let (mut annotated, mut is_well) = (Vec::new(), true);
    // All are annotated before any is waited for.
    for cluster in common.clusters(&client, &names, None).await? {
        let annotate = |cluster: &Cluster| cluster.annotate(json!({REVOKED_ANNOTATION: "true"}));
        let sent = match cluster.is_managed_by_another() {
            true => Err("another manager has it, by the label fleet.cattle.io/cluster-management".into()),
            false => targets::update(&client, &cluster.key, common.dry_run, annotate).await,
        };
        match sent {
            Ok(()) => annotated.push(cluster),
            Err(error) => is_well &= targets::show(&cluster.key, Err(error)),
        }
    }
    for cluster in annotated {
        let outcome = match common.dry_run {
            true => Ok(String::new()),
            false => wait(&client, &cluster, timeout.saturating_sub(started.elapsed())).await,
        };
        let advice = about_its_token(&client, &cluster).await;
        let outcome = outcome.map(|message| format!("revoked{}. {message}{advice}", common.suffix()));
        let outcome = outcome.and_then(|text| match cluster.annotation(MOVE_TO_ANNOTATION) {
            Some(_) => Err(format!("{text} {ELSEWHERE}").into()),
            None => Ok(text),
        });
        is_well &= targets::show(&cluster.key, outcome);
    }
    Ok(if is_well { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

async fn wait(client: &Client, cluster: &Cluster, timeout: Duration) -> Result<String, Error> {
    let started = Instant::now();
    loop {
        let report = targets::report(client, &cluster.key).await?;
        match state_of(&report) {
            ("Revoked" | "Moved", message) => return Ok(format!("{message} ")),
            (state, message) if started.elapsed() > timeout => {
                let fault = "it is annotated, but its credential may still work. Check that the operator runs";
                return Err(format!("{fault}, and does not only observe. Its state is {state}: {message}").into());
            }
            _ => tokio::time::sleep(targets::POLL).await,
        }
    }
}

async fn about_its_token(client: &Client, cluster: &Cluster) -> String {
    let Some(name) = cluster.registered_token().filter(|name| !name.is_empty()) else { return String::new() };
    match client.get::<Token>(&cluster.key.sibling(name)).await {
        Ok(None) => String::new(),
        _ => format!(
            "The site also has ClusterRegistrationToken {name}, which can register new Clusters until you delete it."
        ),
    }
}
