//! Where each setting shows in the pod template.

use crate::{
    agent::field::{Field, Part},
    fleet::tuning::{COPY_RESOURCES_VARIABLE, GVK_MAPPING_VARIABLE},
};

/// Any other volume is someone else's, and is left alone.
pub const VOLUME_NAMES: [&str; 2] = ["kube", "tmp"];

#[derive(Clone, Copy)]
pub enum Place {
    /// A key of the pod's spec.
    Pod(&'static str),
    /// A key of each container of ours.
    Container(&'static str),
    /// A variable of ours. Any other belongs to [`Field::Env`].
    Variable(&'static str),
}

/// What is listed here is compared and repaired, and must be rendered by [`super::workload`].
pub fn places() -> impl Iterator<Item = (Field, Place)> {
    use {Field::*, Place::*};
    let of = |field| -> &[Place] {
        match field {
            HostNetwork => &[Pod("hostNetwork")],
            Affinity => &[Pod("affinity")],
            Tolerations => &[Pod("tolerations")],
            PriorityClass => &[Pod("priorityClassName")],
            ImagePullSecrets => &[Pod("imagePullSecrets")],
            SecurityContext => &[Pod("securityContext"), Container("securityContext")],
            Image => &[Container("image")],
            ImagePullPolicy => &[Container("imagePullPolicy")],
            Debug => &[Container("command")],
            Resources => &[Container("resources")],
            Namespace => &[Variable("AGENT_SCOPE")],
            CheckinInterval => &[Variable("CHECKIN_INTERVAL")],
            BundleDeploymentWorkers => &[Variable("BUNDLEDEPLOYMENT_RECONCILER_WORKERS")],
            DriftWorkers => &[Variable("DRIFT_RECONCILER_WORKERS")],
            LeaseDuration => &[Variable("CATTLE_ELECTION_LEASE_DURATION")],
            RetryPeriod => &[Variable("CATTLE_ELECTION_RETRY_PERIOD")],
            RenewDeadline => &[Variable("CATTLE_ELECTION_RENEW_DEADLINE")],
            GvkErrorMapping => &[Variable(GVK_MAPPING_VARIABLE)],
            CopyResourcesDownstream => &[Variable(COPY_RESOURCES_VARIABLE)],
            Part(self::Part::ServiceAccount) => &[Pod("serviceAccountName")],
            Part(self::Part::NodeSelector) => &[Pod("nodeSelector")],
            Part(self::Part::Volumes) => &[Pod("volumes"), Container("volumeMounts")],
            Part(self::Part::Containers) => &[Container("name")],
            // These show through other fields, or outside the pod template.
            FleetVersion | Hardened | Env | Replicas | PodDisruptionBudget | Part(_) => &[],
            // It may show anywhere: see `super::patch`.
            PodTemplate => &[],
            ApiServerUrl | ApiServerCa | AgentTlsMode | ClientId => &[],
            RedeployAgentGeneration | GarbageCollectionInterval => &[],
        }
    };
    Field::all().flat_map(move |field| of(field).iter().map(move |place| (field, *place)))
}
