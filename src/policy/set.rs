//! The policies that apply to one Cluster, and which of them gives each field.

use std::{cmp::Reverse, sync::Arc};

use kube::core::SelectorExt as _;

use super::rules::{Policy, Rules};
use crate::{
    api::{Cluster, ObjectExt},
    problem::Problem,
};

/// In the order in which they win: the workspace's before the system namespace's, then by priority, then by name.
#[derive(Default)]
pub struct PolicySet(Vec<Arc<Policy>>);

impl PolicySet {
    /// `in_namespace` gives all policies of a namespace.
    pub fn for_cluster(
        cluster: &Cluster,
        system_namespace: &str,
        in_namespace: impl Fn(&str) -> Vec<Arc<Policy>>,
    ) -> Self {
        let mut policies = in_namespace(cluster.namespace());
        if cluster.namespace() != system_namespace {
            policies.extend(in_namespace(system_namespace));
        }
        policies.retain(|policy| policy.selector.matches(cluster.labels()));
        policies.sort_by_key(|it| (it.key.namespace() != cluster.namespace(), Reverse(it.priority), it.key.clone()));
        Self(policies)
    }

    /// Fails if one of them is invalid.
    pub fn checked(self) -> Result<Self, Problem> {
        self.0.iter().try_for_each(|policy| policy.rules.as_ref().map(drop).map_err(Problem::clone))?;
        Ok(self)
    }

    /// Each policy that has a field, with its value.
    pub fn each<'a, T>(&'a self, pick: impl Fn(&'a Rules) -> Option<T>) -> impl Iterator<Item = (&'a Policy, T)> {
        self.0.iter().filter_map(move |policy| Some((&**policy, pick(policy.rules.as_ref().ok()?)?)))
    }

    /// The value that wins.
    pub fn rule<'a, T>(&'a self, pick: impl Fn(&'a Rules) -> Option<T>) -> Option<T> {
        self.each(pick).next().map(|(_, value)| value)
    }

    /// The policy that paces the Cluster's rollouts.
    pub fn pacer(&self) -> Option<&Policy> {
        self.each(|rules| rules.pace.as_ref()).next().map(|(policy, _)| policy)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use super::*;
    use crate::api::agent_policy::StoredPolicy;

    fn for_shop(policies: &[(&str, &str, Value)]) -> PolicySet {
        let cluster = json!({"metadata": {"namespace": "ws", "name": "a", "labels": {"site": "shop"}}});
        let stored = |(namespace, name, spec): &(&str, &str, Value)| -> StoredPolicy {
            from_value(json!({"metadata": {"namespace": namespace, "name": name}, "spec": spec})).unwrap()
        };
        PolicySet::for_cluster(&from_value(cluster).unwrap(), "system", |namespace| {
            policies.iter().filter(|it| it.0 == namespace).map(|it| Arc::new(stored(it).into())).collect()
        })
    }

    #[test]
    fn the_workspace_wins_then_the_priority_then_the_name() {
        let selecting = |site| json!({"hardened": true, "clusterSelector": {"matchLabels": {"site": site}}});
        let ranked = |priority: i32| json!({"hardened": true, "priority": priority});
        let set = for_shop(&[
            ("system", "high", ranked(99)),
            ("ws", "low", ranked(-1)),
            ("ws", "shops", selecting("shop")),
            ("ws", "depots", selecting("depot")),
            ("ws", "default", ranked(0)),
            ("ws", "top", ranked(5)),
            ("ws", "silent", json!({"priority": 50})),
            ("other", "foreign", ranked(99)),
        ]);
        let order: Vec<&str> = set.each(|rules| rules.hardened).map(|(policy, _)| policy.key.name()).collect();
        assert_eq!(order, ["top", "default", "shops", "low", "high"]);
    }

    #[test]
    fn a_slip_in_a_selector_or_a_window_is_named() {
        let window = json!({"schedule": "0 2 * * *", "duration": "2h", "timezone": "Europe/Berlin"});
        for (spec, field) in [
            (json!({"clusterSelector": {"site": "depot"}}), "spec.clusterSelector.site is not"),
            (json!({"windows": [window]}), "spec.windows[0].timezone is not"),
            (json!({"rollout": {"stages": [{"name": "a", "selector": {"ring": "a"}}]}}), "stages[0].selector.ring"),
        ] {
            let problem = for_shop(&[("ws", "p", spec)]).checked().err().unwrap();
            assert!(problem.message.contains(field), "{problem}");
        }
    }

    #[test]
    fn an_invalid_policy_stops_those_that_it_selects_and_all_if_that_cannot_be_told() {
        let depots = json!({"matchLabels": {"site": "depot"}});
        assert!(for_shop(&[("ws", "p", json!({"image": "a b", "clusterSelector": depots}))]).checked().is_ok());
        for selector in [json!({"matchExpressions": [{"key": "site", "operator": "Is"}]}), json!("site=depot")] {
            let problem = for_shop(&[("ws", "p", json!({"clusterSelector": selector}))]).checked().err().unwrap();
            assert!(problem.message.contains("ws/p: spec.clusterSelector"), "{problem}");
        }
    }
}
