//! Fleet's Cluster.

use jiff::Timestamp;
use kube::{Resource, api::ObjectMeta};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use super::{
    check_in::CheckIn,
    custom::{self, Custom, Spec, lenient},
    key::Key,
    kind::Kind,
    object::ObjectExt,
    swap::{self, CREDENTIAL_ANNOTATION, CredentialRecord, MOVE_PROGRESS_ANNOTATION, MOVE_TO_ANNOTATION},
    write::Write,
};
use crate::fleet::{
    gojson::{self, Field, Presence::IfNotEmpty, Presence::IfSet, Type},
    keys, names, schemas,
};

pub const HOLD_ANNOTATION: &str = "fleet-agent-operator.io/hold";
pub const REPAIR_ANNOTATION: &str = "fleet-agent-operator.io/repair";
pub const REVOKED_ANNOTATION: &str = "fleet-agent-operator.io/revoked";
/// When the last credential of a revoked Cluster was gone.
pub const REVOKED_AT_ANNOTATION: &str = "fleet-agent-operator.io/revoked-at";
pub const ALLOW_UNINSTALL_ANNOTATION: &str = "fleet-agent-operator.io/allow-uninstall";
/// The cache keeps no others.
const ANNOTATIONS: &[&str] = &[
    HOLD_ANNOTATION,
    REPAIR_ANNOTATION,
    REVOKED_ANNOTATION,
    REVOKED_AT_ANNOTATION,
    ALLOW_UNINSTALL_ANNOTATION,
    CREDENTIAL_ANNOTATION,
    MOVE_TO_ANNOTATION,
    MOVE_PROGRESS_ANNOTATION,
    keys::REGISTERED_TOKEN,
];

/// The fields of the spec that concern the agent.
pub const SPEC_FIELDS: &[Field] = &[
    Field("clientID", IfNotEmpty, &Type::Text),
    Field("kubeConfigSecret", IfNotEmpty, &Type::Text),
    Field("kubeConfigSecretNamespace", IfNotEmpty, &Type::Text),
    Field("agentNamespace", IfNotEmpty, &Type::Text),
    Field("privateRepoURL", IfNotEmpty, &Type::Text),
    Field("redeployAgentGeneration", IfNotEmpty, &Type::Integer),
    Field("paused", IfNotEmpty, &Type::Bool),
    Field("hostNetwork", IfNotEmpty, &Type::Bool),
    Field("agentEnvVars", IfNotEmpty, &schemas::ENV),
    Field("agentTolerations", IfSet, &schemas::TOLERATIONS),
    Field("agentAffinity", IfSet, &schemas::AFFINITY),
    Field("agentResources", IfSet, &schemas::RESOURCES),
    Field("agentPullSecrets", IfSet, &schemas::SECRET_NAMES),
    Field("agentSchedulingCustomization", IfSet, &schemas::SCHEDULING),
];

/// [`SPEC_FIELDS`], once Go would have accepted them. What goes into the workload stays JSON.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterSpec {
    pub agent_namespace: String,
    #[serde(rename = "privateRepoURL")]
    pub private_repo_url: String,
    pub redeploy_agent_generation: Option<i64>,
    pub paused: bool,
    pub host_network: Option<bool>,
    pub agent_env_vars: Option<Value>,
    pub agent_tolerations: Option<Value>,
    pub agent_affinity: Option<Value>,
    pub agent_resources: Option<Value>,
    pub agent_pull_secrets: Option<Vec<k8s_openapi::api::core::v1::LocalObjectReference>>,
    pub agent_scheduling_customization: Option<Scheduling>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Scheduling {
    pub priority_class: Option<Priority>,
    pub pod_disruption_budget: Option<Budget>,
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Priority {
    pub value: i64,
    pub preemption_policy: Option<String>,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Budget {
    pub min_available: String,
    pub max_unavailable: String,
}

/// The fields of the status that agent management writes. Those of Fleet's main controller are most of a
/// Cluster's size, and are not kept.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterStatus {
    /// Empty until it is assigned. The agent can write it, so it is only a claim.
    pub namespace: String,
    #[serde(deserialize_with = "lenient")]
    pub agent: AgentStatus,
    #[serde(deserialize_with = "lenient")]
    pub conditions: Vec<FleetCondition>,
    pub agent_deployed_generation: Option<i64>,
    pub agent_config_changed: bool,
    pub agent_migrated: bool,
    pub agent_namespace_migrated: bool,
    pub cattle_namespace_migrated: bool,
    #[serde(rename = "apiServerURL")]
    pub api_server_url: String,
    #[serde(rename = "apiServerCAHash")]
    pub api_server_ca_hash: String,
    #[serde(rename = "agentTLSMode")]
    pub agent_tls_mode: String,
    pub garbage_collection_interval: String,
    pub agent_env_vars_hash: String,
    pub agent_tolerations_hash: String,
    pub agent_affinity_hash: String,
    pub agent_resources_hash: String,
    pub agent_scheduling_customization_hash: String,
    #[serde(rename = "agentPrivateRepoURL")]
    pub agent_private_repo_url: String,
    pub agent_host_network: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub struct AgentStatus {
    #[serde(skip_serializing_if = "String::is_empty")]
    pub namespace: String,
    #[serde(deserialize_with = "lenient", skip_serializing_if = "Option::is_none")]
    pub last_seen: Option<Timestamp>,
}

#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default)]
pub struct FleetCondition {
    #[serde(deserialize_with = "lenient")]
    pub r#type: String,
    #[serde(deserialize_with = "lenient")]
    pub status: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
    /// The list is patched whole, so other controllers' conditions must keep every field.
    #[serde(flatten)]
    pub other: Map<String, Value>,
}

impl ClusterStatus {
    /// As Go writes it, which leaves out what is empty.
    pub fn to_json(&self) -> Value {
        let mut fields = json!(self);
        fields.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !crate::json::is_empty(value)));
        fields
    }
}

/// A Cluster as the cache keeps it.
#[derive(Clone, Debug, Deserialize, Resource)]
#[resource(inherit = Stored)]
#[serde(from = "Stored")]
pub struct Cluster {
    pub metadata: ObjectMeta,
    pub key: Key,
    pub client_id: String,
    /// Set for imported Clusters, absent for self-registered ones.
    pub kubeconfig_secret: Option<Key>,
    pub check_in: Option<CheckIn>,
    /// The `namespace` of the status.
    pub claimed_namespace: Box<str>,
    // Compact JSON, which takes a fraction of the memory of the parsed form.
    spec: Result<Box<str>, Box<str>>,
    status: Box<str>,
}

type Stored = Custom<StoredSpec, ClusterStatus>;

#[derive(Default, Deserialize)]
pub struct StoredSpec(Map<String, Value>);

impl Spec for StoredSpec {
    const KIND: Kind = Kind::Cluster;
}

impl From<Stored> for Cluster {
    fn from(stored: Stored) -> Self {
        let key = stored.key().shared();
        let Custom { metadata, spec: StoredSpec(mut spec), status } = stored;
        spec.retain(|name, _| SPEC_FIELDS.iter().any(|field| field.0 == name));
        // These three are needed even if the rest of the spec is invalid.
        let [client_id, secret, secret_namespace] = ["clientID", "kubeConfigSecret", "kubeConfigSecretNamespace"]
            .map(|field| spec.get(field).and_then(Value::as_str).filter(|text| !text.is_empty()));
        Self {
            check_in: status.agent.last_seen.map(|last_seen| CheckIn::new(last_seen, &metadata)),
            metadata: custom::slim(metadata, ANNOTATIONS),
            client_id: client_id.unwrap_or_default().to_owned(),
            kubeconfig_secret: secret.map(|name| Key::new(secret_namespace.unwrap_or(key.namespace()), name).shared()),
            claimed_namespace: status.namespace.as_str().into(),
            spec: match gojson::canonical(&spec.into(), &Type::Struct(SPEC_FIELDS)) {
                Ok(spec) => Ok(spec.to_string().into()),
                Err(error) => Err(error.under("spec").to_string().into()),
            },
            status: status.to_json().to_string().into(),
            key,
        }
    }
}

impl Cluster {
    /// Tells a new check-in from one that we have seen.
    pub fn carry_over(&mut self, old: &Self) {
        if self.uid() == old.uid() {
            self.check_in = self.check_in.map(|new| new.following(old.check_in));
        }
    }

    /// The spec as Go would decode it, or the field that does not decode.
    pub fn spec(&self) -> Result<ClusterSpec, &str> {
        let text = self.spec.as_deref().map_err(|error| &**error)?;
        serde_json::from_str(text).map_err(|_| "spec has a field of the wrong type")
    }

    pub fn status(&self) -> ClusterStatus {
        serde_json::from_str(&self.status).unwrap_or_default()
    }

    pub fn labels(&self) -> &std::collections::BTreeMap<String, String> {
        kube::ResourceExt::labels(self)
    }

    pub fn is_imported(&self) -> bool {
        self.kubeconfig_secret.is_some()
    }

    pub fn is_held(&self) -> bool {
        self.annotation(HOLD_ANNOTATION) == Some("true")
    }

    pub fn has_opted_out_of_repairs(&self) -> bool {
        self.annotation(REPAIR_ANNOTATION) == Some("false") || self.label(keys::NON_MANAGED_AGENT).is_some()
    }

    /// The token that a self-registered Cluster is bound to.
    pub fn registered_token(&self) -> Option<&str> {
        self.annotation(keys::REGISTERED_TOKEN)
    }

    pub fn is_managed_by_another(&self) -> bool {
        self.label(keys::CLUSTER_MANAGEMENT).is_some_and(|value| !value.is_empty())
    }

    pub fn is_skipped(&self) -> bool {
        self.is_deleting() || self.is_managed_by_another()
    }

    /// `None` if the annotation says neither. A slip must not pass for a revocation, nor go unnoticed.
    pub fn is_revoked(&self) -> Option<bool> {
        self.annotation(REVOKED_ANNOTATION).map_or(Some(false), |text| text.trim().to_ascii_lowercase().parse().ok())
    }

    /// Whether its agent has arrived at another management cluster.
    pub fn has_left(&self) -> bool {
        self.annotation(MOVE_TO_ANNOTATION).is_some()
            && self.annotation(MOVE_PROGRESS_ANNOTATION) == Some(swap::ARRIVED)
    }

    /// Whether it is to have no credential.
    pub fn is_shut_out(&self) -> bool {
        (self.is_revoked() == Some(true) || self.has_left()) && !self.is_managed_by_another()
    }

    /// For where no cache can check its status.
    pub fn presumed_namespace(&self) -> String {
        if self.claimed_namespace.is_empty() { self.default_namespace() } else { self.claimed_namespace.to_string() }
    }

    pub fn revoked_at(&self) -> Option<Timestamp> {
        self.annotation(REVOKED_AT_ANNOTATION)?.parse().ok()
    }

    pub fn credential_record(&self) -> Option<CredentialRecord> {
        serde_json::from_str(self.annotation(CREDENTIAL_ANNOTATION)?).ok()
    }

    /// The write that merges these annotations in, unless the Cluster has changed since it was read.
    pub fn annotate(&self, annotations: Value) -> Write {
        Write::patch(self.reference(), json!({"metadata": {"annotations": annotations}})).at(self.revision())
    }

    /// The workspace and clientID, by which its agent's requests are found.
    pub fn client(&self) -> Key {
        self.key.sibling(&self.client_id)
    }

    /// The name for the namespace that holds this Cluster's BundleDeployments and its agent's account.
    pub fn default_namespace(&self) -> String {
        // A Cluster's name may have a dot, and a namespace's may not. The hash keeps it unique.
        names::cluster_namespace(self.key.namespace(), self.key.name()).replace('.', "-")
    }

    pub fn import_token(&self) -> Key {
        self.key.sibling(&names::import_token(self.key.name()))
    }

    pub fn bundle(&self) -> Key {
        self.key.sibling(&names::agent_bundle(self.key.name()))
    }
}

/// Rancher's own Cluster, which owns the kubeconfig Secret of Fleet's.
pub type ProvisioningCluster = Custom<ProvisioningSpec, ProvisioningStatus>;

#[derive(Clone, Debug, Default, Deserialize)]
pub struct ProvisioningSpec {}

impl Spec for ProvisioningSpec {
    const KIND: Kind = Kind::ProvisioningCluster;
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct ProvisioningStatus {
    pub fleet_workspace_name: String,
}
