//! Stands in for Rancher, its dashboard and rancher-backup, as far as they touch what the operator reads.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::{Api, Bed, Json, WORKSPACE, merge, resource_of};

pub const LOCAL: &str = "fleet-local/local";
pub const LOCAL_AGENT: &str = "cattle-fleet-local-system";
const GROUP: &str = "provisioning.cattle.io";
/// What a backup holds of a workspace, owners first. Kubeconfig Secrets are not among the Secrets.
const BACKED_UP: [&str; 8] = [
    "Cluster",
    "ClusterRegistrationToken",
    "ClusterRegistration",
    "Bundle",
    "ServiceAccount",
    "Role",
    "RoleBinding",
    "Secret",
];

/// A kind of version `v1` that accepts any content.
pub fn schemaless_crd(group: &str, kind: &str, scope: &str) -> Value {
    let (plural, schema) = (resource_of(kind), json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true}));
    json!({"kind": "CustomResourceDefinition", "metadata": {"name": format!("{plural}.{group}")}, "spec": {
        "group": group,
        "scope": scope,
        "names": {"kind": kind, "plural": plural},
        "versions": [{"name": "v1", "served": true, "storage": true, "schema": {"openAPIV3Schema": schema}}],
    }})
}

pub(crate) fn provisioning_crd() -> Value {
    schemaless_crd(GROUP, "Cluster", "Namespaced")
}

/// Downstream clusters are provisioned in [`WORKSPACE`], and each has its agent in the namespace of its name.
pub struct Rancher<'a> {
    bed: &'a Bed,
}

impl<'a> Rancher<'a> {
    /// Installs Fleet with Rancher's values.
    pub fn install(bed: &'a Bed, fleet_version: &str) -> Self {
        bed.management.add("Namespace", "fleet-local", json!({}));
        let command = json!({"command": ["fleetcontroller", "agentmanagement", "--disable-bootstrap"]});
        bed.fleet_deployment(fleet_version, command, Value::Null);
        bed.configure(json!({
            "agentImage": format!("rancher/fleet-agent:{fleet_version}"),
            "bootstrap": {"namespace": "fleet-local", "agentNamespace": LOCAL_AGENT},
        }));
        Self { bed }
    }

    fn home(name: &str) -> &'static str {
        if name == "local" { "fleet-local" } else { WORKSPACE }
    }

    /// A request about a provisioning Cluster.
    fn provisioning(&self, method: &str, name: &str, body: Option<Value>) -> Value {
        let collection = format!("/apis/{GROUP}/v1/namespaces/{}/clusters", Self::home(name));
        let path = if method == "POST" { collection } else { format!("{collection}/{name}") };
        self.bed.management.request(method, &path, body.as_ref()).unwrap()
    }

    /// Makes the provisioning Cluster and its Secret. That of `local` still lacks its second write.
    fn provision(&self, name: &str) {
        let status = json!({"fleetWorkspaceName": Self::home(name)});
        let object = json!({"apiVersion": format!("{GROUP}/v1"), "kind": "Cluster", "metadata": {"name": name}, "status": status});
        self.provisioning("POST", name, Some(object));
        self.recreate_secret(name);
    }

    pub fn add_cluster(&self, name: &str) {
        self.provision(name);
        if name == "local" {
            self.complete_local_secret();
        }
        self.add_fleet_cluster(name, Self::home(name));
    }

    fn add_fleet_cluster(&self, name: &str, workspace: &str) {
        let term =
            json!({"matchExpressions": [{"key": "fleet.cattle.io/agent", "operator": "In", "values": ["true"]}]});
        let preference =
            json!({"preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 1, "preference": term}]});
        let spec = json!({
            "kubeConfigSecret": format!("{name}-kubeconfig"),
            "kubeConfigSecretNamespace": Self::home(name),
            "agentNamespace": if name == "local" { LOCAL_AGENT } else { name },
            "agentAffinity": {"nodeAffinity": preference},
            "agentPullSecrets": [],
        });
        let metadata = json!({"labels": {"management.cattle.io/cluster-name": name}});
        self.bed.management.add("Cluster", &format!("{workspace}/{name}"), json!({"metadata": metadata, "spec": spec}));
    }

    /// As whenever Rancher's URL, CA or token changes.
    pub fn recreate_secret(&self, name: &str) {
        let (bed, key) = (self.bed, format!("{}/{name}-kubeconfig", Self::home(name)));
        let api: Api = if name == "local" { &bed.management } else { &bed.downstream }.user("privileged");
        let owner = self.provisioning("GET", name, None);
        let owner = json!({"apiVersion": owner["apiVersion"], "kind": "Cluster", "name": name, "uid": owner.uid()});
        let data = json!({"value": api.kubeconfig().to_string(), "token": api.token});
        let _ = bed.management.try_delete("secrets", &key);
        bed.management.add("Secret", &key, json!({"metadata": {"ownerReferences": [owner]}, "stringData": data}));
    }

    /// The second write, from another of Rancher's controllers.
    pub fn complete_local_secret(&self) {
        let data = json!({"apiServerURL": self.bed.other_url(), "apiServerCA": self.bed.management.ca});
        self.bed.management.patch("secrets", &format!("{LOCAL}-kubeconfig"), json!({"stringData": data}));
    }

    /// The first half of "Change workspace". The Secret stays where it is, and gets no label.
    pub fn move_fleet_cluster(&self, name: &str, workspace: &str) {
        self.add_fleet_cluster(name, workspace);
        self.bed.management.delete("clusters", &format!("{WORKSPACE}/{name}"));
    }

    /// The other half, which may come first or last.
    pub fn record_workspace(&self, name: &str, workspace: &str) {
        self.provisioning("PATCH", name, Some(json!({"status": {"fleetWorkspaceName": workspace}})));
    }

    /// The dashboard counts from 1, so the first press gives 2.
    pub fn force_update(&self, name: &str) {
        let key = format!("{}/{name}", Self::home(name));
        let generation = self.bed.cluster(&key).at("/spec/redeployAgentGeneration").as_i64().unwrap_or(1).max(1);
        self.bed.edit(&key, json!({"redeployAgentGeneration": generation + 1}));
    }

    pub fn delete_cluster(&self, name: &str) {
        self.bed.management.delete("secrets", &format!("{WORKSPACE}/{name}-kubeconfig"));
        self.bed.management.delete("clusters", &format!("{WORKSPACE}/{name}"));
    }

    /// Backs [`WORKSPACE`] up, and restores it onto an empty management cluster: with new UIDs, with
    /// each object's status, and with each Cluster's generation raised.
    pub fn restore(&self) {
        let management = &self.bed.management;
        let backup = BACKED_UP.map(|kind| {
            let scope = if kind == "Secret" { "?labelSelector=fleet.cattle.io/managed" } else { "" };
            (kind, management.list(&resource_of(kind), &format!("{WORKSPACE}{scope}")))
        });
        let workspace = management.get("namespaces", WORKSPACE);
        self.bed.lose_management(&[]);
        let mut uids = HashMap::from([(workspace.uid().to_owned(), management.get("namespaces", WORKSPACE))]);
        for (kind, objects) in backup {
            for mut object in objects {
                if object.name() == "default" || (kind == "Secret" && object.name().starts_with("import-token")) {
                    continue;
                }
                for owner in
                    object.pointer_mut("/metadata/ownerReferences").and_then(Value::as_array_mut).into_iter().flatten()
                {
                    owner["uid"] = uids[owner.text("/uid")].uid().into();
                }
                if kind == "Cluster" {
                    let generation = object.at("/spec/redeployAgentGeneration").as_i64().unwrap_or(0);
                    object["spec"]["redeployAgentGeneration"] = (generation + 1).into();
                }
                let old = object.uid().to_owned();
                merge(
                    &mut object,
                    json!({"kind": kind, "metadata": {"uid": null, "resourceVersion": null, "managedFields": null}}),
                );
                uids.insert(old, management.create(object.clone()));
                if object["status"].is_object() {
                    management.set_status(&resource_of(kind), &object.key(), object["status"].clone());
                }
            }
        }
        management.list("clusters", WORKSPACE).iter().for_each(|cluster| self.provision(cluster.name()));
    }
}
