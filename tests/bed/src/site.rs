//! Clusters whose agents are installed on site, and register themselves.

use std::process::Command;

use serde_json::{Value, json};

use crate::{Api, Bed, Json, SYSTEM, WORKSPACE, bed::chart_objects, scratch_dir, until};

impl Bed {
    /// The least that installs an agent from a token's values. Outside the system namespace, its clientID is its namespace.
    pub fn install_by_hand(&self, image: &str, namespace: &str, values: &Value) {
        let (key, labels, downstream) =
            (format!("{namespace}/fleet-agent"), json!({"app": "fleet-agent"}), &self.downstream);
        downstream.apply(json!({"kind": "Namespace", "metadata": {"name": namespace}}));
        downstream.add("ServiceAccount", &key, json!({}));
        let subjects = json!([{"kind": "ServiceAccount", "namespace": namespace, "name": "fleet-agent"}]);
        let role = json!({"kind": "ClusterRole", "name": "cluster-admin"});
        let binding = json!({"name": if namespace == SYSTEM { "fleet-agent-system-fleet-agent-role-binding" } else { namespace }});
        downstream
            .apply(json!({"kind": "ClusterRoleBinding", "metadata": binding, "roleRef": role, "subjects": subjects}));
        downstream.add("Secret", &format!("{key}-bootstrap"), json!({"stringData": values}));
        let client_id = if namespace == SYSTEM { "" } else { namespace };
        let config = json!({"labels": {"tier": "edge"}, "agentTLSMode": "strict", "clientID": client_id});
        downstream.add("ConfigMap", &key, json!({"data": {"config": config.to_string()}}));
        let env = json!([{"name": "NAMESPACE", "valueFrom": {"fieldRef": {"fieldPath": "metadata.namespace"}}}]);
        let pod = json!({"serviceAccountName": "fleet-agent", "containers": [{"name": "fleet-agent", "image": image, "env": env}]});
        let spec =
            json!({"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}, "spec": pod}});
        downstream.add("Deployment", &key, json!({"spec": spec}));
    }

    /// Gives the Cluster a Bundle with a ConfigMap, and returns that ConfigMap's key.
    pub fn add_workload(&self, cluster: &str) -> String {
        let content = json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "till"}}).to_string();
        let spec = json!({
            "defaultNamespace": format!("app-{cluster}"),
            "resources": [{"name": "till.yaml", "content": content}],
            "targets": [{"clusterName": cluster}],
        });
        self.management.add("Bundle", &format!("{WORKSPACE}/till-{cluster}"), json!({"spec": spec}));
        format!("app-{cluster}/till")
    }

    /// Whether the agent runs what its Bundle holds, in a single pod.
    pub fn has_applied_its_bundle(&self, cluster: &str) -> bool {
        let key = format!("{}/fleet-agent-{cluster}", self.cluster(cluster).text("/status/namespace"));
        let deployment = self.management.try_get("bundledeployments", &key).unwrap_or_default();
        let content = |id: &str| id.split(':').next().unwrap().to_owned();
        deployment.at("/status/ready") == true
            && content(deployment.text("/status/appliedDeploymentID"))
                == content(&crate::deployment_id(&self.bundle(cluster)))
    }

    /// The operator's record on a self-registered Cluster, or `null`.
    pub fn credential_record(&self, cluster: &str) -> Value {
        let annotations = self.cluster(cluster)["metadata"]["annotations"].take();
        serde_json::from_str(annotations["fleet-agent-operator.io/credential"].text("")).unwrap_or_default()
    }

    /// Waits for one more check-in.
    #[track_caller]
    pub fn assert_in_touch(&self, cluster: &str) {
        let last_seen = || self.cluster(cluster).at("/status/agent/lastSeen").clone();
        let before = last_seen();
        until("the agent checks in again", || last_seen() != before);
    }

    /// Like [`Bed::command`], with the other management cluster as context `second`.
    pub fn command_with_context(&self, other: &Self, arguments: &[&str]) -> Command {
        self.command_between(&self.management, &other.management, arguments)
    }

    pub fn command_between(&self, first: &Api, second: &Api, arguments: &[&str]) -> Command {
        let (mut kubeconfig, file) = (first.kubeconfig(), scratch_dir("contexts").join("config"));
        let mut other = second.kubeconfig();
        other["contexts"][0]["context"] = json!({"cluster": "second", "user": "second"});
        for list in ["clusters", "users", "contexts"] {
            other[list][0]["name"] = "second".into();
            kubeconfig[list].as_array_mut().unwrap().push(other[list][0].take());
        }
        std::fs::write(&file, kubeconfig.to_string()).unwrap();
        let mut command = self.command(arguments);
        command.env("KUBECONFIG", file);
        command
    }

    /// The chart's own.
    pub fn install_admission_policy(&self) {
        chart_objects("admission").into_iter().for_each(|object| drop(self.management.apply(object)));
    }

    /// Whether the management cluster refuses to delete the namespace.
    pub fn is_kept(&self, namespace: &str) -> bool {
        let reply = self.management.request("DELETE", &format!("/api/v1/namespaces/{namespace}?dryRun=All"), None);
        reply.is_err_and(|refusal| refusal.message.contains("keeps this namespace"))
    }

    /// What a swap has made on either cluster, and has not taken away.
    pub fn swap_leftovers(&self) -> Vec<String> {
        let kinds = "clusterregistrationtokens bundles bundledeployments secrets serviceaccounts roles rolebindings";
        let ours = kinds.split(' ').flat_map(|kind| self.management.list(kind, ""));
        let theirs =
            ["namespaces", "secrets", "configmaps"].into_iter().flat_map(|kind| self.downstream.list(kind, ""));
        let parts = ["way-back-", "route-", "agent-credential-", "/move-", "fleet-agent-bootstrap"];
        let lasting = ours
            .chain(theirs)
            .filter(|it| it.at("/metadata/deletionTimestamp").is_null() && !it.namespace().contains("route-"));
        lasting.map(|it| it.key()).filter(|key| parts.iter().any(|part| key.contains(part))).collect()
    }
}
