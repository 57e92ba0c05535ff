//! A real agent with a real workload, between two management clusters.

use bed::*;
use serde_json::json;

use crate::{agents::assert_deploys, *};

const WORKLOAD: &str = "app-real/hello";

fn the_former_owners_return_uninstalls_nothing(is_newcomer_fleet: bool) {
    let fleet = Fleet::version(NEWEST);
    let a = fleet.bed(BINARY);
    let b = a.with_other_management(Some(fleet.crds()));
    fleet.install(&b);
    let (_controllers, agents) = ([&a, &b].map(|bed| fleet.controllers(bed)), fleet.agents(&a));
    a.policy(WORKSPACE, json!({"removeAgentOnDelete": true}));
    let former = a.operator(&[]);
    a.import("real", json!({}));
    a.wait_for("real", "Ready");
    drop(former);

    let newcomer =
        (is_newcomer_fleet.then(|| fleet.agent_management(&b)), (!is_newcomer_fleet).then(|| b.operator(&[])));
    b.import("real", json!({}));
    wait_for_check_in(&b, "real");
    assert_deploys(&b, "real", "real");
    wait_until_fleet_rests(&b);
    let (workload, starts) = (a.downstream.get("configmaps", WORKLOAD), agents.starts("real"));

    let (downstream, _former) = (a.downstream.audit(), a.operator(&["--repair-interval=1s"]));
    assert!(a.wait_for("real", "Conflict").contains(&b.management.server));
    until("it has looked ten times", || downstream.all().iter().filter(|read| read.resource == "pods").count() >= 10);
    assert_eq!((downstream.writes(), agents.starts("real")), (vec![], starts));
    assert_eq!(a.downstream.get("configmaps", WORKLOAD).uid(), workload.uid());

    // This is what each return would otherwise do.
    drop(newcomer);
    a.edit("real", json!({"redeployAgentGeneration": 1}));
    assert!(a.wait_for("real", "WouldUninstall").contains("hello-real (in namespace app-real)"));
    assert_eq!(a.downstream.get("configmaps", WORKLOAD).uid(), workload.uid());
    a.annotate("real", "allow-uninstall", json!("true"));
    until("the workload is uninstalled", || !a.downstream.has("configmaps", WORKLOAD));
}

#[test]
fn against_a_second_operator() {
    the_former_owners_return_uninstalls_nothing(false);
}

#[test]
fn against_fleet() {
    the_former_owners_return_uninstalls_nothing(true);
}
