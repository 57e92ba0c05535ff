//! `move`: takes agents to another management cluster.
//!
//! Only the first cluster can reach a self-registered agent, and only the second sees it arrive. This command carries
//! the news between the two. All that it knows is in their objects, so it can be run again at any point.

mod departure;
mod target;

use std::{
    process::ExitCode,
    time::{Duration, Instant},
};

use futures::{StreamExt as _, stream};
use serde_json::json;

use self::target::Target;
use super::{
    flags::positive_duration,
    output::{self, Error},
    rotate::check_swappable,
    status::state_of,
    targets::{self, Selection},
};
use crate::{
    agent::rancher,
    api::{
        Cluster, ObjectExt,
        cluster::HOLD_ANNOTATION,
        fleet_agent::READY,
        swap::{ARRIVED, MOVE_PROGRESS_ANNOTATION, MOVE_TO_ANNOTATION},
    },
    fleet::names,
    kubernetes::Client,
};

const AT_ONCE: usize = 10;

#[derive(clap::Args)]
pub struct Arguments {
    #[command(flatten)]
    selection: Selection,
    /// The kubeconfig's context of the other management cluster
    #[arg(long, value_name = "NAME")]
    to_context: String,
    /// How long to wait for each agent. A move that has begun goes on, and the command can be run again
    #[arg(long, default_value = "30m", value_parser = positive_duration, value_name = "DURATION")]
    timeout: Duration,
    /// Fleet's system namespace, on both clusters
    #[arg(long, default_value = names::DEFAULT_SYSTEM_NAMESPACE, value_name = "NAMESPACE")]
    system_namespace: String,
    #[command(flatten)]
    common: targets::Arguments,
}

/// One agent's move.
struct Journey<'a> {
    source: &'a Client,
    target: &'a Target,
    cluster: Cluster,
    timeout: Duration,
    started: Instant,
    /// What was last printed of its progress.
    said: String,
}

pub async fn run(
    Arguments { selection, to_context, timeout, system_namespace, common }: Arguments,
) -> Result<ExitCode, Error> {
    let source = &common.client().await?;
    let target = &Target::connect(&common.connection, &to_context, &system_namespace, source).await?;
    let mut clusters = common.clusters(source, &selection.names, selection.selector.as_deref()).await?.into_iter();
    let travel = async |cluster: Cluster| {
        let mut journey = Journey { source, target, cluster, timeout, started: Instant::now(), said: String::new() };
        let outcome = journey.run(common.dry_run).await;
        targets::show(&journey.cluster.key, outcome)
    };
    // What goes wrong for one is likely to for all, so the first that has yet to move goes alone.
    for cluster in clusters.by_ref().take(if common.dry_run { 0 } else { usize::MAX }) {
        let is_a_trial = !cluster.has_left();
        if !travel(cluster).await {
            return Ok(ExitCode::FAILURE);
        } else if is_a_trial {
            break;
        }
    }
    let outcomes: Vec<bool> = stream::iter(clusters).map(&travel).buffer_unordered(AT_ONCE).collect().await;
    Ok(if outcomes.contains(&false) { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

impl Journey<'_> {
    async fn run(&mut self, is_dry_run: bool) -> Result<String, Error> {
        let done = "moved. Its Cluster on the first management cluster can be deleted.";
        if self.cluster.has_left() {
            self.target.existing(&self.cluster).await?.ok_or("it has moved to yet another management cluster")?;
            if !is_dry_run {
                self.tidy_up(false).await?;
            }
            return Ok(done.to_owned());
        }
        if self.is_underway() && !is_dry_run {
            return self.depart().await.map(|()| done.to_owned());
        }
        check_swappable(self.source, &self.cluster).await?;
        // The other operator would restart it at once.
        if self.cluster.is_imported() && self.cluster.is_held() {
            return Err(format!("its restarts are held. Remove the annotation {HOLD_ANNOTATION} first.").into());
        }
        if rancher::is_ranchers(&self.cluster) || self.cluster.name() == names::LOCAL_CLUSTER {
            return Err("it is the local Cluster, or Rancher manages it, so its agent belongs here.".into());
        }
        let is_exact = self.target.foresee(self.source, &self.cluster).await?;
        if is_dry_run {
            let caveat = " That is judged from the Bundles there, and is checked again once the Cluster is.";
            return Ok(format!(
                "would be moved, and keep every workload (dry run).{}",
                if is_exact { "" } else { caveat }
            ));
        }
        self.target.receive(self.source, &self.cluster).await?;
        if self.cluster.is_imported() {
            self.hand_over_kubeconfig().await?
        } else {
            self.depart().await?
        }
        Ok(done.to_owned())
    }

    /// The other operator takes an imported agent as it would after `kubectl apply`.
    async fn hand_over_kubeconfig(&mut self) -> Result<(), Error> {
        let generation = self.target.import(self.source, &self.cluster).await?;
        loop {
            let report = targets::report(&self.target.client, &self.cluster.key).await?;
            let (state, message) = state_of(&report);
            if state == READY && report.observed_generation >= generation {
                self.target.copy_opt_out(&self.cluster).await?;
                return self.annotate(json!({MOVE_TO_ANNOTATION: "imported", MOVE_PROGRESS_ANNOTATION: ARRIVED})).await;
            }
            self.pause(message).await?;
        }
    }

    async fn annotate(&mut self, annotations: serde_json::Value) -> Result<(), Error> {
        targets::update(self.source, &self.cluster.key, false, |cluster| cluster.annotate(annotations.clone())).await?;
        self.cluster = targets::read(self.source, &self.cluster.key).await?;
        Ok(())
    }

    /// Between two looks. It prints what is new, and fails once the time is up.
    async fn pause(&mut self, progress: &str) -> Result<(), Error> {
        if self.started.elapsed() > self.timeout {
            return Err(format!("the time is up. Run the command again to go on. {progress}").into());
        }
        if self.said != progress {
            output::note(&format!("{}: {progress}", self.cluster.key));
            progress.clone_into(&mut self.said);
        }
        tokio::time::sleep(targets::POLL).await;
        Ok(())
    }
}
