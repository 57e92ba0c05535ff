//! Credential plugins run a few at a time, and only when their last credentials no longer serve.

use std::fs;

use crate::support::*;

/// Needs an empty home. It notes its start and its end in `runs`, waits for the file `go`, and prints the file named after its Cluster.
const PLUGIN: &str = r#"/bin/mkdir "${HOME:?}/cache" || exit; cd "$1"; echo "+$2" >>runs; until [ -e go ]; do /bin/sleep 0.05; done; /bin/cat "$2"; echo "-$2" >>runs"#;

#[test]
fn plugins_run_four_at_a_time_and_again_only_after_expiry_or_a_401() {
    let (bed, folder, version) = (bed(), scratch_dir("plugin"), "client.authentication.k8s.io/v1");
    let token = bed.downstream.user("operator").token;
    let print = |name: &str, status: Value| {
        let draft = folder.join("draft");
        fs::write(&draft, json!({"apiVersion": version, "kind": "ExecCredential", "status": status}).to_string())
            .unwrap();
        fs::rename(draft, folder.join(name)).unwrap();
    };
    let clusters = names("edge", 8);
    for name in &clusters {
        print(name, json!({"token": token}));
        let mut kubeconfig = bed.downstream.kubeconfig();
        let arguments = json!(["-c", PLUGIN, "plugin", folder, name]);
        kubeconfig["users"][0]["user"] =
            json!({"exec": {"apiVersion": version, "command": "/bin/sh", "args": arguments}});
        bed.kubeconfig_secret(name, json!({"value": kubeconfig.to_string()}));
        bed.add_cluster(name, json!({}));
    }
    print("edge0", json!({"token": "not-a-token"}));
    print("edge1", json!({"token": token, "expirationTimestamp": "2020-01-01T00:00:00Z"}));
    let (_operator, _agents) = (bed.operator(&["--allow-exec=/bin/sh", "--repair-interval=2s"]), bed.agents());
    let runs = || fs::read_to_string(folder.join("runs")).unwrap_or_default();
    until("plugins have started", || runs().lines().count() >= 4);
    until("all Clusters are under way", || {
        clusters.iter().all(|name| !bed.cluster(name).text("/spec/clientID").is_empty())
    });
    fs::write(folder.join("go"), "").unwrap();

    bed.wait_for("edge0", "Unauthorized");
    print("edge0", json!({"token": token}));
    clusters.iter().for_each(|name| drop(bed.wait_for(name, "Ready")));
    wait_for_repair_rounds(&bed, "edge7");
    let (log, mut running) = (runs(), 0);
    for line in log.lines() {
        running += if line.starts_with('+') { 1 } else { -1 };
        assert!(running <= 4, "{log}");
    }
    let starts: Vec<usize> = clusters.iter().map(|name| log.matches(&format!("+{name}")).count()).collect();
    assert!(starts[0] > 1 && starts[1] > 1 && starts[2..] == [1; 6], "{starts:?}");
}

#[test]
fn the_chart_gives_plugins_somewhere_to_write() {
    let pod = |values: &str| {
        let mut helm = tool("helm4");
        helm.arg("template").arg(project_file("charts/fleet-agent-operator"));
        let text = succeeds(helm.args([
            "--set",
            values,
            "--set=image.repository=any",
            "--show-only=templates/deployment.yaml",
        ]));
        pod_spec(&documents(&text)[0]).clone()
    };
    let with_plugin = pod("allowExec={aws}");
    assert_eq!(with_plugin.text("/containers/0/volumeMounts/0/mountPath"), "/tmp");
    assert!(with_plugin.at("/volumes/0/emptyDir").is_object() && pod("replicas=1")["volumes"].is_null());
}
