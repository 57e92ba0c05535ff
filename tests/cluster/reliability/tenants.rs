//! No token or agent reaches what is another's, no secret gets out, and text stays text.

use std::collections::BTreeSet;

use crate::support::*;

const RESOURCES: [(&str, &str); 11] = [
    ("", "secrets"),
    ("", "configmaps"),
    ("", "serviceaccounts"),
    ("rbac.authorization.k8s.io", "rolebindings"),
    ("fleet.cattle.io", "clusters"),
    ("fleet.cattle.io", "clusters/status"),
    ("fleet.cattle.io", "bundles"),
    ("fleet.cattle.io", "bundledeployments"),
    ("fleet.cattle.io", "clusterregistrations"),
    ("fleet.cattle.io", "clusterregistrationtokens"),
    ("fleet-agent-operator.io", "fleetagents"),
];

/// What access reviews allow the holder, on every object and in every namespace, as `verb resource namespace/name`.
fn reach(bed: &Bed, holder: &Api) -> BTreeSet<String> {
    let namespaces = bed.management.list("namespaces", "");
    let mut allowed = BTreeSet::new();
    for (group, path) in RESOURCES {
        let (resource, subresource) = path.split_once('/').unwrap_or((path, ""));
        let objects = bed.management.list(resource, "");
        let objects = objects.iter().map(|object| (object.namespace(), object.name(), &["get", "patch", "delete"][..]));
        let collections = namespaces.iter().map(|namespace| (namespace.name(), "", &["list", "create"][..]));
        for (namespace, name, verbs) in
            objects.chain(collections).filter(|(namespace, ..)| !namespace.starts_with("kube-"))
        {
            for verb in verbs {
                let attributes = json!({"group": group, "resource": resource, "subresource": subresource, "namespace": namespace, "name": name, "verb": verb});
                let review = holder
                    .create(json!({"kind": "SelfSubjectAccessReview", "spec": {"resourceAttributes": attributes}}));
                allowed.extend(
                    (review.at("/status/allowed") == true).then(|| format!("{verb} {path} {namespace}/{name}")),
                );
            }
        }
    }
    allowed
}

#[test]
fn tokens_and_agents_reach_nothing_of_another_workspace_or_cluster() {
    let bed = bed();
    bed.management.add("Namespace", "other", json!({}));
    let (operator, _agents) = running(&bed, &["edge", "other/far"], &[]);
    let [values, others] = ["join", "other/join"].map(|name| bed.token(name));
    let [own, _] = [(&values, "own"), (&others, "theirs")].map(|(values, id)| {
        let enrolment = Enrolment::request(values, id, &json!({})).unwrap();
        (enrolment.wait(), enrolment)
    });
    operator.settle();

    let import = yaml(&bed.management.get("secrets", "fleet-default/import-token-edge").secret("values"));
    let imports_own =
        bed.management.list("secrets", &format!("{REGISTRATION}?labelSelector=fleet.cattle.io/cluster%3Dedge"));
    for (values, secret) in [(&values, own.1.secret().to_owned()), (&import, imports_own[0].key())] {
        let expected = ["create clusterregistrations fleet-default/".to_owned(), format!("get secrets {secret}")];
        assert_eq!(reach(&bed, &bed.management.with_token(values.text("/token"))), expected.into());
    }
    for agent in [own.0, credential(&bed, "edge")] {
        let mut allowed = reach(&bed, &agent.api);
        assert!(allowed.remove(&format!("list bundledeployments {}/", agent.cluster_namespace)));
        allowed
            .retain(|right| !right.starts_with("get ") || !right.contains(&format!(" {}/", agent.cluster_namespace)));
        assert_eq!(allowed, [format!("patch clusters/status {}", agent.cluster)].into());
    }
}

#[test]
fn no_planted_secret_appears_in_logs_events_status_metrics_or_commands() {
    const MARKER: &str = "s3cr3tMarker";
    let bed = bed();
    let env = |value: &str| json!([{"name": "PASSWORD", "value": format!("{MARKER}-{value}")}]);
    bed.management.add("Secret", "cattle-fleet-system/pull", json!({"stringData": {"auth": MARKER}}));
    bed.configure(json!({"imagePullSecrets": [{"name": "pull"}], "unknown": MARKER}));
    bed.policy(WORKSPACE, json!({"env": env("policy")}));
    let (operator, _agents) = running(&bed, &["edge"], &["--cluster-metrics"]);
    let values = bed.token("join");
    let own = Enrolment::request(&values, &format!("{MARKER}-own"), &json!({})).unwrap();
    let tokens = [own.wait().api.token, credential(&bed, "edge").api.token, bed.downstream.user("operator").token];
    bed.edit("edge", json!({"agentEnvVars": env("cluster"), "clientID": format!("{MARKER}-id")}));
    bed.wait_for("edge", "Ready");

    let echo = Proxy::start(&bed.downstream.user("operator"), "");
    let refusal = json!({"kind": "Status", "message": format!("{MARKER}-token and {MARKER}-policy are wrong")});
    echo.always(Fault::Reply(403, refusal.to_string()));
    let closed = format!("127.0.0.1:{}", free_port());
    let kubeconfig = |cluster: Value, user: Value| {
        let mut file = echo.api().with_token(&format!("{MARKER}-token")).kubeconfig();
        merge(&mut file["clusters"][0]["cluster"], cluster);
        merge(&mut file["users"][0]["user"], user);
        json!({"value": file.to_string()})
    };
    let secrets = [
        kubeconfig(json!({}), json!({})),
        kubeconfig(json!({"server": format!("https://user:{MARKER}@{closed}/?key={MARKER}")}), json!({})),
        kubeconfig(json!({"proxy-url": format!("http://user:{MARKER}@{closed}")}), json!({})),
        kubeconfig(json!({"proxy-url": format!("ftp://user:{MARKER}@{closed}")}), json!({})),
        kubeconfig(json!({}), json!({"client-key-data": base64(MARKER), "client-certificate-data": base64(MARKER)})),
        kubeconfig(json!({}), json!({"client-key-data": format!("!{MARKER}"), "client-certificate-data": "!"})),
        kubeconfig(json!({}), json!({"token": [MARKER]})),
        kubeconfig(json!({}), json!({"token": format!("{MARKER}\n")})),
        kubeconfig(json!({}), json!({"exec": {"command": "login", "args": [MARKER]}})),
        json!({"value": format!("users: [{{token: !!int {MARKER}}}]")}),
        json!({"apiServerCA": MARKER}),
        json!({"apiServerURL": format!("https://user:{MARKER}@{closed}")}),
    ];
    for (name, secret) in names("bad", secrets.len()).iter().zip(secrets) {
        bed.kubeconfig_secret(name, secret);
        bed.add_cluster(name, json!({}));
        until("it is reported", || !bed.report(name).condition("Ready").is_null());
    }
    bed.import("typo", json!({"agentEnvVars": [{"name": "A", "value": [MARKER]}]}));
    bed.wait_for("typo", "InvalidCluster");
    operator.settle();

    let mut outputs = vec![operator.log(), operator.metrics()];
    outputs.extend(["events", "fleetagents"].map(|kind| json!(bed.management.list(kind, "")).to_string()));
    for kind in ["clusters", "agentpolicies", "clusterregistrations"] {
        outputs.extend(bed.management.list(kind, "").iter().map(|object| object["status"].to_string()));
    }
    let export = scratch_dir("export").join("all.json");
    let mut config = bed.management.get("configmaps", "cattle-fleet-system/fleet-controller");
    config["metadata"]["managedFields"] = Value::Null;
    std::fs::write(
        &export,
        json!([config, bed.cluster("edge"), bed.management.get("secrets", "cattle-fleet-system/pull")]).to_string(),
    )
    .unwrap();
    let render = format!("render -f {}", export.display());
    for line in ["status", "plan", "plan --hand-back", "explain edge", "explain bad11", &render] {
        for format in [&[][..], &["-o", "json"]] {
            outputs.push(outcome(bed.command(&line.split(' ').collect::<Vec<_>>()).args(format)).1);
        }
    }
    assert!(outputs.last().unwrap().contains("PASSWORD"));
    for secret in tokens.iter().map(String::as_str).chain([MARKER, &base64(MARKER), values.text("/token")]) {
        assert_eq!(outputs.iter().flat_map(|output| output.lines()).find(|line| line.contains(secret)), None);
    }
}

#[test]
fn text_from_users_stays_text_in_manifests_and_request_paths() {
    let bed = bed();
    let (_operator, _agents) = running(&bed, NONE, &[]);
    let text = "\"\n---\nkind: ClusterRoleBinding\n  - {{ .Values }} &a *a: #\u{85}\u{2028}\t'";
    let variable = json!({"name": "TEXT", "value": text});
    bed.import("edge", json!({"agentEnvVars": [variable], "clientID": text}));
    bed.wait_for("edge", "Ready");
    for workload in [bed.deployment("edge"), bed.bundled_workload("edge")] {
        assert!(pod_spec(&workload).items("/containers/0/env").contains(&variable));
    }
    bed.add_cluster("path", json!({"kubeConfigSecret": "../../fleet-default/secrets/edge-kubeconfig?x"}));
    bed.add_cluster("slash", json!({"kubeConfigSecretNamespace": "fleet-default/secrets/edge-kubeconfig#"}));
    ["path", "slash"].iter().for_each(|name| drop(bed.wait_for(name, "SecretMissing")));
    bed.import("place", json!({"agentNamespace": "edge/../kube-system"}));
    bed.wait_for("place", "InvalidCluster");
}
