//! The floor: one write for each object that an import must leave, from a plain client that reads nothing.
//!
//! The objects are those of one real import. How many writes the operator took for them plays no part.

use std::{
    collections::{HashMap, HashSet},
    time::Instant,
};

use bed::{Api, Bed, Json as _, WORKSPACE, merge};
use serde_json::{Value, json};

use crate::{
    meter::Outcome,
    options::{Contender, Options},
    stage::{ADMINISTRATOR, Stage, in_parallel, names},
    workloads::{IMPORT, wait_for_import},
};

const SPECIMEN: &str = "specimen";
/// Owners come before what they own.
const KINDS: [&str; 13] = [
    "Namespace",
    "ClusterRegistrationToken",
    "ClusterRegistration",
    "ServiceAccount",
    "Secret",
    "ConfigMap",
    "Role",
    "RoleBinding",
    "ClusterRole",
    "ClusterRoleBinding",
    "NetworkPolicy",
    "Bundle",
    "Deployment",
];

pub struct Script {
    cluster: Value,
    workspace_uid: String,
    /// On the management cluster, and downstream.
    objects: [Vec<Value>; 2],
}

fn everything(api: &Api) -> Vec<Value> {
    let of_kind = |kind: &str| {
        let mut objects = api.try_list(&bed::resource_of(kind), "").unwrap_or_default();
        objects.iter_mut().for_each(|object| object["kind"] = kind.into());
        objects
    };
    KINDS.into_iter().flat_map(of_kind).collect()
}

impl Script {
    pub fn record(bed: &Bed, options: &Options) -> Self {
        let (mut stage, name) = (Stage::new(bed, options, Contender::Ours), [SPECIMEN.to_owned()]);
        // What the operator makes once for the whole fleet is no part of an import.
        stage.launch();
        bed::until("the operator has begun", || bed.management.has("clusterroles", "fleet-content"));
        stage.manager = None;
        stage.add_clusters(&name, &bed.downstream.user("operator"));
        let both = || [&bed.management, &bed.downstream].map(|plane| everything(plane));
        let before: HashSet<String> = both().iter().flatten().map(|object| object.uid().to_owned()).collect();
        stage.launch();
        wait_for_import(&mut stage, &name).expect("the operator imports a cluster");
        let mut objects = both().map(|all| all.into_iter().filter(|it| !before.contains(it.uid())).collect::<Vec<_>>());
        // Kubernetes makes these by itself.
        objects[0].retain(|object| object.name() != "default");
        let workspace_uid = bed.management.get("namespaces", WORKSPACE).uid().to_owned();
        Self { cluster: bed.cluster(SPECIMEN), workspace_uid, objects }
    }

    pub fn replay(&self, stage: &mut Stage, count: usize) -> Outcome {
        let bed = stage.bed;
        stage.add_clusters(&names(count), &bed.downstream);
        bed.management.add("Namespace", bed::REGISTRATION, json!({}));
        let workspace = bed.management.get("namespaces", WORKSPACE);
        let apis = [&bed.management, &bed.downstream].map(|plane| plane.user(ADMINISTRATOR));
        let meter = stage.meter();
        in_parallel(&names(count), |name| self.import(name, workspace.uid(), &apis));
        meter.finish(IMPORT, None, Some(Instant::now()))
    }

    fn import(&self, name: &str, workspace_uid: &str, apis: &[Api; 2]) {
        let ([management, downstream], key) = (apis, format!("{WORKSPACE}/{name}"));
        let cluster = management.patch("clusters", &key, json!({"spec": {"clientID": name}}));
        // From the specimen's UIDs to this cluster's. With a wrong owner an object would be collected.
        let mut uids = HashMap::from([(self.cluster.uid(), cluster.uid().to_owned())]);
        uids.insert(&self.workspace_uid, workspace_uid.to_owned());
        for (api, objects) in apis.iter().zip(&self.objects) {
            for original in objects {
                let object = copy_for(original, name, &uids);
                let stored = api.create(object.clone());
                uids.insert(original.uid(), stored.uid().to_owned());
                if object.text("/kind").starts_with("ClusterRegistration") {
                    api.set_status(&bed::resource_of(object.text("/kind")), &stored.key(), object["status"].clone());
                }
                // The bootstrap Secret has come and gone, so the credential stands in for it.
                if object["kind"] == "Secret" && object.key() == format!("{name}/fleet-agent") {
                    let bootstrap = format!("{name}/fleet-agent-bootstrap");
                    downstream.add("Secret", &bootstrap, json!({"data": object["data"]}));
                    downstream.delete("secrets", &bootstrap);
                }
            }
        }
        management.set_status("clusters", &key, self.cluster["status"].clone());
    }
}

fn copy_for(original: &Value, cluster: &str, uids: &HashMap<&str, String>) -> Value {
    let mut object: Value = serde_json::from_str(&original.to_string().replace(SPECIMEN, cluster)).unwrap();
    if !original.key().contains(SPECIMEN) {
        object["metadata"]["name"] = format!("{}-{cluster}", original.name()).into();
    }
    for owner in object.pointer_mut("/metadata/ownerReferences").and_then(Value::as_array_mut).into_iter().flatten() {
        owner["uid"] = uids[owner.text("/uid")].as_str().into();
    }
    merge(&mut object, json!({"metadata": {"uid": null, "resourceVersion": null, "managedFields": null}}));
    // Kubernetes fills it in, as it must in a real import.
    if object["type"] == "kubernetes.io/service-account-token" {
        let annotations = json!({"kubernetes.io/service-account.uid": null});
        merge(&mut object, json!({"data": null, "metadata": {"annotations": annotations, "labels": null}}));
    }
    object
}
