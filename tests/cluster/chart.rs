//! The chart under real Helm, with the operator run as its Deployment and its Job would run it.

use std::process::Command;

use crate::support::*;

const NAMESPACE: &str = "operator";
const NAME: &str = "operator/fleet-agent-operator";
const RESOURCE_SETS: &str = "/apis/resources.cattle.io/v1/resourcesets";

/// The pod's command, with its arguments, its environment and only its ServiceAccount's token.
fn as_pod(bed: &Bed, workload: &Value) -> Command {
    let pod = pod_spec(workload);
    let path = format!("/api/v1/namespaces/{NAMESPACE}/serviceaccounts/{}/token", pod.text("/serviceAccountName"));
    let token = bed.management.request("POST", &path, Some(&json!({}))).unwrap();
    let mut command =
        bed.command(&pod.items("/containers/0/args").iter().map(|word| word.text("")).collect::<Vec<_>>());
    command
        .envs(pod.items("/containers/0/env").iter().map(|variable| (variable.text("/name"), variable.text("/value"))));
    command.env("KUBECONFIG", bed.management.kubeconfig_file(&bed.management.with_token(token.text("/status/token"))));
    command
}

/// Runs Helm, and meanwhile plays the kubelet for its hook's Job.
fn helm(bed: &Bed, program: &str, arguments: &[&str]) -> String {
    let mut command = tool(program);
    command
        .env_clear()
        .env("HOME", scratch_dir("helm"))
        .env("KUBECONFIG", bed.management.kubeconfig_file(&bed.management));
    let mut helm =
        Process::start("helm", command.current_dir(project_file("")).args(["-n", NAMESPACE]).args(arguments));
    let status = until("Helm ends", || {
        let pods = bed.management.list("pods", "?labelSelector=batch.kubernetes.io/job-name");
        for pod in pods.iter().filter(|pod| pod.text("/status/phase") != "Succeeded") {
            until("the Job succeeds", || outcome(&mut as_pod(bed, &json!({"spec": {"template": pod}}))).0 == 0);
            bed.management.set_status("pods", &pod.key(), json!({"phase": "Succeeded"}));
        }
        helm.exit_status()
    });
    assert!(status.success(), "{}", helm.log());
    helm.log()
}

/// Its kind, and its ResourceSet that ours extends.
fn install_rancher_backup(bed: &Bed) {
    bed.management.install(&[schemaless_crd("resources.cattle.io", "ResourceSet", "Cluster")]);
    let full = json!({
        "apiVersion": "resources.cattle.io/v1",
        "kind": "ResourceSet",
        "metadata": {"name": "rancher-resource-set-full"},
        "controllerReferences": [{"apiVersion": "apps/v1", "resource": "deployments", "name": "rancher", "namespace": "cattle-system"}],
        "resourceSelectors": [{"apiVersion": "v1", "kindsRegexp": "^ranchers$"}],
    });
    bed.management.request("POST", RESOURCE_SETS, Some(&full)).unwrap();
}

fn goes_through_its_life(program: &str) {
    let bed = Bed::dedicated(BINARY, None);
    let crds = ["fleetagents", "agentpolicies"].map(|plural| format!("{plural}.fleet-agent-operator.io"));
    crds.iter().for_each(|name| bed.management.delete("customresourcedefinitions", name));
    until("our CRDs are gone", || crds.iter().all(|name| !bed.management.has("customresourcedefinitions", name)));
    bed.management.add(
        "Namespace",
        NAMESPACE,
        json!({"metadata": {"labels": {"pod-security.kubernetes.io/enforce": "restricted"}}}),
    );
    bed.import("edge", json!({}));
    assert_eq!(outcome(&mut bed.command(&["plan"])).0, 2, "plan works before the installation");

    let fleets_crd = || bed.management.get("customresourcedefinitions", "clusters.fleet.cattle.io")["metadata"].clone();
    let (untouched, packages) = (fleets_crd(), scratch_dir("package").display().to_string());
    helm(&bed, program, &["package", "charts/fleet-agent-operator", "-d", &packages]);
    let package = format!("{packages}/fleet-agent-operator-{}.tgz", env!("CARGO_PKG_VERSION"));
    let notes =
        helm(&bed, program, &["install", "fleet-agent-operator", &package, "--set", "image.repository=operator"]);
    assert_contains(&notes, &["only observes"]);
    until("its pod is admitted", || !bed.management.list("pods", NAMESPACE).is_empty());
    let rules = bed.management.get("clusterroles", "fleet-agent-operator")["rules"].clone();
    assert!(rules.items("").iter().all(|rule| rule["verbs"] == json!(["get", "list", "watch"])));
    let observer = bed.operator_from(as_pod(&bed, &bed.management.get("deployments", NAME)));
    observer.wait_for_log("would change");
    drop(observer);

    install_rancher_backup(&bed);
    let values = "mode=takeover,replicas=2,networkPolicy.enabled=true,metrics.dashboard.enabled=true,\
        backup.resourceSet.enabled=true,onUnknownVersion=hand-back";
    helm(
        &bed,
        program,
        &["upgrade", "fleet-agent-operator", "charts/fleet-agent-operator", "--reuse-values", "--set", values],
    );
    assert!(bed.management.has("poddisruptionbudgets", NAME) && bed.management.has("networkpolicies", NAME));
    let resource_set = bed.management.request("GET", &format!("{RESOURCE_SETS}/fleet-agent-operator"), None).unwrap();
    assert_contains(
        &resource_set.to_string(),
        &["^ranchers$", "^agentpolicies$", "^customresourcedefinitions$", "cattle-system"],
    );
    assert_contains(&bed.management.get("deployments", NAME).to_string(), &["--on-unknown-version=hand-back"]);
    assert!(!bed.management.get("clusterroles", "fleet-agent-operator")["rules"].to_string().contains('*'));
    install_fleet_with_bootstrap(&bed);
    let mut operator = bed.operator_from(as_pod(&bed, &bed.management.get("deployments", NAME)));
    let _agents = (bed.agents(), Kubelet::simulating(&bed.management));
    ["edge", "fleet-local/local"].iter().for_each(|name| bed.wait_for_history(name, &[]));
    let own = Enrolment::request(&bed.token("join"), "own", &json!({})).unwrap().wait();
    until_equal(IMAGE, || image(&bed.bundled_workload(&own.cluster)));
    operator.terminate();
    assert!(!operator.log().contains("forbidden"), "{}", operator.log());

    helm(&bed, program, &["uninstall", "fleet-agent-operator"]);
    assert_eq!(
        bed.management.get("leases", "cattle-fleet-system/fleet-agentmanagement-lock").text("/spec/holderIdentity"),
        ""
    );
    assert!(
        bed.management.list("clusterroles", "").iter().all(|role| !role.name().starts_with("fleet-agent-operator"))
    );
    assert!(!bed.report("edge").is_null() && fleets_crd() == untouched);
}

#[test]
fn helm_3_installs_upgrades_and_uninstalls_it() {
    goes_through_its_life("helm3");
}

#[test]
fn helm_4_installs_upgrades_and_uninstalls_it() {
    goes_through_its_life("helm4");
}

#[test]
fn every_pod_is_pinned_to_linux_and_can_come_from_a_mirror() {
    let template = |values: &str| {
        outcome(tool("helm4").arg("template").arg(project_file("charts/fleet-agent-operator")).args(["--set", values]))
    };
    let digest = format!("sha256:{}", "a".repeat(64));
    let mirror = format!(
        "image.registry=mirror.example,image.repository=ops/operator,image.digest={digest},imagePullSecrets[0].name=pull"
    );
    let monitoring = "metrics.serviceMonitor.enabled=true,metrics.prometheusRule.enabled=true,metrics.prometheusRule.runbookURL=https://wiki.example/r";
    let (_, text) =
        template(&format!("{mirror},{monitoring},tolerations[0].key=own,nodeSelector.kubernetes\\.io/os=windows"));
    let workloads: Vec<Value> = documents(&text).into_iter().filter(|object| pod_spec(object).is_object()).collect();
    assert_eq!(workloads.len(), 2);
    for workload in &workloads {
        assert_eq!(image(workload), format!("mirror.example/ops/operator@{digest}"));
        assert_eq!(pod_spec(workload)["imagePullSecrets"], json!([{"name": "pull"}]));
        assert_eq!(pod_spec(workload)["nodeSelector"], json!({"kubernetes.io/os": "linux"}));
        let ranchers = json!({"key": "cattle.io/os", "operator": "Equal", "value": "linux", "effect": "NoSchedule"});
        assert_eq!(pod_spec(workload)["tolerations"], json!([{"key": "own"}, ranchers]));
    }
    assert_contains(&text, &["kind: ServiceMonitor", "https://wiki.example/r#no-leader"]);
    assert_contains(&template("mode=takeover").1, &["Set image.repository"]);
    assert_contains(&template("image.repository=a,mode=seize").1, &["mode"]);
}
