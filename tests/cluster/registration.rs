//! Registration, played by a client that holds only what an agent holds.

use crate::support::*;

const KINDS: [&str; 7] =
    ["serviceaccounts", "secrets", "roles", "rolebindings", "clusterrolebindings", "bundles", "clusterregistrations"];

fn request(values: &Value, client_id: &str) -> Enrolment {
    Enrolment::request(values, client_id, &json!({})).unwrap()
}

fn register(values: &Value, client_id: &str) -> Credential {
    let credential = request(values, client_id).wait();
    until("the credential works", || credential.works());
    credential
}

fn live(bed: &Bed, enrolment: &Enrolment) -> Value {
    bed.management.get("clusterregistrations", &enrolment.request.key())
}

fn trouble(bed: &Bed, enrolment: &Enrolment) -> String {
    until("the request shows its trouble", || {
        live(bed, enrolment).at("/metadata/annotations")["fleet-agent-operator.io/trouble"].as_str().map(str::to_owned)
    })
}

#[test]
fn an_agent_registers_itself_without_its_reserved_labels() {
    let bed = bed();
    let operator = bed.operator(&[]);
    let values = bed.token("join");
    let labels = json!({"tier": "edge", "management.cattle.io/cluster-name": "local", "fleet.cattle.io/cluster": "x", "fleet.cattle.io/created-by-agent-pod": "p"});
    let enrolment = Enrolment::request(&values, "secret-client-id", &labels).unwrap();
    let credential = enrolment.wait();
    until("it works", || credential.works() && credential.check_in(SYSTEM));
    bed.wait_for(&credential.cluster, "Ready");

    let cluster = bed.cluster(&credential.cluster);
    let kept =
        json!({"tier": "edge", "fleet.cattle.io/cluster": cluster.name(), "fleet.cattle.io/created-by-agent-pod": "p"});
    assert_eq!(cluster["metadata"]["labels"], kept);
    assert_eq!(cluster.at("/metadata/annotations")["fleet.cattle.io/registered-token"], "join");
    assert_eq!(live(&bed, &enrolment)["status"], json!({"clusterName": cluster.name(), "granted": true}));
    assert_eq!(image(&bed.bundled_workload(&credential.cluster)), IMAGE);

    assert_contains(&trouble(&bed, &request(&values, "")), &["spec.clientID", "is empty"]);
    assert_eq!(bed.management.list("clusters", "").len(), 1);
    assert!(!operator.log().contains("secret-client-id"));
}

#[test]
fn three_hundred_requests_leave_the_credential_in_use_and_the_newest() {
    let bed = bed();
    let operator = bed.operator(&[]);
    let values = bed.token("join");
    let mut in_use = register(&values, "one");
    for number in 1..300 {
        let enrolment = request(&values, "one");
        if number % 100 == 50 {
            let (old, new) = (in_use, enrolment.wait());
            until("the new one works", || new.works());
            operator.settle();
            assert!(old.works() && live(&bed, &enrolment).at("/status/granted").is_null(), "it has not checked in yet");
            until("it takes over", || new.check_in(SYSTEM) && !old.works());
            in_use = new;
        }
        assert!(in_use.works());
    }
    let count = |resource, scope: &str| bed.management.list(resource, scope).len();
    until_equal([2, 2, 2, 2, 4], || {
        let ours = "?labelSelector=fleet.cattle.io/managed";
        [
            count("clusterregistrations", ""),
            count("serviceaccounts", &format!("{}{ours}", in_use.cluster_namespace)),
            count("clusterrolebindings", ours),
            count("secrets", REGISTRATION),
            count("roles", REGISTRATION) + count("rolebindings", REGISTRATION),
        ]
    });
    assert!(in_use.works());
}

#[test]
fn deleted_clusters_leave_nothing_behind_even_while_the_operator_is_down() {
    let bed = bed();
    let operator = bed.operator(&[]);
    let values = bed.token("join");
    operator.settle();
    let counts = || {
        let kinds = KINDS.iter().chain(&["namespaces", "fleetagents", "clusterregistrationtokens"]);
        kinds.map(|kind| (kind, bed.management.list(kind, "").len())).collect::<Vec<_>>()
    };
    until("the namespaces are complete", || bed.management.has("serviceaccounts", &format!("{REGISTRATION}/default")));
    let before = counts();

    let agents = bed.agents();
    let imported = names("imported", 20);
    imported.iter().for_each(|name| drop(bed.import(name, json!({}))));
    let enrolments: Vec<Enrolment> = (0..80).map(|number| request(&values, &format!("client{number}"))).collect();
    let credentials: Vec<Credential> =
        enrolments.iter().map(Enrolment::wait).chain(imported.iter().map(|name| credential(&bed, name))).collect();
    until("all work", || credentials.iter().all(Credential::works));
    drop(agents);

    let delete_half =
        |first| credentials.iter().skip(first).step_by(2).for_each(|c| bed.management.delete("clusters", &c.cluster));
    delete_half(0);
    until("their credentials are refused", || !credentials.iter().step_by(2).any(Credential::works));
    drop(operator);
    delete_half(1);
    imported.iter().for_each(|name| bed.management.delete("secrets", &format!("{WORKSPACE}/{name}-kubeconfig")));
    let _operator = bed.operator(&[]);
    within(std::time::Duration::from_secs(300), "nothing is left", || counts() == before);
    assert!(!credentials.iter().any(Credential::works));
}

#[test]
fn another_token_cannot_claim_a_client_id() {
    let bed = bed();
    let operator = bed.operator(&[]);
    let (first, second) = (bed.token("first"), bed.token("second"));
    let credential = register(&first, "victim");
    let naming = |token: Value| {
        let mut values = second.clone();
        values["tokenName"] = token;
        request(&values, "victim")
    };

    for claim in [naming(json!("second")), naming(Value::Null)] {
        assert_contains(&trouble(&bed, &claim), &["registered-token", "allowClusterRegistrationTokenChange"]);
        assert!(!bed.management.has("secrets", claim.secret()));
    }
    let forged = naming(json!("first"));
    until("a credential is issued for the token named", || bed.management.has("secrets", forged.secret()));
    credential.check_in(SYSTEM);
    operator.settle();
    assert!(forged.collect().is_none() && credential.works());
    assert!(!bed.events("RegistrationTokenMismatch").is_empty());

    let rebound = naming(json!("second"));
    let annotations = json!({"fleet.cattle.io/registered-token": "second"});
    bed.management.patch("clusters", &credential.cluster, json!({"metadata": {"annotations": annotations}}));
    rebound.wait();
}

#[test]
fn an_imported_cluster_grants_to_its_import_token_alone() {
    let bed = bed();
    let (operator, _agents) = running(&bed, &["edge"], &[]);
    let claim = request(&bed.token("join"), bed.cluster("edge").text("/spec/clientID"));
    until("it is handled", || !live(&bed, &claim).text("/status/clusterName").is_empty());
    operator.settle();
    assert!(claim.collect().is_none() && credential(&bed, "edge").works());

    let import_token = yaml(&bed.management.get("secrets", "fleet-default/import-token-edge").secret("values"));
    assert_contains(&trouble(&bed, &request(&import_token, "stowaway")), &["for Cluster fleet-default/edge alone"]);
}

#[test]
fn a_refusal_follows_the_token_that_the_request_names() {
    let bed = bed();
    let _operator = bed.operator(&[]);
    let mut values = bed.token("join");
    values["tokenName"] = "import-token-edge".into();
    let enrolment = request(&values, "stowaway");
    let says = |words: &str| until(words, || trouble(&bed, &enrolment).contains(words));
    says("there is no live ClusterRegistrationToken");
    bed.import("edge", json!({}));
    says("for Cluster fleet-default/edge alone");
    bed.management.delete("clusters", "fleet-default/edge");
    says("there is no live ClusterRegistrationToken");
}

#[test]
fn an_older_agent_that_names_no_token_can_register_once() {
    let bed = bed();
    bed.configure(json!({"agentImage": "rancher/fleet-agent:v0.13.15"}));
    let _operator = bed.operator(&[]);
    let values = bed.token("join");
    assert!(values["tokenName"].is_null());
    let credential = register(&values, "old");
    assert_eq!(
        bed.management
            .with_token(values.text("/token"))
            .try_get("secrets", &format!("{REGISTRATION}/other"))
            .unwrap_err()
            .status,
        403
    );
    until("its use is noticed", || {
        credential.check_in(SYSTEM) && bed.report(&credential.cluster).condition("Ready")["status"] == "True"
    });
    assert_contains(&trouble(&bed, &request(&values, "old")), &["names no token"]);
}

#[test]
fn without_the_controller_manager_requests_wait_visibly_and_get_no_empty_token() {
    let bed = bed();
    let (_operator, _agents) = running(&bed, NONE, &[]);
    let values = bed.token("join");
    bed.management.stop_controllers();
    let enrolment = request(&values, "patient");
    bed.import("edge", json!({}));
    assert_contains(&trouble(&bed, &enrolment), &["has not filled in the token", "kube-controller-manager"]);
    assert_contains(&bed.wait_for("edge", "WaitingForToken"), &["kube-controller-manager"]);
    assert!(
        live(&bed, &enrolment).at("/status/granted").is_null() && !bed.management.has("secrets", enrolment.secret())
    );
    assert!(bed.deployment("edge").is_null());

    bed.management.start_controllers();
    let credential = enrolment.wait();
    until("it works", || credential.works());
    bed.wait_for_history("edge", &[]);
    until("the trouble is cleared", || !live(&bed, &enrolment).to_string().contains("has not filled"));
}

#[test]
fn a_granted_registrations_rbac_is_repaired() {
    let bed = bed();
    let _operator = bed.operator(&[]);
    let enrolment = request(&bed.token("join"), "one");
    let (credential, name) = (enrolment.wait(), enrolment.request.name());
    let binding = format!("{}/{name}", credential.cluster_namespace);
    let original = bed.management.get("roles", &enrolment.request.key());
    bed.management.delete("rolebindings", &binding);
    bed.management.patch("roles", &enrolment.request.key(), json!({"rules": []}));
    until("both are back", || {
        bed.management.has("rolebindings", &binding)
            && bed.management.get("roles", &original.key())["rules"] == original["rules"]
    });
}

#[test]
fn an_agent_cannot_point_its_cluster_at_a_foreign_namespace() {
    let bed = bed();
    let operator = bed.operator(&[]);
    let values = bed.token("join");
    let credential = register(&values, "greedy");
    drop(operator);
    let status = format!("{}/status", credential.cluster);
    until("it may write its status", || {
        credential.api.try_patch("clusters", &status, json!({"status": {"namespace": SYSTEM}})).is_ok()
    });
    let second = request(&values, "greedy");
    let _operator = bed.operator(&[]);
    assert_eq!(second.wait().cluster_namespace, credential.cluster_namespace);
    assert_eq!(bed.management.list("rolebindings", SYSTEM), [] as [Value; 0]);
}

#[test]
fn a_credential_in_a_secret_with_a_random_name_stays_granted() {
    let bed = bed();
    let operator = bed.operator(&[]);
    let enrolment = request(&bed.token("join"), "one");
    let issued = enrolment.wait();
    operator.settle();
    drop(operator);
    let usual = bed.management.list("secrets", &issued.cluster_namespace).remove(0);
    let (key, name) = (usual.key() + "-x7k2p", usual.name().trim_end_matches("-token"));
    let metadata = json!({"annotations": {"kubernetes.io/service-account.name": name}});
    bed.management.add("Secret", &key, json!({"metadata": metadata, "type": usual["type"]}));
    let token =
        until("it is filled", || Some(bed.management.get("secrets", &key).secret("token")).filter(|t| !t.is_empty()));
    bed.management.delete("secrets", &usual.key());

    bed.operator(&[]).settle();
    assert_eq!(live(&bed, &enrolment)["status"]["granted"], true);
    assert!(Credential { api: issued.api.with_token(&token), ..issued }.works());
}

#[test]
fn a_request_gets_no_access_to_the_secret_of_another() {
    let bed = bed();
    let _operator = bed.operator(&[]);
    let victim = request(&bed.token("join"), "one");
    victim.wait();
    bed.management.add("Namespace", "other", json!({}));
    bed.token("other/join");
    let copy = json!({"metadata": {"labels": victim.request["metadata"]["labels"]}, "spec": victim.request["spec"]});
    bed.management.add("ClusterRegistration", "other/copy", copy);
    until("it is refused", || !bed.events("Conflict").is_empty());
    assert!(!bed.management.has("rolebindings", &format!("{REGISTRATION}/copy-creds")));
}
