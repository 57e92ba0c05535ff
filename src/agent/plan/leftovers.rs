//! Namespace moves, and the removal of what a change has left behind once the agent is back.

use serde_json::{Value, json};

use super::{ChangeKind, Comparison, LEFTOVERS, Plan, Wait};
use crate::{
    agent::{
        compare::workload,
        observed::Observed,
        render::{PREVIOUS_CREDENTIAL, WORKLOAD_COPY},
        state::State,
    },
    api::{Kind, ObjectId, Write},
    fleet::names,
    json::JsonExt,
};

impl Comparison<'_> {
    /// Leaves a pointer in the old namespace first, so that a move abandoned halfway is still found.
    pub(super) fn mark_former_namespaces(&self, plan: &mut Plan) {
        for former in self.live.formers().filter(|_| self.is_moving()) {
            let (Some(live), mut state) = (former.config_map(), former.state()) else { continue };
            if !state.namespaces.iter().any(|namespace| namespace == self.agent.namespace) {
                state.namespaces.insert(0, self.agent.namespace.to_owned());
                let mut marked = live.clone();
                state.write_to(&mut marked);
                plan.downstream(Write::change(live, &marked));
            }
        }
    }

    /// Two agents must never run at once. Returns whether ours may start.
    pub(super) fn stop_former_agents(&self, plan: &mut Plan) -> bool {
        let mut is_any_running = false;
        for former in self.live.formers() {
            for live in former.workloads().filter(|_| former.is_running()) {
                if !self.is_moving() {
                    plan.because(ChangeKind::Update, LEFTOVERS, format!("{} still runs", ObjectId::of(live)));
                }
                plan.downstream(Write::change(live, &workload::scaled(live, 0)));
            }
            // On a lost node a pod ends only on paper, at the end of its grace period.
            let is_alive =
                |pod: &Value| pod.time("/metadata/deletionTimestamp").is_none_or(|end| end > self.situation.now);
            is_any_running |= former.is_running() || former.all_pods().any(is_alive);
        }
        let must_wait = is_any_running && self.is_moving();
        if must_wait {
            plan.wait = Some(Wait::Kubernetes);
        }
        !must_wait
    }

    pub(super) fn remove_leftovers(&self, state: &State, plan: &mut Plan) {
        let is_reregistering = plan.has(ChangeKind::Reregister);
        let is_back = !is_reregistering && self.has_checked_in();
        let has_formers = !self.live.former_namespaces.is_empty();
        if !is_back {
            let sets_one_aside = is_reregistering && self.agent.credential().is_some();
            plan.has_leftovers = sets_one_aside || has_formers || self.agent.previous().is_some();
            return;
        }
        if let Some(previous) = self.agent.previous() {
            plan.because(ChangeKind::Update, LEFTOVERS, "the agent is back, so its previous credential goes");
            plan.downstream([Write::delete(previous.secret)]);
        }
        for former in self.live.formers() {
            plan.because(ChangeKind::Update, LEFTOVERS, format!("the agent has left namespace {}", former.namespace));
            plan.downstream(removal(self.live, former.namespace));
        }
        let is_move_over = self.is_move_over(state);
        if is_move_over && plan.reasons.is_empty() {
            plan.because(ChangeKind::Update, LEFTOVERS, "the record of a move goes");
        }
        let is_outdated = is_move_over || (has_formers && !state.namespaces.is_empty());
        if let Some(live) = self.agent.config_map().filter(|_| is_outdated) {
            let mut patch = json!({"metadata": {"uid": live.uid()}});
            State { namespaces: Vec::new(), r#move: state.r#move.clone().filter(|_| !is_move_over), ..state.clone() }
                .write_to(&mut patch);
            plan.downstream([Write::Patch(ObjectId::of(live), patch)]);
        }
    }
}

/// Removes the agent in a namespace, but never the namespace. The credential and the ConfigMap go
/// last: they prove whose the rest is.
pub fn removal(live: &Observed, namespace: &str) -> Vec<Write> {
    let ids = [
        Kind::Service.named(namespace, names::AGENT),
        Kind::PodDisruptionBudget.named(namespace, names::DISRUPTION_BUDGET),
        Kind::NetworkPolicy.named(namespace, names::NETWORK_POLICY),
        Kind::ClusterRole.named("", &names::agent_role(namespace)),
        Kind::ServiceAccount.named(namespace, names::AGENT),
        Kind::Secret.named(namespace, WORKLOAD_COPY),
        Kind::Secret.named(namespace, names::BOOTSTRAP_SECRET),
        Kind::Secret.named(namespace, PREVIOUS_CREDENTIAL),
        Kind::Secret.named(namespace, names::AGENT),
        Kind::ConfigMap.named(namespace, names::AGENT),
    ];
    let agent = live.agent(namespace);
    // An agent that outlived its BundleDeployments would uninstall them, so it loses its rights first.
    let rights = live.get(&Kind::ClusterRoleBinding.named("", &names::agent_role_binding(namespace)));
    let objects = rights
        .into_iter()
        .chain(agent.workloads())
        .chain(agent.copied_secrets())
        .chain(ids.iter().filter_map(|id| live.get(id)));
    objects.map(Write::delete).collect()
}
