//! `make demo`: the operator's main job on two real control planes, which are removed when it ends.

use std::io::IsTerminal as _;

use bed::{Audit, Bed, Plane, tool};
use serde_json::json;

fn step(text: &str) {
    println!("\n== {text}");
}

fn show_writes(place: &str, audit: &Audit) {
    let changes = audit.changes();
    println!("Writes to the {place} cluster, from its audit log: {}", changes.len());
    changes.iter().for_each(|change| println!("  {change}"));
}

fn kubectl(plane: &Plane) -> std::process::Command {
    let mut command = tool("kubectl");
    command.arg("--kubeconfig").arg(plane.kubeconfig_file(plane));
    command
}

fn show_fleet(bed: &Bed) {
    println!("$ kubectl get fleetagents -A");
    let cache = bed::scratch_dir("kubectl");
    assert!(
        kubectl(&bed.management)
            .arg("--cache-dir")
            .arg(cache)
            .args(["get", "fleetagents", "-A"])
            .status()
            .unwrap()
            .success()
    );
}

fn main() {
    let binary = std::env::args().nth(1).expect("the first argument is the operator's binary");
    step("Starting a management and a downstream control plane, and the operator");
    let bed = Bed::dedicated(binary, None);
    let mut operator = bed.operator(&[]);
    println!("There are no nodes, so a small stand-in plays the agent's pod.");
    let _agents = bed.agents();

    step("Importing a cluster: one Cluster and one kubeconfig Secret");
    let downstream = bed.downstream.audit();
    bed.import("edge", json!({}));
    bed.wait_for("edge", "Ready");
    operator.settle();
    show_writes("downstream", &downstream);
    show_fleet(&bed);

    step("Restarting the operator");
    operator.terminate();
    let (management, downstream) = (bed.management.audit(), bed.downstream.audit());
    let operator = bed.operator(&[]);
    operator.settle();
    show_writes("management", &management);
    show_writes("downstream", &downstream);

    step("Changing agentImage in the fleet-controller ConfigMap");
    bed.configure(json!({"agentImage": "rancher/fleet-agent:v0.16.2"}));
    bed.wait_for_history("edge", &["Rollout image"]);
    operator.settle();
    show_writes("downstream", &downstream);
    println!("Event: {}", bed.events("Rollout").join("\n"));
    show_fleet(&bed);

    step("Asking why the agent restarted: fleet-agent-operator explain edge");
    assert!(bed.command(&["explain", "edge"]).status().unwrap().success());

    if !std::io::stdin().is_terminal() {
        return;
    }
    step("Look around, in another terminal");
    for (plane, arguments) in [
        (&bed.management, "-n fleet-default get fleetagent edge -o yaml"),
        (&bed.management, "-n fleet-default get events"),
        (&bed.downstream, "-n edge get deployment,pods,secrets"),
    ] {
        let command = kubectl(plane);
        let words = std::iter::once(command.get_program()).chain(command.get_args());
        println!("{} {arguments}", words.collect::<Vec<_>>().join(" ".as_ref()).display());
    }
    println!("curl {}/metrics", operator.http.server);
    println!("\nPress Enter to stop and clean up.");
    let _ = std::io::stdin().read_line(&mut String::new());
}
