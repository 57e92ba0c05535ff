//! The objects around the agent: RBAC, network policy, pull Secrets, budget and priority class.

use serde_json::Value;

use super::{
    ChangeKind::{Restart, Update},
    Comparison, Plan,
};
use crate::{
    agent::{
        bundle,
        compare::{self, normalise},
        observed::{Observed, is_prunable},
        render,
        settings::Settings,
    },
    api::{Kind, ObjectId, Write},
    fleet::{keys, names},
    json::JsonExt,
};

#[derive(Default)]
pub(super) struct Support {
    /// Sent before the workload, which needs them.
    pub writes: Vec<Write>,
    /// Sent after it.
    pub removals: Vec<Write>,
}

fn field_of(kind: Kind) -> &'static str {
    match kind {
        Kind::Secret => "imagePullSecrets",
        Kind::PodDisruptionBudget => "podDisruptionBudget",
        Kind::PriorityClass => "priorityClass",
        Kind::NetworkPolicy => "networkPolicy",
        Kind::Service => "service",
        Kind::ServiceAccount => "serviceAccount",
        _ => "rbac",
    }
}

fn uses_priority_class(workload: &Value) -> bool {
    workload.text("/spec/template/spec/priorityClassName") == names::PRIORITY_CLASS
}

fn live_priority_class(live: &Observed) -> Option<&Value> {
    live.get(&Kind::PriorityClass.named("", names::PRIORITY_CLASS))
}

fn made_by_this_agent(class: &Value, settings: &Settings, live: &Observed) -> bool {
    let scopes = std::iter::once(settings.scope()).chain(live.former_namespaces.iter().map(String::as_str));
    is_prunable(class) && scopes.map(names::agent_set).any(|set| class.annotation(keys::SET_ID) == set)
}

/// Whether the plan may replace or remove the PriorityClass. It has one name per cluster, so the
/// workloads of the cluster's other agents must then be observed too.
pub fn priority_class_is_contested(settings: &Settings, live: &Observed) -> bool {
    live_priority_class(live).is_some_and(|class| match render::priority_class(settings) {
        Some(wanted) => normalise::priority(&wanted) != normalise::priority(class),
        None => {
            let was_used = live.agent(&settings.namespace).workloads().any(uses_priority_class);
            made_by_this_agent(class, settings, live) || (was_used && is_prunable(class))
        }
    })
}

impl Comparison<'_> {
    pub(super) fn support(&self, plan: &mut Plan) -> Support {
        let settings = self.settings();
        let copies = settings.copied_pull_secrets().iter().zip(self.situation.pull_secrets);
        let wanted = (self.objects.iter().filter(|object| !bundle::is_workload(object)).cloned())
            .chain(copies.map(|(name, original)| render::secret_copy(settings, name, original)))
            .chain(render::disruption_budget(settings));

        let mut support = Support::default();
        for object in wanted {
            let id = ObjectId::of(&object);
            let live = self.live.get(&id);
            if live.is_some_and(|live| self.is_as_admitted(&object, live)) {
                continue;
            }
            let writes = compare::converge(&self.marked(object.clone()), live);
            if !writes.is_empty() {
                // A pod's token names its account's UID, so a new account needs a new pod.
                let is_pod_account = id == Kind::ServiceAccount.id(&settings.key(names::AGENT));
                let kind = if is_pod_account && self.agent.pods().next().is_some() { Restart } else { Update };
                let state = if live.is_some() { "differs" } else { "is missing" };
                plan.because(kind, field_of(id.kind), format!("{id} {state}"));
                plan.wanted.push(object);
            }
            support.writes.extend(writes);
        }
        self.priority_class(&mut support, plan);

        let budget = self.agent.get(Kind::PodDisruptionBudget, names::DISRUPTION_BUDGET);
        let unwanted_budget = budget.filter(|budget| is_prunable(budget) && settings.disruption_budget.is_null());
        let unwanted_secrets = self.agent.copied_secrets().filter(|secret| !self.is_pull_secret_in_use(secret.name()));
        for unwanted in unwanted_budget.into_iter().chain(unwanted_secrets) {
            self.remove(unwanted, &mut support, plan);
        }
        support
    }

    fn remove(&self, unwanted: &Value, support: &mut Support, plan: &mut Plan) {
        let id = ObjectId::of(unwanted);
        plan.because(Update, field_of(id.kind), format!("{id} is no longer wanted"));
        support.removals.push(Write::delete(unwanted));
    }

    /// A Secret stays until the live workload has let go of it too.
    fn is_pull_secret_in_use(&self, name: &str) -> bool {
        let mut referenced = self.agent.workloads().flat_map(|live| live.items("/spec/template/spec/imagePullSecrets"));
        self.settings().pull_secrets.iter().any(|wanted| wanted == name)
            || referenced.any(|secret| secret["name"] == name)
    }

    fn priority_class(&self, support: &mut Support, plan: &mut Plan) {
        let wanted = render::priority_class(self.settings()).map(|class| self.marked(class));
        let Some(live) = live_priority_class(self.live) else {
            if let Some(wanted) = wanted {
                plan.because(Update, "priorityClass", format!("{} is missing", ObjectId::of(&wanted)));
                support.writes.push(Write::Create(wanted));
            }
            return;
        };
        if !priority_class_is_contested(self.settings(), self.live) {
            return;
        }
        let users: Vec<&str> = (self.live.all(Kind::Deployment).chain(self.live.all(Kind::StatefulSet)))
            .filter(|workload| uses_priority_class(workload))
            .map(|workload| workload.text("/metadata/namespace"))
            .collect();
        let is_ours = |namespace: &&str| {
            *namespace == self.agent.namespace || self.live.formers().any(|former| former.namespace == *namespace)
        };
        let other_user = users.iter().find(|namespace| !is_ours(namespace));
        match (wanted, other_user) {
            (None, _) if users.is_empty() => self.remove(live, support, plan),
            (None, _) => {}
            (Some(_), Some(other)) if !made_by_this_agent(live, self.settings(), self.live) => {
                plan.notes.push(format!(
                    "PriorityClass {} keeps the value {}, because the agent in namespace {other} shares it.",
                    names::PRIORITY_CLASS,
                    live["value"]
                ))
            }
            (Some(wanted), _) => {
                // The value is immutable, and a pod gets its priority when it is created.
                let kind = if self.agent.workloads().any(uses_priority_class) { Restart } else { Update };
                let [old, new] = [live, &wanted].map(normalise::priority);
                plan.because(kind, "priorityClass", format!("{old} -> {new}"));
                support.writes.extend([Write::delete(live), Write::Create(wanted)]);
            }
        }
    }
}
