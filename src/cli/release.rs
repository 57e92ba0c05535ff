//! `release`: frees Fleet's Lease, so that its own agent management resumes.

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use super::{Error, connection, fleet_view::list_all, positive_duration};
use crate::{
    api::{Kind, cluster::set_finalizer},
    fleet::names,
    problem::printable,
    runtime::{
        client::Selector,
        leadership::{FENCE, fence_lease, own_lease},
    },
};

#[derive(clap::Args)]
pub struct Arguments {
    /// Fleet's system namespace
    #[arg(short, long, env = "NAMESPACE", default_value = names::DEFAULT_SYSTEM_NAMESPACE)]
    namespace: String,
    #[command(flatten)]
    connection: connection::Arguments,
    /// How long to wait for the operator to stop
    #[arg(long, default_value = "2m", value_parser = positive_duration, value_name = "DURATION")]
    timeout: Duration,
}

pub async fn run(arguments: Arguments) -> Result<ExitCode, Error> {
    let client = arguments.connection.connect().await?.client;
    let (namespace, started) = (&arguments.namespace, Instant::now());
    // Releasing under a running operator would give the agents two managers.
    let mut own = own_lease(&client, namespace, Duration::ZERO);
    own.refresh().await?;
    if own.rival().is_some() {
        eprintln!("Waiting for the operator to stop...");
    }
    while let Some(leader) = own.rival() {
        if started.elapsed() > arguments.timeout {
            return Err(format!("the operator still runs as {}. Stop it first.", printable(leader, 200)).into());
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
        own.refresh().await?;
    }
    // With nobody to act on them, our finalizers would keep deleted Clusters for ever.
    for mut cluster in list_all(&client, Kind::Cluster, Selector::default()).await? {
        while let Some(write) = set_finalizer(&cluster, false) {
            match client.send(&write).await {
                Err(error) if !error.is_conflict() && !error.is_not_found() => return Err(error.into()),
                _ => cluster = client.get(&write.id()).await?.unwrap_or_default(),
            }
        }
    }
    match fence_lease(&client, namespace, Duration::ZERO).release().await? {
        true => println!("Released Lease {namespace}/{FENCE}. Fleet's agent management resumes within seconds."),
        false => println!("The operator does not hold Lease {namespace}/{FENCE}, so there is nothing to release."),
    }
    Ok(ExitCode::SUCCESS)
}
