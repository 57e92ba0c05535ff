//! Namespace moves, and the removal of what a change has left behind once the agent is back.

use serde_json::json;

use super::{
    comparison::Comparison,
    result::{Diff, Phase},
};
use crate::{
    agent::{
        agent_state::{
            AgentState,
            ChangeKind::{Reregister, Update},
        },
        field::Part::Leftovers,
        snapshot::Snapshot,
        state::State,
    },
    api::{Kind, ObjectExt, Write},
    fleet::names,
};

impl Comparison<'_> {
    /// Returns whether our agent may start.
    pub fn stop_former_agents(&self, diff: &mut Diff) -> bool {
        let mut is_any_running = false;
        for former in self.snapshot.formers() {
            let (here, mut state) = (self.agent.namespace.to_owned(), former.state());
            if let Some(live) = former.config_map().filter(|_| self.is_moving && !state.namespaces.contains(&here)) {
                state.namespaces.insert(0, here);
                diff.write(Phase::Pointer, Write::change(live, &state.written_to(live.clone())));
            }
            for live in former.workloads().filter(|_| former.is_running()) {
                if !self.is_moving {
                    diff.because(Update, Leftovers, format!("{} still runs", live.id()));
                }
                diff.write(Phase::StopFormerAgent, Write::change(live, &live.scaled(0)));
            }
            // On a lost node a pod ends only on paper, at the end of its grace period.
            let has_pods =
                former.all_pods().any(|pod| pod.deleted().is_none_or(|end| self.snapshot.our_time(end) > self.now));
            is_any_running |= former.is_running() || has_pods;
        }
        diff.wait = (is_any_running && self.is_moving).then_some(AgentState::AwaitingKubernetes);
        diff.wait.is_none()
    }

    pub fn remove_leftovers(&self, state: &State, diff: &mut Diff) {
        let (has_formers, previous) = (!self.snapshot.former_namespaces.is_empty(), self.agent.previous());
        if diff.has(Reregister) || !self.has_checked_in() {
            let sets_one_aside = diff.has(Reregister) && self.agent.credential().is_some();
            diff.has_leftovers = sets_one_aside || has_formers || previous.is_some();
            return;
        }
        if let Some(previous) = previous {
            diff.because(Update, Leftovers, "the agent is back, so its previous credential goes");
            diff.write(Phase::Leftovers, [Write::delete(previous.secret.reference())]);
        }
        for former in self.snapshot.formers() {
            diff.because(Update, Leftovers, format!("the agent has left namespace {}", former.namespace));
            diff.write(Phase::Leftovers, removal(self.snapshot, former.namespace));
        }
        let is_move_over = self.is_move_over(state);
        if is_move_over && diff.reasons.is_empty() {
            diff.because(Update, Leftovers, "the record of a move goes");
        }
        let is_outdated = is_move_over || (has_formers && !state.namespaces.is_empty());
        if let Some(live) = self.agent.config_map().filter(|_| is_outdated) {
            let r#move = state.r#move.clone().filter(|_| !is_move_over);
            let tidied = State { namespaces: Vec::new(), r#move, ..state.clone() }.written_to(Default::default());
            diff.write(Phase::Leftovers, [Write::patch(live.reference(), json!({"metadata": tidied.metadata}))]);
        }
    }
}

/// Removes the agent in a namespace, but never the namespace. The credential and the ConfigMap go
/// last: they prove whose the rest is.
pub fn removal(snapshot: &Snapshot, namespace: &str) -> Vec<Write> {
    let agent = snapshot.agent(namespace);
    // An agent that outlived its BundleDeployments would uninstall them, so it loses its rights first.
    let mut ids = vec![Kind::ClusterRoleBinding.named("", &names::agent_role_binding(namespace))];
    ids.extend(agent.workloads().map(ObjectExt::id).chain(agent.copied_secrets().map(ObjectExt::id)));
    ids.extend([
        Kind::Service.named(namespace, names::AGENT),
        Kind::PodDisruptionBudget.named(namespace, names::DISRUPTION_BUDGET),
        Kind::NetworkPolicy.named(namespace, names::NETWORK_POLICY),
        Kind::ClusterRole.named("", &names::agent_role(namespace)),
        Kind::ServiceAccount.named(namespace, names::AGENT),
        Kind::Secret.named(namespace, names::WORKLOAD_COPY),
        Kind::Secret.named(namespace, names::BOOTSTRAP_SECRET),
        Kind::Secret.named(namespace, names::PREVIOUS_CREDENTIAL),
        Kind::Secret.named(namespace, names::AGENT),
        Kind::ConfigMap.named(namespace, names::AGENT),
    ]);
    ids.iter().filter_map(|id| snapshot.object(id)).map(|live| Write::delete(live.reference())).collect()
}
