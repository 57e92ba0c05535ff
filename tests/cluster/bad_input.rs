//! Bad input is named, with its cause and remedy. The running agent stays, and other Clusters carry on.

use crate::support::*;

#[test]
fn a_bad_kubeconfig_secret_is_explained_and_leaves_the_agent_alone() {
    let bed = bed();
    let (operator, _agents) = running(&bed, &["edge"], &[]);
    let downstream = bed.downstream.audit();
    let marker = scratch_dir("exec").join("ran");
    let with = |pointer: &str, value: Value| {
        let mut kubeconfig = bed.downstream.user("operator").kubeconfig();
        *kubeconfig.pointer_mut(pointer).unwrap() = value;
        kubeconfig.to_string()
    };
    let web_page = Proxy::start(&bed.downstream.user("operator"), "");
    web_page.always(Fault::Reply(200, "<html>".to_owned()));
    let exec = json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "touch", "args": [marker]}});
    for (value, state, cause) in [
        (String::new(), "InvalidKubeconfig", "key \"value\" is missing"),
        ("token: [hunter2".to_owned(), "InvalidKubeconfig", "not YAML"),
        (with("/users/0/user", exec), "InvalidKubeconfig", "exec"),
        (with("/users/0/user", json!({"tokenFile": "/etc/hostname"})), "InvalidKubeconfig", "tokenFile"),
        (with("/users/0/user", json!({"auth-provider": {"name": "gcp"}})), "InvalidKubeconfig", "auth-provider"),
        (with("/users/0/user/token", json!("hunter2")), "Unauthorized", "Renew the credentials"),
        (
            with("/clusters/0/cluster/server", json!(format!("https://127.0.0.1:{}", free_port()))),
            "Unreachable",
            "refused",
        ),
        (
            with("/clusters/0/cluster/certificate-authority-data", json!(base64(unrelated_ca()))),
            "Unreachable",
            "certificate",
        ),
        (web_page.kubeconfig(), "Unreachable", "not from a Kubernetes API server"),
    ] {
        bed.kubeconfig_secret("edge", json!({"value": value}));
        assert_contains(&bed.wait_for("edge", state), &["Secret fleet-default/edge-kubeconfig", cause]);
        // A kubeconfig for the same server that merely fails changes nothing that the agent has.
        let keeps_its_server = state == "Unauthorized" || cause == "certificate";
        let expected = if keeps_its_server { "True" } else { "False" };
        until_equal(expected, || bed.cluster("edge").condition("Imported")["status"].clone());
        // As Rancher does.
        bed.management.delete("secrets", "fleet-default/edge-kubeconfig");
        assert_contains(&bed.wait_for("edge", "SecretMissing"), &["Secret fleet-default/edge-kubeconfig", "Create it"]);
    }
    bed.kubeconfig_secret("edge", json!({}));
    bed.wait_for_history("edge", &[]);
    assert_untouched(&downstream);
    assert!(!marker.exists() && !operator.log().contains("hunter2"));
}

#[test]
fn an_allow_listed_credential_plugin_is_run() {
    let bed = bed();
    let plugin = scratch_dir("plugin").join("login");
    let reply = json!({"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential", "status": {"token": bed.downstream.user("operator").token}});
    std::fs::write(&plugin, reply.to_string()).unwrap();
    let mut kubeconfig = bed.downstream.kubeconfig();
    kubeconfig["users"][0]["user"] =
        json!({"exec": {"apiVersion": "client.authentication.k8s.io/v1", "command": "/bin/cat", "args": [plugin]}});
    bed.kubeconfig_secret("edge", json!({"value": kubeconfig.to_string()}));
    bed.add_cluster("edge", json!({}));
    let _running = running(&bed, NONE, &["--allow-exec=/bin/cat"]);
    bed.wait_for_history("edge", &[]);
}

#[test]
fn a_broken_config_changes_no_agent_even_across_a_restart() {
    let bed = bed();
    let (mut operator, _agents) = running(&bed, &["edge"], &[]);
    let (downstream, management) = (bed.downstream.audit(), bed.management.audit());
    let breakages: [(&dyn Fn(), &str); 5] = [
        (&|| bed.write_config("{agentImage: ["), "not YAML or JSON"),
        (&|| bed.write_config(""), "missing or empty"),
        (&|| bed.write_config("agentImage: a:v0.16.1\nagentTLSMode: lax"), "must be strict or system-store"),
        (&|| bed.write_config("apiServerCA: '!'"), "apiServerCA must be PEM"),
        (&|| bed.management.delete("configmaps", "cattle-fleet-system/fleet-controller"), "does not exist"),
    ];
    for (breakage, cause) in breakages {
        breakage();
        assert_contains(
            &bed.wait_for("edge", "InvalidConfig"),
            &["ConfigMap cattle-fleet-system/fleet-controller", cause],
        );
        drop(operator);
        operator = bed.operator(&[]);
        operator.settle();
        bed.configure(json!({}));
        bed.wait_for("edge", "Ready");
    }
    assert_untouched(&downstream);
    assert_eq!(management.writes_to("bundles"), []);
}

#[test]
fn the_config_is_accepted_as_people_write_it() {
    let bed = bed();
    let (url, ca) = (&bed.management.server, base64(&bed.management.ca));
    let by_hand = format!(
        "# ours\r\nAGENTIMAGE: {IMAGE}\r\napiserverurl: {url} # here\r\napiServerCA: {ca}\r\nagentTLSMode: strict\r\nagentWorkers:\r\n  drift: 7\r\nunknown: [1]\r\n"
    );
    bed.write_config(&by_hand);
    let (operator, _agents) = running(&bed, &["edge"], &[]);
    assert_eq!(bed.setting("edge", "driftWorkers").0, "7");
    let by_chart = json!({"agentImage": IMAGE, "apiServerURL": url, "apiServerCA": ca, "agentTLSMode": "strict", "agentWorkers": {"drift": "7"}});
    operator.shrugs_off(1, || bed.write_config(&format!("{by_chart:#}")));
    bed.wait_for_history("edge", &[]);
}

#[test]
fn a_cluster_that_does_not_decode_hurts_only_itself() {
    let bed = bed();
    bed.import("typo", json!({"agentTolerations": "none"}));
    bed.import("amount", json!({"agentResources": {"limits": {"cpu": "lots"}}}));
    bed.management.add("Cluster", "fleet-default/scalar", json!({"spec": 5}));
    let _running = running(&bed, &["edge"], &[]);
    assert_contains(
        &bed.wait_for("typo", "InvalidCluster"),
        &["Cluster fleet-default/typo", "spec.agentTolerations", "Correct"],
    );
    assert_contains(&bed.wait_for("amount", "InvalidCluster"), &["spec.agentResources.limits"]);
    bed.edit("typo", json!({"agentTolerations": null}));
    bed.wait_for("typo", "Ready");
    bed.edit("typo", json!({"clientID": 7}));
    bed.wait_for("typo", "InvalidCluster");
    assert_eq!(bed.cluster("typo").at("/spec/clientID"), 7);
}

#[test]
fn an_object_that_strains_the_decoder_stops_no_watch() {
    let bed = bed();
    // In a list, this is deeper than serde_json reads.
    let values = (0..125).fold(json!(1), |inner, _| json!({"a": inner}));
    bed.management.add("BundleDeployment", "default/deep", json!({"spec": {"values": values}}));
    let owner = json!({
        "manager": "a", "operation": "Update", "apiVersion": "v1", "time": "9999-12-31T23:59:59Z",
        "fieldsType": "FieldsV1", "fieldsV1": {"f:type": {}},
    });
    bed.management.add("Secret", "default/late", json!({}));
    let stored = bed.management.patch("secrets", "default/late", json!({"metadata": {"managedFields": [owner]}}));
    assert_eq!(stored["metadata"]["managedFields"][0]["time"], owner["time"]);
    let _running = running(&bed, &["edge"], &[]);
    bed.wait_for("edge", "Ready");
    bed.management.delete("bundledeployments", "default/deep");
}

#[test]
fn servers_that_hang_drip_or_flood_hurt_only_their_own_clusters() {
    let bed = bed();
    let proxies = [Fault::Hang, Fault::Drip, Fault::Flood].map(|fault| {
        let proxy = Proxy::start(&bed.downstream.user("operator"), "");
        proxy.always(fault);
        proxy
    });
    // More dead clusters than the operator has workers.
    let dead = (0..40).map(|number| (format!("dead{number}"), &proxies[0]));
    for (name, proxy) in dead.chain([("drip".to_owned(), &proxies[1]), ("flood".to_owned(), &proxies[2])]) {
        bed.kubeconfig_secret(&name, json!({"value": proxy.kubeconfig()}));
        bed.add_cluster(&name, json!({}));
    }
    let (_operator, _agents) = (bed.operator(&[]), bed.agents());
    until("the dead clusters are being waited for", || proxies[0].connections() >= 40);
    bed.import("edge", json!({}));
    bed.wait_for("edge", "Ready");
    assert!(bed.report("dead0").is_null(), "the healthy cluster had to wait for a deadline");
    assert_contains(&bed.wait_for("flood", "Unreachable"), &["larger than 8 MiB"]);
    for name in ["drip", "dead0"] {
        assert_contains(&bed.wait_for(name, "Unreachable"), &["no reply within 15s", "Check that the cluster is up"]);
    }
}

#[test]
fn a_secret_in_another_namespace_needs_a_label_before_it_is_used() {
    let bed = bed();
    let proxy = Proxy::start(&bed.downstream.user("operator"), "");
    bed.management.add("Namespace", "elsewhere", json!({}));
    bed.kubeconfig_secret("elsewhere/edge", json!({"value": proxy.kubeconfig()}));
    bed.kubeconfig_secret("cattle-fleet-system/listed", json!({"value": proxy.kubeconfig()}));
    bed.add_cluster("edge", json!({"kubeConfigSecretNamespace": "elsewhere"}));
    bed.add_cluster("listed", json!({"kubeConfigSecretNamespace": SYSTEM}));
    let (operator, _agents) = running(&bed, NONE, &[]);
    let label = |workspace| {
        let labels = json!({"fleet.cattle.io/kubeconfig-referenceable-from": workspace});
        bed.management.patch("secrets", "elsewhere/edge-kubeconfig", json!({"metadata": {"labels": labels}}));
    };
    label("another-workspace");
    assert_contains(&bed.wait_for("edge", "SecretNotAllowed"), &["kubeconfig-referenceable-from=fleet-default"]);
    bed.wait_for("listed", "SecretNotAllowed");
    operator.settle();
    assert_eq!(proxy.connections(), 0);

    bed.configure(json!({"allowUnlabeledKubeConfigSecretNamespaces": true}));
    bed.wait_for("listed", "Ready");
    bed.wait_for("edge", "SecretNotAllowed");
    label(WORKSPACE);
    bed.wait_for("edge", "Ready");
}
