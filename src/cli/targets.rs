//! What the commands that change Clusters share.

use std::time::Duration;

use super::{
    connection,
    fleet_view::select,
    output::{self, Error},
};
use crate::{
    api::{
        Cluster, Key, Write,
        fleet_agent::{FleetAgentStatus, StoredFleetAgent},
    },
    kubernetes::Client,
};

pub const POLL: Duration = Duration::from_millis(500);

#[derive(clap::Args)]
#[group(skip)]
pub struct Arguments {
    #[command(flatten)]
    pub connection: connection::Arguments,
    /// The workspace of the Clusters [default: all]
    #[arg(short, long)]
    namespace: Option<String>,
    /// Say what would be done, and change nothing
    #[arg(long)]
    pub dry_run: bool,
}

/// Names or a selector, so that a command without either cannot reach the whole fleet.
#[derive(clap::Args)]
#[group(required = true, multiple = false)]
pub struct Selection {
    /// The Clusters, by name
    #[arg(value_name = "CLUSTER")]
    pub names: Vec<String>,
    /// The Clusters with these labels, such as env=prod
    #[arg(short = 'l', long, value_parser = clap::builder::NonEmptyStringValueParser::new())]
    pub selector: Option<String>,
    /// All Clusters, or all of the workspace
    #[arg(long)]
    pub all: bool,
}

impl Arguments {
    pub async fn client(&self) -> Result<Client, Error> {
        Ok(Client::management(self.connection.connect().await?.transport, None))
    }

    pub async fn clusters(
        &self,
        client: &Client,
        names: &[String],
        labels: Option<&str>,
    ) -> Result<Vec<Cluster>, Error> {
        let found =
            select(client, self.namespace.as_deref().unwrap_or_default(), names, labels.unwrap_or_default()).await?;
        if found.is_empty() { Err("no Cluster matches. `status` lists them.".into()) } else { Ok(found) }
    }

    pub fn suffix(&self) -> &'static str {
        if self.dry_run { " (dry run)" } else { "" }
    }
}

pub async fn read(client: &Client, key: &Key) -> Result<Cluster, Error> {
    client.get(key).await?.ok_or_else(|| format!("Cluster {key} has been deleted").into())
}

pub async fn report(client: &Client, key: &Key) -> Result<FleetAgentStatus, Error> {
    Ok(client.get::<StoredFleetAgent>(key).await?.map(|stored| stored.status).unwrap_or_default())
}

/// Sends the write that `change` makes of the Cluster. Agents write to it too, so a conflict is tried again.
pub async fn update(
    client: &Client,
    key: &Key,
    is_dry_run: bool,
    change: impl Fn(&Cluster) -> Write,
) -> Result<(), Error> {
    let mut tries = 0..8;
    loop {
        let write = change(&read(client, key).await?);
        match if is_dry_run { client.dry_run(&write).await } else { client.send(&write).await } {
            Err(error) if error.is_stale_view() && tries.next().is_some() => {}
            result => return Ok(result.map(drop)?),
        }
    }
}

/// Prints the outcome for one Cluster. Returns whether it is a good one.
pub fn show(key: &Key, outcome: Result<String, Error>) -> bool {
    match &outcome {
        Ok(text) => output::line(output::Tone::Plain, &format!("{key}: {text}")),
        Err(error) => output::note(&format!("error: Cluster {key}: {error}")),
    }
    outcome.is_ok()
}
