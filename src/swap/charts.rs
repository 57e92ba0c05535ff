//! The Bundles that test a route and ship a credential. Their templates are in `templates/`.
//!
//! A Bundle and its Content can be read by others than its agent, so the charts are the same for all, and all else
//! travels in the values Secret. What only the site knows, such as the URL that works from there, the templates look up.

use std::collections::{BTreeMap, BTreeSet};

use base64::prelude::{BASE64_STANDARD, Engine as _};
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};
use sha2::{Digest as _, Sha256};

use super::objects::Destination;
use crate::{
    api::{
        Cluster, JsonObject, Key, Kind, ObjectExt, Reference,
        bundle::{Errand, UID_LABEL},
        marks, secret,
    },
    fleet::{names, objectset},
    json::{self, JsonExt},
};

const HELPERS: &str = include_str!("templates/_helpers.tpl");
const ROUTE_TEST: &str = include_str!("templates/route-test.yaml");
const CREDENTIAL: &str = include_str!("templates/credential.yaml");

/// One of our Bundles for one agent.
pub struct Parcel<'a> {
    pub cluster: &'a Cluster,
    pub agent_namespace: &'a str,
    pub id: &'a str,
}

impl Parcel<'_> {
    pub fn key(&self, errand: Errand) -> Key {
        self.cluster.key.sibling(&errand.bundle(self.id))
    }

    pub(super) fn bundle(&self, errand: Errand, files: &[(&str, &str)]) -> JsonObject {
        let chart = format!("apiVersion: v2\nname: {}\nversion: 1.0.0\n", errand.chart());
        let files = [("Chart.yaml", &*chart), ("templates/_helpers.tpl", HELPERS)].into_iter().chain(files.to_vec());
        // Fleet also matches a name against display names, and against Clusters of mapped workspaces.
        let target = json!({"clusterName": self.cluster.name(), "clusterSelector": {"matchLabels": {UID_LABEL: self.cluster.uid()}}});
        let spec = json!({
            "defaultNamespace": self.agent_namespace,
            "helm": {"takeOwnership": true, "disablePreProcess": true},
            "resources": files.map(|(name, content)| json!({"name": name, "content": content})).collect::<Value>(),
            "targets": [target],
        });
        marks::in_set(JsonObject::new(Kind::Bundle, &self.key(errand), spec), objectset::ERRAND_SET)
    }

    fn with_values(
        &self,
        errand: Errand,
        template: &str,
        mut values: Value,
        owner: &Reference,
    ) -> (Secret, JsonObject) {
        values["id"] = self.id.into();
        values["cluster"] = self.cluster.key.to_string().into();
        let entries = [("values.yaml", &*values.to_string())];
        let values = secret::new(&self.key(errand), "fleet.cattle.io/bundle-values/v1alpha1", entries);
        let mut bundle = self.bundle(errand, &[("templates/objects.yaml", template)]);
        bundle.spec["valuesHash"] = hex::encode(Sha256::digest(json!(values.data).to_string())).into();
        let owner = marks::owner_reference(owner);
        (marks::owned_by(values, owner.clone()), marks::owned_by(bundle, owner))
    }

    /// Runs a copy of the agent's pod, with a token for the new route that has no rights.
    pub fn route_test(&self, to: &Destination, pod_template: &Value, owner: &Reference) -> (Secret, JsonObject) {
        let pod = test_pod(pod_template);
        let values = json!({
            "namespace": names::join(&[self.agent_namespace, "route", self.id]),
            "route": route(to),
            "credential": {"token": to.route_test_token, "deploymentNamespace": to.cluster_namespace},
            "copies": references(&pod["spec"]).into_iter().map(|(kind, name)| json!({"kind": kind, "name": name})).collect::<Value>(),
            "pod": pod,
        });
        self.with_values(Errand::RouteTest, ROUTE_TEST, values, owner)
    }

    /// `way_back` has the entries of a bootstrap Secret, but for the URL and CA.
    pub fn credential(
        &self,
        to: &Destination,
        way_back: &BTreeMap<String, String>,
        owner: &Reference,
    ) -> (Secret, JsonObject) {
        let credential = json!({
            "token": to.token,
            "deploymentNamespace": to.cluster_namespace,
            "clusterNamespace": to.cluster.namespace(),
            "clusterName": to.cluster.name(),
        });
        let values = json!({"route": route(to), "credential": credential, "wayBack": way_back});
        self.with_values(Errand::Credential, CREDENTIAL, values, owner)
    }
}

/// The fields of a kubeconfig's cluster that change.
fn route(Destination { url, ca, .. }: &Destination) -> Value {
    json::without_nulls(
        json!({"server": url, "certificate-authority-data": ca.as_ref().map(|ca| BASE64_STANDARD.encode(ca))}),
    )
}

fn test_pod(template: &Value) -> Value {
    let mut pod = template.clone();
    json::set(&mut pod, &["spec", "restartPolicy"], "OnFailure".into());
    json::set(&mut pod, &["metadata", "creationTimestamp"], Value::Null);
    pod
}

/// The Secrets and ConfigMaps that a pod needs in its own namespace, such as for a proxy or a private registry.
fn references(pod: &Value) -> BTreeSet<(&'static str, String)> {
    let pulled = pod.items("/imagePullSecrets").iter().map(|it| ("Secret", it.text("/name").to_owned()));
    let mut found: BTreeSet<_> = pulled.collect();
    let mut pending = vec![pod];
    while let Some(value) = pending.pop() {
        pending.extend(value.items(""));
        for (field, inner) in value.as_object().into_iter().flatten() {
            let kind = match field.as_str() {
                "secretKeyRef" | "secretRef" | "secret" => "Secret",
                "configMapKeyRef" | "configMapRef" | "configMap" => "ConfigMap",
                _ => {
                    pending.push(inner);
                    continue;
                }
            };
            found.extend(["/name", "/secretName"].map(|name| (kind, inner.text(name).to_owned())));
        }
    }
    // The agent's real credential must not get there, and Kubernetes gives each namespace its root CA.
    let is_provided = |name: &str| name == "kube-root-ca.crt" || names::AGENT_SECRETS.contains(&name);
    found.retain(|(_, name)| !name.is_empty() && !is_provided(name));
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_test_gets_what_the_pod_refers_to_but_not_the_agents_credential() {
        let pod = json!({
            "imagePullSecrets": [{"name": "registry"}],
            "containers": [{"env": [{"valueFrom": {"secretKeyRef": {"name": "proxy"}}}], "envFrom": [{"configMapRef": {"name": "site"}}]}],
            "volumes": [{"secret": {"secretName": "fleet-agent"}}, {"projected": {"sources": [{"secret": {"name": "roots"}}]}}],
        });
        let expected = [("ConfigMap", "site"), ("Secret", "proxy"), ("Secret", "registry"), ("Secret", "roots")];
        assert_eq!(references(&pod), expected.map(|(kind, name)| (kind, name.to_owned())).into());
    }
}
