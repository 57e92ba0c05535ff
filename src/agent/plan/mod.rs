//! Desired against observed: the smallest change that suffices, its reasons, and its writes in a safe order.
//!
//! A plan is a function of live objects only. So after a crash the next plan is the rest of this one.

mod holds;
mod identity;
mod leftovers;
mod moves;
mod recreation;
mod rehearsal;
mod rollout;
mod support;

use jiff::Timestamp;
use serde_json::Value;

use self::{holds::Exposure, moves::Journey};
pub use self::{
    holds::Hold,
    leftovers::removal,
    moves::{endpoint_digest, may_roll_back},
    rehearsal::{DryRun, Rehearsal},
    support::priority_class_is_contested,
};
use super::{
    admitted,
    bundle::{self, LiveBundle},
    compare::workload,
    health::{self, Sighting},
    observed::{LiveAgent, Observed, is_ready},
    render::{self, TokenValues},
    settings::Settings,
    unknown_version::known_version,
};
use crate::{
    api::{Kind, ObjectId, Write, bundle::BundleDeployment},
    digest::Digest,
    fleet::{names, objectset, version::Feature},
    json::JsonExt,
};

/// In rising order of disruption. The names are public.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, strum::IntoStaticStr)]
pub enum ChangeKind {
    #[default]
    None,
    /// Objects around the agent change, and its pod stays.
    Update,
    /// The pod is replaced so that it reads its settings again.
    Restart,
    /// The pod template changes.
    Rollout,
    /// The agent gets a new credential.
    Reregister,
}

impl ChangeKind {
    pub fn name(self) -> &'static str {
        self.into()
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reason {
    pub kind: ChangeKind,
    /// A setting or a part of the agent. The set is fixed, so it can label a metric.
    pub field: &'static str,
    pub detail: String,
}

/// The reason of a first installation.
pub const NOT_INSTALLED: &str = "agent";
/// The reason for removing what an earlier change left behind.
pub const LEFTOVERS: &str = "leftovers";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Target {
    Downstream,
    Management,
}

#[derive(Clone, Debug)]
pub struct Step {
    pub target: Target,
    pub write: Write,
}

/// Why a change is not complete when the plan's steps are done.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wait {
    /// The agent applies its own Bundle. If it has not by then, we do.
    AgentApplying { until: Timestamp },
    /// Fleet has not yet passed the Bundle on, so the agent would undo a direct change.
    Delivery,
    /// `spec.paused` or a Schedule freezes the Cluster's BundleDeployments.
    Paused,
    /// Kubernetes is about to finish something, such as stopping the agent in its old namespace.
    Kubernetes,
    /// The agent is trying a new management endpoint. If it has not arrived by then, it goes back.
    Moving { until: Timestamp },
    /// It did not arrive, and has its old credential again.
    RolledBack,
    /// It did not arrive, and its old credential no longer works.
    Stranded,
    /// The change has not begun.
    Held(Hold),
}

#[derive(Clone, Debug, Default)]
pub struct Plan {
    pub reasons: Vec<Reason>,
    /// A dry run that must pass before any step. Its result is [`Situation::admitted`].
    pub workload_dry_run: Option<Write>,
    pub steps: Vec<Step>,
    pub rehearsal: Rehearsal,
    /// The steps take a credential that works out of use.
    pub gives_up_credential: bool,
    /// After the steps the agent has been redeployed for its generation, whatever else still waits.
    pub serves_generation: bool,
    /// The objects that the steps write, as we want them.
    pub wanted: Vec<Value>,
    /// The workload's [`admitted::digest`], if the dry run shows that only the cluster's admission makes it differ.
    pub admitted: Option<Digest>,
    /// What the steps would be but for a hold.
    pub held_steps: Vec<Step>,
    /// It puts back what the agent had.
    pub is_repair: bool,
    /// It follows a new management endpoint that the whole fleet shares.
    pub is_shared_move: bool,
    /// The steps are only an outline until [`Situation::token`] is given.
    pub needs_token: bool,
    pub wait: Option<Wait>,
    /// Something will be removed once the agent has checked in.
    pub has_leftovers: bool,
    /// How the agent will stand after the steps.
    pub sighting: Sighting,
    pub notes: Vec<String>,
}

impl Plan {
    pub fn kind(&self) -> ChangeKind {
        self.reasons.iter().map(|reason| reason.kind).max().unwrap_or_default()
    }

    /// The digest to remember, if the cluster has stored one of the steps' objects other than we wanted it.
    pub fn admitted_as(&self, stored: &Value) -> Option<Digest> {
        let wanted = self.wanted.iter().find(|it| it["kind"] == stored["kind"] && it.name() == stored.name())?;
        admitted::digest(wanted, stored)
    }

    pub fn to_remove(bundle: Option<Write>, downstream: Vec<Write>) -> Self {
        let mut plan = Self::default();
        if !downstream.is_empty() {
            plan.because(ChangeKind::Update, NOT_INSTALLED, "it is to be removed");
        } else if bundle.is_some() {
            plan.because(ChangeKind::Update, "bundle", "it is no longer wanted");
        }
        plan.send(Target::Management, bundle);
        plan.downstream(downstream);
        plan
    }

    fn because(&mut self, kind: ChangeKind, field: &'static str, detail: impl Into<String>) {
        self.reasons.push(Reason { kind, field, detail: detail.into() });
    }

    fn has(&self, kind: ChangeKind) -> bool {
        self.reasons.iter().any(|reason| reason.kind == kind)
    }

    pub fn hold(&mut self, hold: Hold) {
        self.held_steps = std::mem::take(&mut self.steps);
        (self.rehearsal, self.gives_up_credential, self.serves_generation) = Default::default();
        (self.wait, self.needs_token, self.has_leftovers) = (Some(Wait::Held(hold)), false, false);
    }

    fn sort_reasons(&mut self) {
        self.reasons.sort_by_key(|reason| std::cmp::Reverse(reason.kind));
        self.reasons.dedup();
    }

    fn send(&mut self, target: Target, writes: impl IntoIterator<Item = Write>) {
        self.steps.extend(writes.into_iter().map(|write| Step { target, write }));
    }

    fn downstream(&mut self, writes: impl IntoIterator<Item = Write>) {
        self.send(Target::Downstream, writes);
    }
}

#[derive(Clone, Copy)]
pub struct Situation<'a> {
    pub settings: &'a Settings,
    pub cluster_uid: &'a str,
    pub now: Timestamp,
    /// `None` if we cannot see the cluster. Then the plan concerns the Bundle alone.
    pub live: Option<&'a Observed>,
    /// The Cluster's status.
    pub status: &'a Value,
    pub is_paused: bool,
    pub is_silent: bool,
    /// The first that applies to the change holds it.
    pub holds: &'a [Hold],
    /// The agent is known to have had these very settings, so any difference is damage.
    pub is_settled: bool,
    /// How long an agent has to come back on a new management endpoint.
    pub move_deadline: std::time::Duration,
    /// The credential that was set aside is known not to work any more.
    pub is_previous_dead: bool,
    /// The UID of the Cluster's namespace, which owns the Bundle. `None` with `manageAgent: false`.
    pub bundle_owner: Option<&'a str>,
    pub bundle: Option<&'a LiveBundle>,
    pub bundle_deployment: Option<&'a BundleDeployment>,
    /// The Secrets to copy, in the order of [`Settings::copied_pull_secrets`].
    pub pull_secrets: &'a [Value],
    /// The management cluster no longer accepts the agent's credential.
    pub is_credential_revoked: bool,
    /// The agent answers to the management cluster at this URL, and we are to take it.
    pub taken_from: Option<&'a str>,
    /// The bootstrap Secret does not hold the Cluster's current import token, or that is refused.
    pub is_bootstrap_stale: bool,
    pub token: Option<&'a TokenValues>,
    /// The workload as the cluster would store it, after its admission webhooks.
    pub admitted: Option<&'a Value>,
    /// Each [`admitted::digest`] that earlier dry runs and writes have shown.
    pub admitted_before: &'a [String],
}

impl Situation<'_> {
    fn is_frozen(&self) -> bool {
        self.is_paused || self.bundle_deployment.is_some_and(|deployment| deployment.is_frozen)
    }
}

pub fn plan(situation: Situation) -> Plan {
    let objects = bundle::objects(situation.settings, workload_kind(&situation), situation.bundle);
    let mut plan = Plan::default();
    match situation.live {
        Some(live) => {
            let agent = live.agent(&situation.settings.namespace);
            let journey = moves::journey(&situation, agent);
            let is_back = matches!(journey, Journey::Returning | Journey::Returned);
            let old = is_back.then(|| moves::rolled_back(&situation, agent)).flatten();
            let situation = Situation { settings: old.as_ref().unwrap_or(situation.settings), ..situation };
            Comparison { situation, live, agent, objects: &objects, journey }.plan(&mut plan);
        }
        None => plan_bundle_alone(&situation, &objects, &mut plan),
    }
    plan
}

/// A Deployment, unless an agent of a version that came as a StatefulSet already is one.
fn workload_kind(situation: &Situation) -> Kind {
    let settings = situation.settings;
    if !settings.version.has(Feature::SplitContainers) {
        return Kind::Deployment;
    }
    let live = situation.live.and_then(|live| {
        let agents = std::iter::once(live.agent(&settings.namespace)).chain(live.formers());
        agents.flat_map(|agent| agent.workloads()).next()
    });
    let existing = live.or(situation.bundle.and_then(LiveBundle::workload));
    existing.map_or_else(|| render::first_workload_kind(settings), |existing| ObjectId::of(existing).kind)
}

fn bundle_write(situation: &Situation, objects: &[Value]) -> Option<Write> {
    let wanted = bundle::render(situation.settings, objects, situation.bundle_owner?);
    match situation.bundle {
        Some(live) if live.object.is_deleting() || bundle::is_equivalent(&wanted, objects, live) => None,
        live => bundle::write(&wanted, live, situation.now),
    }
}

fn plan_bundle_alone(situation: &Situation, objects: &[Value], plan: &mut Plan) {
    let write = bundle_write(situation, objects);
    plan.sighting.is_proven = situation.bundle_deployment.is_none_or(|deployment| {
        let has_it = situation.bundle.is_some_and(|bundle| *deployment.manifest_id == bundle.manifest_id());
        write.is_none() && has_it && !situation.is_frozen()
    });
    let Some(write) = write else { return };
    let wanted = objects.iter().find(|object| bundle::is_workload(object));
    if let Some((wanted, bundled)) = wanted.zip(situation.bundle.and_then(LiveBundle::workload)) {
        rollout::explain(&workload::differences(wanted, bundled), wanted, bundled, plan);
    }
    explain_bundle(situation, &write, plan);
    plan.sort_reasons();
    plan.send(Target::Management, [write]);
    plan.hold_if_need_be(
        situation.holds,
        Exposure {
            would_restart: plan.has(ChangeKind::Rollout),
            is_working: !situation.is_silent,
            is_frozen: situation.is_frozen(),
            ..Exposure::default()
        },
    );
}

/// The Bundle is a reason of its own only when no other difference accounts for it.
fn explain_bundle(situation: &Situation, write: &Write, plan: &mut Plan) {
    if plan.reasons.is_empty() {
        let state = if situation.bundle.is_some() { "differs" } else { "is missing" };
        plan.because(ChangeKind::Update, "bundle", format!("{} {state}", write.id()));
    }
}

/// A situation in which we can see the cluster.
struct Comparison<'a> {
    situation: Situation<'a>,
    live: &'a Observed,
    /// The objects in the namespace where the agent should be.
    agent: LiveAgent<'a>,
    /// What the Bundle should hold.
    objects: &'a [Value],
    journey: Journey,
}

impl Comparison<'_> {
    fn plan(&self, plan: &mut Plan) {
        plan.sighting = Sighting {
            is_unreachable: false,
            pod_trouble: health::pod_trouble(self.agent),
            is_starting: !self.agent.pods().all(is_ready),
            is_registering: !self.has_checked_in(),
            is_proven: self.is_proven(),
        };
        if self.is_moving() && self.situation.is_frozen() {
            self.explain_identity(plan);
            plan.wait = Some(Wait::Paused);
            return;
        }
        // Decide first: the ConfigMap is written early, and must record a restart before it begins.
        let support = self.support(plan);
        self.explain_identity(plan);
        let bundle = bundle_write(&self.situation, self.objects);
        let rollout = self.rollout(bundle.is_some(), plan);
        let exposure = self.exposure(bundle.is_some(), plan);

        self.mark_former_namespaces(plan);
        if self.namespace().is_none() {
            plan.downstream([Write::Upsert(self.marked(render::namespace(self.settings())))]);
        }
        let is_recreating = self.begin_recreation(plan);
        let state = self.write_config_map(plan);
        plan.serves_generation = state.generation == Some(*self.settings().redeploy_generation);
        plan.downstream(support.writes);
        self.reregister(plan);
        self.roll_back(plan);
        if self.is_moving() {
            self.rehearse_move(bundle.as_ref(), plan);
        }
        let is_alone = self.stop_former_agents(plan);
        if let Some(write) = bundle.filter(|_| is_alone) {
            explain_bundle(&self.situation, &write, plan);
            plan.send(Target::Management, [write]);
        }
        if is_alone {
            self.roll_out(&rollout, plan);
            plan.downstream(support.removals);
        }
        self.restart_pods(&state, &rollout, plan);
        self.remove_leftovers(&state, plan);
        if !self.is_moving() {
            self.rehearse_change(rollout.with_new_pods.as_ref(), plan);
        }
        self.continue_recreation(is_recreating, plan);

        // In a new place everything is missing, which is no news.
        let is_a_new_place = |reason: &Reason| matches!(reason.field, NOT_INSTALLED | "namespace");
        if plan.reasons.iter().any(is_a_new_place) {
            plan.reasons.retain(is_a_new_place);
        }
        plan.sort_reasons();
        plan.is_repair =
            self.journey == Journey::None && plan.repairs(self.situation.is_settled && !self.has_next_fleet());
        plan.is_shared_move = self.is_shared_move(plan);
        plan.hold_if_need_be(self.situation.holds, exposure);
        if matches!(plan.wait, Some(Wait::Held(_))) || !plan.held_steps.is_empty() {
            return;
        }
        plan.sighting.is_proven &= plan.kind() < ChangeKind::Restart;
        if plan.kind() >= ChangeKind::Restart && plan.wait.is_none() {
            plan.sighting.pod_trouble = None;
            plan.sighting.is_starting = true;
        }
        plan.sighting.is_registering |= plan.has(ChangeKind::Reregister);
        plan.wait = plan.wait.or(self.wait_for_move(&state, plan));
    }

    fn exposure(&self, is_bundle_changing: bool, plan: &Plan) -> Exposure {
        let Situation { is_settled, bundle_owner, status, .. } = self.situation;
        // Once the Bundle has a change, the agent applies it whatever we hold.
        let is_rollout_ours = is_bundle_changing || is_settled || bundle_owner.is_none();
        let would_restart = plan.has(ChangeKind::Reregister)
            || plan.has(ChangeKind::Restart)
            || (plan.has(ChangeKind::Rollout) && is_rollout_ours);
        let current = self.current();
        let is_working = current.credential().is_some() && current.pods().any(is_ready) && !self.situation.is_silent;
        let has_begun = self.owes_restart()
            || matches!(self.journey, Journey::Trying { .. } | Journey::Returning)
            || (self.is_moving() && !current.is_running());
        Exposure {
            would_restart: would_restart && !has_begun && current.credential().is_some(),
            is_working,
            is_damaged: !status["agentDeployedGeneration"].is_null()
                && !self.is_moving()
                && plan.restores_a_vital_part(),
            has_begun,
            is_frozen: self.situation.is_frozen(),
        }
    }

    fn is_proven(&self) -> bool {
        let is_rolled_out = |live: &Value| {
            let wanted = workload::replicas(live);
            live.at("/status/observedGeneration") == live.at("/metadata/generation")
                && *live.at("/status/updatedReplicas") == wanted
                && self.agent.pods().count() as i64 == wanted
        };
        let newest = self.agent.pods().map(|pod| pod.time("/metadata/creationTimestamp")).max().flatten();
        self.agent.workloads().all(is_rolled_out)
            && self.agent.pods().all(is_ready)
            && self.has_checked_in()
            && newest.is_some()
            && self.situation.status.time("/agent/lastSeen") >= newest
    }

    /// Whether Fleet has given the agent the version that we do not know, while we were away. That is no damage.
    fn has_next_fleet(&self) -> bool {
        let is_unknown = |live| known_version(workload::first_image(live)).is_none();
        self.settings().unknown_version.is_some() && self.agent.workloads().any(is_unknown)
    }

    /// Whether the live object is what the cluster has stored for this wanted one before.
    fn is_as_admitted(&self, wanted: &Value, live: &Value) -> bool {
        let known = self.situation.admitted_before;
        !known.is_empty() && admitted::digest(wanted, live).is_some_and(|digest| known.contains(&digest.to_string()))
    }

    fn settings(&self) -> &Settings {
        self.situation.settings
    }

    fn marked(&self, object: Value) -> Value {
        objectset::mark(object, &names::agent_set(self.settings().scope()))
    }

    /// The agent that does the work: in a namespace move, the old one for as long as it runs.
    fn current(&self) -> LiveAgent<'_> {
        self.live.formers().find(|former| self.is_moving() && former.is_running()).unwrap_or(self.agent)
    }

    fn is_moving(&self) -> bool {
        !self.agent.is_running() && self.live.formers().any(|former| former.workloads().next().is_some())
    }

    /// Whether the agent has a credential here, and has checked in since it stored it.
    fn has_checked_in(&self) -> bool {
        let status = self.situation.status;
        let stored =
            self.agent.credential().and_then(|credential| credential.secret.time("/metadata/creationTimestamp"));
        status.text("/agent/namespace") == self.agent.namespace
            && stored.zip(status.time("/agent/lastSeen")).is_some_and(|(stored, seen)| seen >= stored)
    }
}
