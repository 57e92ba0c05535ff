//! The objects around the agent: RBAC, network policy, pull Secrets, budget and priority class.

use k8s_openapi::api::scheduling::v1::PriorityClass;
use serde_json::Value;

use super::{
    comparison::Comparison,
    result::{Diff, Phase},
};
use crate::{
    agent::{
        agent_state::ChangeKind::{Restart, Update},
        compare::normalise,
        field::{Field, Part},
        previous::Previous,
        render,
        settings::Settings,
        snapshot::{Snapshot, is_prunable},
        workload::{KINDS, Workload, name_of},
    },
    api::{Kind, Object, ObjectExt, Write},
    fleet::{keys, names},
    json::JsonExt,
};

fn field_of(kind: Kind) -> Field {
    match kind {
        Kind::Secret => Field::ImagePullSecrets,
        Kind::PodDisruptionBudget => Field::PodDisruptionBudget,
        Kind::PriorityClass => Field::PriorityClass,
        Kind::NetworkPolicy => Part::NetworkPolicy.into(),
        Kind::Service => Part::Service.into(),
        Kind::ServiceAccount => Part::ServiceAccount.into(),
        _ => Part::Rbac.into(),
    }
}

fn uses_priority_class(workload: &Workload) -> bool {
    workload.pod_spec().text("/priorityClassName") == names::PRIORITY_CLASS
}

fn live_priority_class(snapshot: &Snapshot) -> Option<&PriorityClass> {
    snapshot.get(&Kind::PriorityClass.named("", names::PRIORITY_CLASS))
}

fn priority(class: &PriorityClass) -> Value {
    normalise::priority(class.value, class.preemption_policy.as_deref())
}

fn made_by_this_agent(class: &PriorityClass, settings: &Settings, snapshot: &Snapshot) -> bool {
    let scopes = std::iter::once(settings.scope()).chain(snapshot.former_namespaces.iter().map(String::as_str));
    is_prunable(class) && scopes.map(names::agent_set).any(|set| class.annotation(keys::SET_ID) == Some(&set))
}

/// Whether the diff may replace or remove the PriorityClass. It has one name per cluster, so the
/// workloads of the cluster's other agents must then be observed too.
pub fn priority_class_is_contested(settings: &Settings, snapshot: &Snapshot) -> bool {
    live_priority_class(snapshot).is_some_and(|class| match render::priority_class(settings) {
        Some(wanted) => priority(&wanted) != priority(class),
        None => {
            let was_used = snapshot.agent(&settings.namespace).workloads().any(uses_priority_class);
            made_by_this_agent(class, settings, snapshot) || (was_used && is_prunable(class))
        }
    })
}

impl Comparison<'_> {
    pub fn support(&self, diff: &mut Diff) {
        let (settings, given) = (&*self.settings, self.inputs.record.given);
        for object in self.objects.iter().filter(|object| !KINDS.contains(&object.kind())) {
            self.ensure(object.clone(), self.had_manifests, diff);
        }
        for (name, original) in settings.copied_pull_secrets().iter().zip(&self.inputs.desired.pull_secrets) {
            self.ensure(render::secret_copy(settings, name, original).into(), given.pull_secrets.is_some(), diff);
        }
        if let Some(budget) = render::disruption_budget(settings) {
            self.ensure(budget.into(), given.scheduling.is_some(), diff);
        }
        self.priority_class(diff);

        let budget = self.agent.object(Kind::PodDisruptionBudget, names::DISRUPTION_BUDGET);
        if let Some(unwanted) = budget.filter(|budget| is_prunable(*budget) && settings.disruption_budget.is_none()) {
            remove(unwanted, diff);
        }
        let unwanted = self.agent.copied_secrets().filter(|secret| !self.is_pull_secret_in_use(secret.name()));
        unwanted.for_each(|secret| remove(secret, diff));
    }

    fn ensure(&self, wanted: Object, is_recorded: bool, diff: &mut Diff) {
        let (id, writes) = (wanted.id(), self.converge(wanted.clone()));
        let (live, field) = (self.snapshot.object(&id), field_of(id.kind));
        if writes.is_empty() || live.is_some_and(|live| self.is_as_admitted(&wanted, live)) {
            return;
        }
        let is_damage = self.is_damage(is_recorded);
        if is_damage && self.leaves_damage && !field.is_vital() {
            return;
        }
        // A pod's token names its account's UID, so a new account needs a new pod.
        let is_pod_account = id == Kind::ServiceAccount.id(&self.settings.key(names::AGENT));
        let kind = if is_pod_account && self.agent.pods().next().is_some() { Restart } else { Update };
        let state = if live.is_some() { "differs" } else { "is missing" };
        diff.because(kind, field, format!("{id} {state}")).is_damage = is_damage;
        diff.wanted.push(wanted);
        diff.write(Phase::Support, writes);
    }

    /// A Secret stays until the live workload has let go of it too, and while a rollback could need it.
    fn is_pull_secret_in_use(&self, name: &str) -> bool {
        let previous = Previous::of(self.inputs, self.snapshot).filter(|_| self.inputs.pacing.is_paced);
        let others = previous.iter().map(|previous| &previous.workload).chain(self.settings.kept_workload.as_deref());
        let workloads = self.agent.workloads().chain(others);
        let mut referenced = workloads.flat_map(|workload| workload.pod_spec().items("/imagePullSecrets"));
        self.settings.pull_secrets.iter().any(|wanted| wanted == name)
            || referenced.any(|secret| name_of(secret) == name)
    }

    fn priority_class(&self, diff: &mut Diff) {
        let (wanted, live) = (render::priority_class(&self.settings), live_priority_class(self.snapshot));
        let is_damage = self.is_damage(self.inputs.record.given.scheduling.is_some());
        if is_damage && self.leaves_damage {
            return;
        }
        let Some(live) = live else {
            return wanted.into_iter().for_each(|wanted| self.ensure(wanted.into(), is_damage, diff));
        };
        if !priority_class_is_contested(&self.settings, self.snapshot) {
            return;
        }
        let users = || self.snapshot.all::<Workload>().filter(|it| uses_priority_class(it)).map(ObjectExt::namespace);
        let is_ours =
            |namespace: &&str| self.snapshot.agents(self.agent.namespace).any(|it| it.namespace == *namespace);
        match (wanted, users().find(|namespace| !is_ours(namespace))) {
            (None, _) if users().next().is_none() => remove(live, diff),
            (None, _) => {}
            (Some(_), Some(other)) if !made_by_this_agent(live, &self.settings, self.snapshot) => {
                let (id, value) = (live.id(), live.value);
                diff.notes
                    .push(format!("{id} keeps the value {value}, because the agent in namespace {other} shares it."));
            }
            (Some(wanted), _) => {
                // The value is immutable, and a pod gets its priority when it is created.
                let kind = if self.agent.workloads().any(uses_priority_class) { Restart } else { Update };
                let detail = format!("{} -> {}", priority(live), priority(&wanted));
                diff.because(kind, Field::PriorityClass, detail).is_damage = is_damage;
                diff.write(Phase::Support, [Write::delete(live.reference()), Write::create(&self.marked(wanted))]);
            }
        }
    }
}

fn remove(unwanted: &impl ObjectExt, diff: &mut Diff) {
    diff.because(Update, field_of(unwanted.kind()), format!("{} is no longer wanted", unwanted.id()));
    diff.write(Phase::Removal, [Write::delete(unwanted.reference())]);
}
