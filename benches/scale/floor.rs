//! The floor: one write for each object that an import must leave, from a plain client, and the requests that each
//! agent makes whoever installs it.
//!
//! The objects are those of one real import. How many writes the operator took for them plays no part.

use std::{
    collections::{HashMap, HashSet},
    thread,
    time::{Duration, Instant},
};

use bed::{Api, Bed, Credential, Json as _, WORKSPACE, merge, until};
use serde_json::{Value, json};

use crate::{
    meter::Outcome,
    options::{Contender, Options},
    stage::{ADMINISTRATOR, Stage, in_parallel, names},
    workloads::{IMPORT, wait_for_import},
};

const SPECIMEN: &str = "specimen";
const ACCOUNT_TOKEN: &str = "kubernetes.io/service-account-token";
const CREDENTIAL: &str = "fleet.cattle.io/agent-credential";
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
    /// On the management cluster: before the agent's request, and from that on.
    management: [Vec<Value>; 2],
    downstream: Vec<Value>,
    /// The names of the request and of its credential, which do not hold the Cluster's.
    random_names: [String; 2],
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
        let [mut management, downstream] =
            both().map(|all| all.into_iter().filter(|it| !before.contains(it.uid())).collect::<Vec<_>>());
        // Kubernetes makes these by itself.
        management.retain(|object| object.name() != "default");
        let name = |field: &str, value| management.iter().find(|it| it[field] == value).unwrap().name().to_owned();
        let random_names = [name("kind", "ClusterRegistration"), name("type", CREDENTIAL)];
        let (granted, earlier) = management.into_iter().partition(|it| it.to_string().contains(&random_names[0]));
        let workspace_uid = bed.management.get("namespaces", WORKSPACE).uid().to_owned();
        Self { cluster: bed.cluster(SPECIMEN), workspace_uid, management: [earlier, granted], downstream, random_names }
    }

    pub fn replay(&self, stage: &mut Stage, count: usize) -> Outcome {
        let bed = stage.bed;
        stage.add_clusters(&names(count), &bed.downstream);
        bed.management.add("Namespace", bed::REGISTRATION, json!({}));
        let workspace = bed.management.get("namespaces", WORKSPACE);
        let apis = [&bed.management, &bed.downstream].map(|plane| plane.user(ADMINISTRATOR));
        for role in ["fleet-bundle-deployment", "fleet-content"] {
            let rule = json!({"apiGroups": ["fleet.cattle.io"], "resources": ["bundledeployments"], "verbs": ["list"]});
            bed.management.add("ClusterRole", role, json!({"rules": [rule]}));
        }
        let (meter, first_check_in) = (stage.meter(), stage.options.first_check_in);
        thread::scope(|scope| {
            in_parallel(&names(count), |name| {
                let (credential, name) = (self.import(name, workspace.uid(), &apis), name.clone());
                scope.spawn(move || check_in(&credential, &name, first_check_in));
            });
            meter.finish(IMPORT, None, Some(Instant::now()))
        })
    }

    fn import(&self, name: &str, workspace_uid: &str, [management, downstream]: &[Api; 2]) -> Credential {
        let key = format!("{WORKSPACE}/{name}");
        let cluster = management.patch("clusters", &key, json!({"spec": {"clientID": name}}));
        // From the specimen's UIDs to this cluster's. With a wrong owner an object would be collected.
        let mut uids = HashMap::from([(self.cluster.uid().to_owned(), cluster.uid().to_owned())]);
        uids.insert(self.workspace_uid.clone(), workspace_uid.to_owned());
        let mut write = |api: &Api, original: &Value| {
            let object = self.copy_for(original, name, &uids);
            let stored = until("the writer's role is in force", || api.try_create(object.clone()).ok());
            uids.insert(original.uid().to_owned(), stored.uid().to_owned());
            if object.text("/kind").starts_with("ClusterRegistration") {
                management.set_status(&bed::resource_of(object.text("/kind")), &stored.key(), object["status"].clone());
            }
            stored
        };
        let [earlier, granted] = &self.management;
        let earlier: Vec<Value> = earlier.iter().map(|object| write(management, object)).collect();
        let (credentials, installed): (Vec<_>, Vec<_>) = self.downstream.iter().partition(|it| it["kind"] == "Secret");
        installed.into_iter().for_each(|object| drop(write(downstream, object)));
        // The bootstrap Secret has come and gone, so the credential stands in for it.
        let bootstrap = format!("{name}/fleet-agent-bootstrap");
        downstream.add("Secret", &bootstrap, json!({"data": credentials[0]["data"]}));
        management.set_status("clusters", &key, self.cluster["status"].clone());

        let own = format!("{name}/fleet-agent");
        let _ =
            [("secrets", &own), ("configmaps", &own), ("secrets", &bootstrap)].map(|(of, key)| downstream.has(of, key));
        let applicant = holder_of_token(management, &earlier);
        let request = write(&applicant, &granted[0]);
        let granted: Vec<Value> = granted[1..].iter().map(|object| write(management, object)).collect();
        let secret = granted.iter().find(|object| object["type"] == CREDENTIAL).unwrap();
        until(&format!("{} is granted", request.key()), || applicant.try_get("secrets", &secret.key()).is_ok());
        let cluster_namespace = earlier.iter().find(|object| object["kind"] == "Namespace").unwrap().name().to_owned();
        let credential = Credential { api: holder_of_token(management, &granted), cluster: key, cluster_namespace };
        until("the credential works", || credential.works());
        write(downstream, credentials[0]);
        downstream.delete("secrets", &bootstrap);
        credential
    }

    fn copy_for(&self, original: &Value, cluster: &str, uids: &HashMap<String, String>) -> Value {
        let text = original.to_string().replace(SPECIMEN, cluster);
        let text = self.random_names.iter().fold(text, |text, name| text.replace(name, &format!("{name}-{cluster}")));
        let mut object: Value = serde_json::from_str(&text).unwrap();
        let owners = object.pointer_mut("/metadata/ownerReferences").and_then(Value::as_array_mut);
        for owner in owners.into_iter().flatten() {
            owner["uid"] = uids[owner.text("/uid")].as_str().into();
        }
        merge(&mut object, json!({"metadata": {"uid": null, "resourceVersion": null, "managedFields": null}}));
        // Kubernetes fills it in, as it must in a real import.
        if object["type"] == ACCOUNT_TOKEN {
            let annotations = json!({"kubernetes.io/service-account.uid": null});
            merge(&mut object, json!({"data": null, "metadata": {"annotations": annotations, "labels": null}}));
        }
        object
    }
}

/// The account among these objects. Any manager has to read its token, in order to pass it on.
fn holder_of_token(management: &Api, objects: &[Value]) -> Api {
    let key = objects.iter().find(|object| object["type"] == ACCOUNT_TOKEN).unwrap().key();
    let token = || Some(management.get("secrets", &key).secret("token")).filter(|token| !token.is_empty());
    management.with_token(&until("Kubernetes has filled in the token", token))
}

fn check_in(credential: &Credential, namespace: &str, delay: Duration) {
    thread::sleep(delay);
    until("the agent checks in", || credential.check_in(namespace));
}
