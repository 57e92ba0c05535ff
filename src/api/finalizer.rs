//! Our finalizers.

use serde_json::json;
use strum::IntoEnumIterator as _;

use super::{object::ObjectExt, write::Write};

/// On a Cluster's namespace. The chart's admission policy refuses to delete a namespace that has it.
pub const KEEP_LABEL: &str = "fleet-agent-operator.io/keep";

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumIter, strum::IntoStaticStr)]
pub enum Finalizer {
    #[strum(serialize = "fleet-agent-operator.io/remove-agent")]
    RemoveAgent,
    #[strum(serialize = "fleet-agent-operator.io/remove-self-registered-agent")]
    RemoveSelfRegistered,
    /// On a revoked Cluster and its BundleDeployments, for as long as the agent could see their deletion.
    #[strum(serialize = "fleet-agent-operator.io/revocation")]
    Revocation,
}

impl Finalizer {
    pub fn is_on(self, object: &impl ObjectExt) -> bool {
        object.metadata().finalizers.iter().flatten().any(|name| name == <&str>::from(self))
    }

    /// The write that leaves the object with exactly the wanted ones of ours, if one is needed.
    pub fn set(object: &impl ObjectExt, is_wanted: impl Fn(Self) -> bool) -> Option<Write> {
        // Kubernetes refuses a new one on an object that is being deleted.
        let wanted = |it: &Self| is_wanted(*it) && (!object.is_deleting() || it.is_on(object));
        let is_foreign = |name: &&str| Self::iter().all(|ours| *name != <&str>::from(ours));
        let others = object.metadata().finalizers.iter().flatten().map(String::as_str).filter(is_foreign);
        let finalizers: Vec<&str> = others.chain(Self::iter().filter(wanted).map(|it| -> &str { it.into() })).collect();
        let write = Write::patch(object.reference(), json!({"metadata": {"finalizers": finalizers}}));
        Self::iter().any(|it| it.is_on(object) != wanted(&it)).then(|| write.at(object.revision()))
    }
}
