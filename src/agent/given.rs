//! What the agent is known to have had, for telling damage from a new setting.
//!
//! Each part has a digest of its own, so that an edit of one setting does not turn the damage of another part into
//! news. This is kept in memory. After a restart the FleetAgent, the Bundle and the Cluster's status tell it again.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Secret;
use serde_json::json;

use super::{
    describe::{self, Described},
    settings::Settings,
};
use crate::digest::Digest;

#[derive(Clone, Copy, Debug, Default)]
pub struct Given {
    /// All but the Cluster's labels.
    pub settings: Option<Digest>,
    /// The priority class and the disruption budget.
    pub scheduling: Option<Digest>,
    pub pull_secrets: Option<Digest>,
    /// The rendered objects.
    pub manifests: Option<Digest>,
}

impl Given {
    /// What an agent with these settings has. Its manifests are known only once they are rendered.
    pub fn of(settings: &Settings, described: &[Described], pull_secrets: &[Secret], server: Option<Digest>) -> Self {
        let pulled: Vec<_> = pull_secrets.iter().map(|secret| (&secret.metadata.name, &secret.data)).collect();
        let (namespace, unlabelled) = (&*settings.namespace, describe::digest(settings, described, &BTreeMap::new()));
        let digest = |value| Some(Digest::of_json(&value));
        Self {
            settings: digest(json!([unlabelled.to_string(), server.map(|it| it.to_string()), pulled])),
            scheduling: digest(json!([namespace, *settings.priority_class, *settings.disruption_budget])),
            pull_secrets: digest(json!([namespace, pulled])),
            manifests: None,
        }
    }

    /// Forgets each part for which something else is wanted now, since the agent may be given that.
    pub fn still_wanted(self, wanted: Self) -> Self {
        let same = |part: fn(Self) -> Option<Digest>| part(self).filter(|_| part(self) == part(wanted));
        Self {
            settings: same(|it| it.settings),
            scheduling: same(|it| it.scheduling),
            pull_secrets: same(|it| it.pull_secrets),
            ..self
        }
    }
}
