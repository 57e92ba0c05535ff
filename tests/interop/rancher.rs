//! The real agent as Rancher's local one, which also applies the workload that the operator makes anew.

use bed::*;

use crate::*;

#[test]
fn the_local_workload_is_made_anew_with_one_restart_and_stays_helms() {
    let fleet = Fleet::version(NEWEST);
    let mut bed = fleet.bed(BINARY);
    bed.downstream = bed.management.clone();
    let rancher = Rancher::install(&bed, NEWEST);
    let (_controllers, _operator, agents) = (fleet.controllers(&bed), bed.operator(&[]), fleet.agents(&bed));
    rancher.add_cluster("local");
    let is_helms = || bed.deployment(LOCAL_AGENT).at("/metadata/labels")["app.kubernetes.io/managed-by"] == "Helm";
    until("it has applied its Bundle", || is_helms() && bed.cluster(LOCAL).condition("Ready")["status"] == "True");
    let old = bed.deployment(LOCAL_AGENT);

    rancher.force_update("local");
    bed.wait_for_history(LOCAL, &["Reregister redeployAgentGeneration"]);
    wait_until_fleet_rests(&bed);
    until_equal("True", || bed.cluster(LOCAL).condition("Ready")["status"].clone());
    assert!(bed.deployment(LOCAL_AGENT).uid() != old.uid() && is_helms());
    assert_eq!((agents.starts(LOCAL_AGENT), bed.management.list("replicasets", LOCAL_AGENT).len()), (2, 1));
}
