//! The writes of a change as data, in a safe order, and the dry runs that come first.
//!
//! Any one write may be refused for good. So every write after the point of no return, and the pod that is to run in
//! the end, is first shown to the cluster that must accept it.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};

use super::{
    agent_state::{AgentState, ChangeKind, Hold},
    diff::{Diff, Phase},
    gate,
    health::ObservedHealth,
    inputs::{Inputs, Interim},
    probe_pod,
    snapshot::{self, LiveAgent, Snapshot},
    workload::Workload,
};
use crate::{
    api::{Kind, ObjectExt, Verb, Write},
    digest::Digest,
    fleet::{names, version::Version},
    problem::Problem,
};

#[derive(Clone, Debug, Default)]
pub struct Plan {
    /// Sent before the dry runs. They create what those need, and harm no agent.
    pub preparation: Vec<Write>,
    pub dry_runs: Vec<DryRun>,
    /// Sent if a dry run is refused, to start an agent again that an earlier plan has stopped.
    pub fallback: Option<Write>,
    pub writes: Vec<Write>,
    /// The writes take a credential that works out of use, so the grant of the next is tried first.
    pub gives_up_credential: bool,
    /// The bootstrap Secret lacks its token until [`Plan::fill_in`] is called.
    pub needs_token: bool,
    /// How the agent will stand after the writes.
    pub outcome: Outcome,
}

#[derive(Clone, Debug)]
pub struct DryRun {
    pub write: Write,
    /// An object that is gone by the time of the real write, and so is no reason to refuse it.
    pub replaces: Option<Value>,
}

/// What a check of an agent has come to.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Outcome {
    pub state: AgentState,
    pub health: ObservedHealth,
    /// It has been given all its settings. Damage that is not to be repaired does not count against that.
    pub has_settings: bool,
    /// Something will be removed once the agent has checked in.
    pub has_leftovers: bool,
    /// As in the [`Diff`], but for the writes that have been made.
    pub is_well: bool,
    pub is_down: bool,
    /// Which of the management URL, the CA and the TLS mode the change that has not been made gives a new value.
    pub moves: [bool; 3],
    /// That change would replace the pod template.
    pub changes_pod: bool,
    /// The agent has tried the wanted management endpoint, and has not arrived.
    pub has_failed_to_move: bool,
    /// Set if it is given [other settings](super::interim) than the wanted ones.
    pub interim: Option<InterimOutcome>,
    /// The agent has been redeployed for its generation, whatever else still waits.
    pub serves_generation: bool,
    /// A step of a swap could not be taken, because a token was not filled in.
    pub awaits_token: bool,
    /// The change that has not been made.
    pub pending: ChangeKind,
    pub notes: Vec<String>,
    /// `None` if the next look must be a whole check.
    pub expected: Option<Expected>,
}

/// What a [glance](super::glance) has to find.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Expected {
    /// The workload and the credential have these resource versions. The workload's also moves when a pod fails, as it
    /// does when it loses its account or its rights.
    Unchanged { kind: Kind, revisions: Digest },
    /// The Deployment has the wanted template, and its pod starts.
    NewPod,
}

impl Expected {
    pub fn unchanged(agent: LiveAgent) -> Option<Self> {
        let (workload, credential) = (agent.workloads().next()?, agent.secret(names::AGENT)?);
        let revisions = [(workload.uid(), workload.revision()), (credential.uid(), credential.revision())];
        Some(Self::Unchanged { kind: workload.kind, revisions: Digest::of_fields(&revisions) })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct InterimOutcome {
    /// It has been given all of them.
    pub is_complete: bool,
    /// In a rollback, the image and the version that it returns to.
    pub returns_to: Option<Box<(String, Version)>>,
}

impl Outcome {
    pub fn failed(problem: Problem) -> Self {
        Self { state: AgentState::Failed(problem), ..Self::default() }
    }

    pub fn up_to_date() -> Self {
        Self { has_settings: true, health: ObservedHealth::proven(), is_well: true, ..Self::default() }
    }
}

pub fn plan(inputs: &Inputs, snapshot: &Snapshot, diff: &Diff, hold: Option<Hold>) -> Plan {
    let (mut plan, is_complete) =
        (plan_for_the_diff(inputs, snapshot, diff, hold), hold.is_none() && diff.wait.is_none());
    if let Some(Interim { settings, hold, pending, moves, is_rollback }) = inputs.interim.as_deref() {
        let (outcome, returns_to) = (&mut plan.outcome, (settings.image.value.clone(), *settings.version));
        outcome.has_settings = false;
        outcome.interim = Some(InterimOutcome { is_complete, returns_to: is_rollback.then(|| returns_to.into()) });
        (outcome.pending, outcome.moves, outcome.changes_pod) = (*pending, *moves, *pending == ChangeKind::Rollout);
        if outcome.state == AgentState::UpToDate {
            outcome.state = AgentState::Held(*hold);
        }
    }
    plan.outcome.expected = next_glance(inputs, snapshot, &plan);
    plan
}

fn next_glance(
    inputs: &Inputs,
    snapshot: &Snapshot,
    Plan { preparation, writes, outcome, .. }: &Plan,
) -> Option<Expected> {
    let (agent, health) = (snapshot.agent(&inputs.settings().namespace), &outcome.health);
    let is_calm = matches!(outcome.state, AgentState::UpToDate | AgentState::Held(_))
        && !(outcome.has_leftovers || health.pod_trouble.is_some() || inputs.turn().is_some());
    // A pod that ran before may have discarded its bootstrap Secret, which no glance would show.
    let is_first = inputs.heard_at.is_none() && !inputs.record.has_requests && agent.workloads().next().is_none();
    let creates_deployment = writes.iter().any(|write| write.id.kind == Kind::Deployment);
    match () {
        () if !is_calm => None,
        () if is_first && creates_deployment => Some(Expected::NewPod),
        () if health.is_starting || health.is_registering || !(preparation.is_empty() && writes.is_empty()) => None,
        () => Expected::unchanged(agent),
    }
}

fn plan_for_the_diff(inputs: &Inputs, snapshot: &Snapshot, diff: &Diff, hold: Option<Hold>) -> Plan {
    let outcome = Outcome {
        health: diff.health.clone(),
        is_well: diff.is_well,
        is_down: gate::is_down(inputs, diff),
        moves: diff.moves,
        changes_pod: diff.has(ChangeKind::Rollout),
        has_failed_to_move: diff.endpoint_wait.as_ref().is_some_and(AgentState::has_failed_to_move),
        pending: diff.kind(),
        notes: diff.notes.clone(),
        ..Outcome::default()
    };
    if let Some(hold) = hold {
        // A frozen Cluster could not use a turn, and would later apply its Bundle without one.
        let is_paused = matches!(hold, Hold::Rollout | Hold::OutOfTouch) && inputs.is_frozen();
        let state = if is_paused { AgentState::Paused } else { AgentState::Held(hold) };
        let has_settings = hold == Hold::RepairsOff && diff.is_only_damage() && !diff.restores_a_vital_part();
        return Plan { outcome: Outcome { state, has_settings, ..outcome }, ..Plan::default() };
    }
    let mut plan = Plan {
        writes: diff.ordered_writes(),
        gives_up_credential: diff.gives_up_credential,
        needs_token: diff.needs_token,
        outcome: expected(diff, outcome, snapshot.is_downstream),
        ..Plan::default()
    };
    let agent = snapshot.agent(&inputs.settings().namespace);
    if diff.is_namespace_move {
        plan.rehearse_move(snapshot, diff);
    } else if agent.pods().any(snapshot::is_ready) {
        plan.rehearse_change(snapshot, agent, diff);
    }
    if let Some(live) = &diff.recreated {
        plan.dry_runs.push(DryRun { write: Write::create(&live.without_history()), replaces: Some(json!(live)) });
    }
    plan
}

fn expected(diff: &Diff, mut outcome: Outcome, is_downstream: bool) -> Outcome {
    let (health, restarts) = (&mut outcome.health, diff.kind() >= ChangeKind::Restart);
    health.is_proven &= !restarts;
    outcome.is_well &= !restarts;
    health.is_registering |= diff.has(ChangeKind::Reregister) && !diff.writes.is_empty() && is_downstream;
    if restarts && diff.wait.is_none() && is_downstream {
        (health.pod_trouble, health.is_starting) = (None, true);
    }
    let wait = diff.wait.clone().or(diff.endpoint_wait.clone());
    let (has_settings, is_left) = (wait.is_none(), diff.unrepaired > ChangeKind::None);
    Outcome {
        state: wait
            .or(diff.swap_wait.clone())
            .or(is_left.then_some(AgentState::Held(Hold::RepairsOff)))
            .unwrap_or_default(),
        pending: if has_settings { diff.unrepaired } else { diff.kind() },
        has_settings,
        has_leftovers: diff.has_leftovers,
        serves_generation: diff.serves_generation,
        ..outcome
    }
}

fn dry_run(write: Write) -> DryRun {
    DryRun { write, replaces: None }
}

fn is_replacement(pair: &[Write]) -> bool {
    matches!(pair[0].verb, Verb::Delete(_)) && pair[0].id == pair[1].id
}

impl Plan {
    /// Puts an import token's values into the bootstrap Secret.
    pub fn fill_in(&mut self, values: &BTreeMap<String, String>) {
        let dry_runs = self.dry_runs.iter_mut().map(|dry_run| &mut dry_run.write);
        for write in self.preparation.iter_mut().chain(&mut self.writes).chain(dry_runs) {
            let is_bootstrap = write.id.kind == Kind::Secret && write.id.key.name() == names::BOOTSTRAP_SECRET;
            let (Verb::Create(secret) | Verb::Patch(secret)) = &mut write.verb else { continue };
            for (key, value) in values.iter().filter(|_| is_bootstrap) {
                secret["data"][key] = BASE64_STANDARD.encode(value).into();
            }
        }
    }

    /// The new namespace is prepared first. The write after that stops the old agent.
    fn rehearse_move(&mut self, snapshot: &Snapshot, diff: &Diff) {
        let Some(next) = &diff.next_workload else { return };
        let prepared = diff.writes.iter().filter(|(phase, _)| *phase < Phase::StopFormerAgent).count();
        self.preparation = self.writes.drain(..prepared).collect();
        let writes = [diff.late_dry_run.clone(), Some(Write::create(&probe_pod::of(next))), diff.bundle.clone()];
        self.dry_runs = writes.into_iter().flatten().map(dry_run).collect();
        let is_stopped = !snapshot.formers().any(|former| former.is_running());
        let stopped = snapshot.formers().flat_map(|former| former.workloads()).next().filter(|_| is_stopped);
        self.fallback = stopped.and_then(|live| Write::change(live, &live.scaled(next.replicas())));
    }

    fn rehearse_change(&mut self, snapshot: &Snapshot, agent: LiveAgent, diff: &Diff) {
        let mut count = diff.writes.iter().filter(|(phase, _)| *phase < Phase::Recreation).count();
        let writes = &mut self.writes[..count];
        if writes.is_empty() || (diff.kind() < ChangeKind::Restart && !writes.windows(2).any(is_replacement)) {
            return;
        }
        // Kubernetes admits no pod whose PriorityClass is missing.
        let creates_class =
            |write: &Write| write.id.kind == Kind::PriorityClass && snapshot.object(&write.id).is_none();
        let hoisted = writes.iter().position(creates_class).inspect(|at| writes[..=*at].rotate_right(1));
        let first_deletion = writes.iter().position(|write| write.id.kind == Kind::Pod);
        // An agent without a credential has only its pod to lose, and gets the credential in any case.
        let prepared = first_deletion.filter(|_| agent.credential().is_none()).unwrap_or(hoisted.iter().count());
        self.preparation = self.writes.drain(..prepared).collect();
        count -= prepared;

        // The first write needs no dry run: if it is refused, nothing has happened.
        for pair in self.writes[..count].windows(2).filter(|pair| Some(&pair[1]) != diff.workload_write.as_ref()) {
            let replaces = snapshot.object(&pair[0].id).filter(|_| is_replacement(pair)).map(|old| json!(old));
            self.dry_runs.push(DryRun { write: pair[1].clone(), replaces });
        }
        self.dry_runs.extend(probes(agent, diff.next_workload.as_ref(), first_deletion.is_some()));
    }
}

/// The pods that will be made: from the new template, and from the present one in place of those that we delete.
fn probes(agent: LiveAgent, next: Option<&Workload>, deletes_pods: bool) -> Vec<DryRun> {
    // Without its account the pod has stopped working, and no other is admitted until that is back.
    if agent.object(Kind::ServiceAccount, names::AGENT).is_none() {
        return Vec::new();
    }
    let present = agent.workloads().next();
    let stops_first = |next: &Workload| {
        next.kind == Kind::StatefulSet || next.is_recreate() || present.is_some_and(|present| present.kind != next.kind)
    };
    let probe = |(workload, stops_first): (&Workload, bool)| DryRun {
        write: Write::create(&probe_pod::of(workload)),
        replaces: agent.pods().next().filter(|_| stops_first).map(|pod| json!(pod)),
    };
    let restarted = present.filter(|_| deletes_pods).map(|present| (present, true));
    next.map(|next| (next, stops_first(next))).into_iter().chain(restarted).map(probe).collect()
}
