//! Under steady churn, memory, file descriptors and object counts stay flat.

use std::time::{Duration, Instant};

use super::scale;
use crate::support::*;

/// Clusters come under new names, change, register again and go.
fn round(bed: &Bed, values: &Value, number: u32) {
    let names = ["a", "b"].map(|place| (format!("{place}{number}"), place));
    for (name, place) in &names {
        bed.import(name, json!({"agentNamespace": place}));
    }
    let own = Enrolment::request(values, &format!("own{number}"), &json!({})).unwrap().wait();
    until("it checks in", || own.check_in(SYSTEM));
    for ((name, _), edit) in names.iter().zip([json!({"hostNetwork": true}), json!({"redeployAgentGeneration": 1})]) {
        bed.wait_for(name, "Ready");
        bed.edit(name, edit);
    }
    bed.edit("steady", json!({"agentEnvVars": [{"name": "ROUND", "value": number.to_string()}]}));
    bed.management.delete("clusters", &own.cluster);
    for (name, _) in &names {
        bed.wait_for(name, "Ready");
        bed.management.delete("clusters", &format!("{WORKSPACE}/{name}"));
        until("it is gone", || bed.cluster(name).is_null());
        bed.management.delete("secrets", &format!("{WORKSPACE}/{name}-kubeconfig"));
    }
}

#[test]
fn memory_files_and_objects_stay_flat() {
    let bed = bed();
    bed.policy(WORKSPACE, json!({"removeAgentOnDelete": true}));
    let mut command = bed.run_command(&["--repair-interval=5s", "--cluster-metrics"]);
    // The allocator would keep freed pages for a while, which blurs the samples.
    command.env("MIMALLOC_PURGE_DELAY", "0");
    let (operator, _agents) = (bed.operator_from(command), bed.agents());
    bed.import("steady", json!({}));
    bed.wait_for("steady", "Ready");
    let values = bed.token("join");
    // Connection pools and tables reach their working size here, before the first sample.
    round(&bed, &values, 0);
    let (started, duration) = (Instant::now(), Duration::from_secs(60 * scale("SOAK_MINUTES", 0)));
    let (mut rounds, mut samples) = (0, Vec::new());
    for third in 1..=if duration.is_zero() { 2 } else { 3 } {
        loop {
            rounds += 1;
            round(&bed, &values, rounds);
            if started.elapsed() >= duration * third / 3 {
                break;
            }
        }
        until_equal(1, || {
            bed.management.list("namespaces", "").iter().filter(|n| n.name().starts_with("cluster-")).count()
        });
        operator.settle();
        let counts =
            || snapshot(&bed).into_iter().filter(|(field, _)| field.starts_with("number of")).collect::<Vec<_>>();
        if let Some((_, _, first)) = samples.first() {
            until_equal(Vec::clone(first), counts);
        }
        let sample = (operator.memory_mib("RssAnon"), operator.open_files(), counts());
        let objects: u64 = sample.2.iter().filter_map(|(_, count)| count.as_u64()).sum();
        println!(
            "after {:.0?} and {rounds} rounds: {:.2} MiB of heap, {} files, {objects} objects",
            started.elapsed(),
            sample.0,
            sample.1
        );
        samples.push(sample);
    }
    let (first, last) = (&samples[0], &samples[samples.len() - 1]);
    assert!(last.0 < first.0 * 1.1 && last.1 <= first.1 + 8);
    assert!(
        operator.metrics().lines().filter(|line| line.contains("cluster=\"")).all(|line| line.contains("\"steady\""))
    );
}
