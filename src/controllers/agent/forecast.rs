//! The controller's own reading and planning, for commands that only want to know the outcome.

use jiff::Timestamp;
use serde::Serialize;

use super::{dry_runs, inputs::Inputs, lifecycle, link::Link, memory::Memory, survey::Survey};
use crate::{
    agent::{
        describe::Described,
        hand_back,
        plan::{ChangeKind, Plan, Target},
        report,
    },
    api::{Key, Kind, agent_policy::NAME, cluster::Cluster, fleet_agent::ChangeReason},
    controllers::{Context, bootstrap, context::Failure},
    runtime::queue::Slot,
};

#[derive(Default, Serialize)]
pub struct Forecast {
    pub namespace: String,
    pub name: String,
    /// A kind of change, or `Error`.
    pub change: &'static str,
    pub reasons: Vec<ChangeReason>,
    pub writes: Vec<PlannedWrite>,
    /// Why the change would not be complete at once.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub waits: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

#[derive(Serialize)]
pub struct PlannedWrite {
    /// `management` or `downstream`.
    pub cluster: &'static str,
    pub verb: &'static str,
    pub kind: &'static str,
    pub name: String,
}

impl Forecast {
    pub fn is_quiet(&self) -> bool {
        self.change == ChangeKind::None.name() && self.waits.is_none()
    }

    fn new(key: &Key, outcome: Result<(Plan, Vec<Described>), Failure>) -> Self {
        let named = Self { namespace: key.namespace().to_owned(), name: key.name().to_owned(), ..Self::default() };
        let (plan, described) = match outcome {
            Ok(outcome) => outcome,
            Err(failure) => return Self { change: "Error", error: Some(failure.to_string()), ..named },
        };
        let writes = plan.steps.iter().chain(&plan.held_steps).map(|step| PlannedWrite {
            cluster: if step.target == Target::Management { "management" } else { "downstream" },
            verb: step.write.verb(),
            kind: step.write.id().kind.name(),
            name: step.write.id().key.to_string(),
        });
        Self {
            change: plan.kind().name(),
            reasons: report::change(&plan, &described, Timestamp::now()).reasons,
            writes: writes.collect(),
            waits: plan.wait.as_ref().map(report::wait_message),
            ..named
        }
    }
}

fn managed(context: &Context, key: &Key) -> Option<std::sync::Arc<Cluster>> {
    context
        .caches
        .clusters
        .get(key)
        .filter(|cluster| !cluster.is_skipped() && !bootstrap::has_disabled_agent(context, key))
}

pub async fn change(context: &Context, key: &Key) -> Forecast {
    let outcome = async {
        if let Some(cluster) = context.caches.clusters.get(key).filter(|_| managed(context, key).is_none()) {
            return Ok((
                lifecycle::plan_without_agent(context, &cluster, &mut Memory::default(), &mut Slot::unlimited())
                    .await?
                    .0,
                Vec::new(),
            ));
        }
        let Some(cluster) = managed(context, key) else { return Ok(Default::default()) };
        let (memory, slot) = (&mut Memory::default(), &mut Slot::unlimited());
        lifecycle::check_client_id(context, &cluster, memory)?;
        let mut inputs = Inputs::gather(context, &cluster, memory).await?;
        let mut link = Link::open(&mut inputs, slot).await?;
        let (_, plan) = Survey::take(&mut inputs, link.as_mut(), memory, slot).await?;
        // The others cannot be tried before something has been written.
        if let Some(link) = link.filter(|_| plan.rehearsal.after_steps == 0) {
            dry_runs::send(context, &cluster, &plan, &link, slot).await?;
        }
        match inputs.settings.unknown_version.filter(|_| plan.steps.is_empty()) {
            Some(problem) => Err(problem.into()),
            None => Ok((plan, inputs.described)),
        }
    };
    Forecast::new(key, outcome.await)
}

pub async fn hand_back(context: &Context, key: &Key) -> Forecast {
    let outcome = async {
        let Some(cluster) = managed(context, key) else { return Ok(Default::default()) };
        let inputs = Inputs::gather(context, &cluster, &mut Memory::default()).await?;
        let bundle =
            context.read(&Kind::Bundle.id(&cluster.bundle())).await?.map(crate::agent::bundle::LiveBundle::new);
        Ok((hand_back::plan(inputs.fleet.installation(), &cluster, &inputs.settings, bundle.as_ref())?, Vec::new()))
    };
    Forecast::new(key, outcome.await)
}

/// One Cluster's settings, reading only the objects that they come from.
pub async fn settings(context: &Context, key: &Key) -> Result<Vec<Described>, Failure> {
    let Some(cluster) = context.caches.clusters.get(key) else { return Ok(Vec::new()) };
    for kind in [Kind::ConfigMap, Kind::Deployment] {
        context.read(&kind.id(&context.fleet_key())).await?;
    }
    context.read(&Kind::FleetAgent.id(key)).await?;
    for policy in [key.sibling(NAME), context.fleet_key().sibling(NAME)] {
        context.read(&Kind::AgentPolicy.id(&policy)).await?;
    }
    let pull_secrets = context.fleet()?.config.image_pull_secrets.clone();
    for secret in cluster
        .kubeconfig_secret
        .iter()
        .cloned()
        .chain(pull_secrets.iter().map(|name| context.fleet_key().sibling(name)))
    {
        context.read(&Kind::Secret.id(&secret)).await?;
    }
    Ok(Inputs::gather(context, &cluster, &mut Memory::default()).await?.described)
}
