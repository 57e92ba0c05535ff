//! `make upgrade`: an earlier release hands a fleet over to this one, beside real Fleet. No agent may restart.

use std::process::Command;

use bed::*;
use serde_json::{Value, json};

const FLAGS: [&str; 1] = ["--repair-interval=1s"];

/// The first has Fleet's real agent, and the others a simulated one.
fn imported() -> [(&'static str, Value); 4] {
    let tolerations = json!([{"key": "z", "operator": "Exists"}, {"key": "a", "operator": "Exists"}]);
    [
        ("real", json!({"agentTolerations": tolerations, "agentResources": {"limits": {"memory": "1024Mi"}}})),
        ("plain", json!({})),
        ("proxied", json!({"agentEnvVars": [{"name": "NO_PROXY", "value": ".svc"}], "hostNetwork": true})),
        ("mirrored", json!({"privateRepoURL": "mirror.example"})),
    ]
}

/// What a restart, a new registration or a new Bundle would change.
fn identities(bed: &Bed) -> Vec<String> {
    let lists = [
        bed.downstream.list("pods", ""),
        bed.downstream.list("replicasets", ""),
        bed.management.list("clusterregistrations", ""),
        bed.management.list("bundles", ""),
    ];
    let identity = |it: &Value| format!("{} {} {}", it.key(), it.uid(), it.at("/metadata/generation"));
    lists.iter().flatten().map(identity).collect()
}

fn main() {
    let arguments: Vec<String> = std::env::args().collect();
    let [_, old, new] = &arguments[..] else { panic!("usage: upgrade OLD_BINARY NEW_BINARY") };
    let fleet = Fleet::version("v0.16.1");
    let bed = fleet.bed(new);
    let (_controllers, agents) = (fleet.controllers(&bed), fleet.agents(&bed));
    let (usual, mut earlier) = (bed.run_command(&FLAGS), Command::new(old));
    earlier.env_clear().args(usual.get_args()).envs(usual.get_envs().filter_map(|(name, value)| Some((name, value?))));
    let mut earlier = bed.operator_from(earlier);

    bed.policy(SYSTEM, json!({"env": [{"name": "GOMEMLIMIT", "value": "900MiB"}]}));
    bed.install_by_hand(&fleet.image(), SYSTEM, &bed.token("join"));
    let own = until("its Cluster appears", || bed.management.list("clusters", "").pop()).name().to_owned();
    let names = imported().map(|(name, spec)| bed.import(name, spec).name().to_owned());
    // Applying its own Bundle may restart an agent.
    until("the real agents are at rest", || bed.has_applied_its_bundle("real") && bed.has_applied_its_bundle(&own));
    names.iter().chain([&own]).for_each(|name| drop(bed.wait_for(name, "Ready")));
    until_equal(names.len() + 1, || bed.downstream.list("pods", "").len());
    earlier.settle();

    // As in a rolling update, the new replica is there before the old one ends.
    let (before, downstream, management) = (identities(&bed), bed.downstream.audit(), bed.management.audit());
    let operator = Operator::start(bed.run_command(&FLAGS));
    assert!(earlier.terminate().success());
    operator.wait_for_log("started");
    let (checks, is_a_whole_check) = (bed.downstream.audit(), |it: &&Request| it.resource == "namespaces");
    for name in &names {
        until("it is checked", || {
            checks.all().iter().filter(is_a_whole_check).filter(|it| it.name == *name).count() >= 3
        });
    }
    names.iter().chain([&own]).for_each(|name| drop(bed.wait_for(name, "Ready")));
    assert_eq!(identities(&bed), before);
    assert_eq!((downstream.writes(), management.writes_to("bundles")), (vec![], vec![]));
    println!("None of {} agents has restarted. Writes to the management cluster:", names.len() + 1);
    management.writes().iter().for_each(|write| println!("  {} {} {}", write.verb, write.resource, write.name));

    let starts = [agents.starts("real"), agents.starts(SYSTEM)];
    bed.policy(SYSTEM, json!({"env": [{"name": "GOMEMLIMIT", "value": "800MiB"}]}));
    bed.wait_for_history("real", &["Rollout env"]);
    until_equal(starts.map(|count| count + 1), || [agents.starts("real"), agents.starts(SYSTEM)]);
    println!("The next change has reached both real agents.");
}
