//! Many objects, large objects, and many slow clusters.

use std::{net::TcpListener, process::Command, time::Duration};

use super::import_behind;
use crate::support::*;

#[test]
fn evicted_pods_are_not_read() {
    let bed = bed();
    let (_operator, agents) = running(&bed, &["edge"], &[OFTEN]);
    // The stand-in for the kubelet would start these pods again.
    drop(agents);
    let env: Vec<Value> = names("V", 150).iter().map(|name| json!({"name": name, "value": "1"})).collect();
    for key in names("edge/evicted", 200) {
        bed.downstream.add("Pod", &key, json!({"metadata": {"labels": {"app": "fleet-agent"}}, "spec": {"containers": [{"name": "a", "image": "a", "env": env}]}}));
        bed.downstream.set_status("pods", &key, json!({"phase": "Failed", "reason": "Evicted"}));
    }
    bed.downstream.delete("networkpolicies", "edge/default-allow-all");
    until("it is repaired", || bed.downstream.has("networkpolicies", "edge/default-allow-all"));
    bed.wait_for("edge", "Ready");
}

#[test]
fn a_start_and_a_command_take_large_objects_a_few_at_a_time() {
    let bed = Bed::dedicated(BINARY, None);
    bed.import("edge", json!({}));
    for name in names("large", 200) {
        let spec = json!({"clientID": name, "clientRandom": name, "clusterLabels": {"a": "x".repeat(1_000_000)}});
        bed.management.add("ClusterRegistration", &format!("{WORKSPACE}/{name}"), json!({"spec": spec}));
    }
    let (operator, _agents) = (bed.operator(&[]), bed.agents());
    bed.wait_for("edge", "Ready");
    // Each refusal is written onto its registration, which takes a busy machine longer than the usual wait.
    within(Duration::from_mins(5), "all are answered", || operator.metric("queue_depth") == 0.0);
    operator.settle();
    let peak = operator.memory_mib("VmHWM");
    assert!(peak < 128.0, "{peak} MiB");
    succeeds(&mut bed.command(&["plan"]));
}

#[test]
fn a_healthy_import_does_not_queue_behind_slow_clusters() {
    let bed = bed();
    let slow = names("slow", 128);
    let proxies: Vec<Proxy> =
        slow.iter().map(|name| import_behind(&bed, name, |_| Fault::Delay(Duration::from_secs(1)))).collect();
    let _operator = bed.operator(&[]);
    until("enough to fill all slots are past their first reply", || {
        proxies.iter().filter(|proxy| proxy.connections() > 1).count() >= 16
    });
    bed.import("edge", json!({}));
    // The benchmark holds it to 2 seconds. Here other tests share the machine.
    within(Duration::from_secs(10), "it is deployed", || !bed.deployment("edge").is_null());
}

#[test]
fn running_out_of_file_descriptors_is_not_blamed_on_the_cluster() {
    let (bed, silence) = (bed(), TcpListener::bind("127.0.0.1:0").unwrap());
    let server = Api::new(&format!("https://{}", silence.local_addr().unwrap()), &bed.downstream.ca, "token");
    for name in names("dead", 60) {
        bed.kubeconfig_secret(&name, json!({"value": server.kubeconfig().to_string()}));
        bed.add_cluster(&name, json!({}));
    }
    let (plain, mut limited) = (bed.run_command(&[]), Command::new("/bin/sh"));
    limited.args(["-c", "ulimit -n 80; exec \"$0\" \"$@\""]).arg(plain.get_program()).args(plain.get_args());
    limited.env_clear().envs(plain.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let _operator = bed.operator_from(limited);
    until("a Cluster says so", || {
        let reports = bed.management.list("fleetagents", "");
        let mut ready = reports.iter().map(|report| report.condition("Ready"));
        ready.any(|it| {
            it["reason"] == "ManagementError" && it.text("/message").contains("file descriptors. Raise the limit")
        })
    });
}
