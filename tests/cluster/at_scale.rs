//! Restarts with many objects. Tests start in the order of their names, and these should not be the last.

use std::time::Duration;

use jiff::Timestamp;

use crate::support::*;

#[test]
fn a_restart_with_a_hundred_clusters_writes_nothing_but_leases() {
    let bed = bed();
    let names = names("cluster", 100);
    let (mut operator, agents) = running(&bed, &names, &[]);
    assert!(operator.terminate().success());

    let audits = [bed.management.audit(), bed.downstream.audit()];
    let operator = bed.operator(&["--repair-interval=5s"]);
    until_equal(100.0, || operator.metric("agents state=Ready"));
    until("every agent has been looked at", || {
        let looks: Vec<Request> = audits[1].all().into_iter().filter(|request| request.resource == "pods").collect();
        names.iter().all(|name| looks.iter().any(|look| look.namespace == *name))
    });
    drop(operator);
    audits.iter().for_each(assert_untouched);
    assert!(names.iter().all(|name| agents.starts(name) == 1));
}

#[test]
fn a_thousand_tokens_cost_no_writes_while_idle_and_expire_on_time() {
    let bed = bed();
    // Spread out, because Kubernetes reads all of a namespace's RoleBindings before it admits another.
    for workspace in names("workspace", 20) {
        bed.management.add("Namespace", &workspace, json!({}));
        for token in names("token", 50) {
            let key = format!("{workspace}/{token}");
            bed.management.add("ClusterRegistrationToken", &key, json!({"spec": {"ttl": "1h"}}));
        }
    }
    let creation = bed.management.audit();
    let operator = bed.operator(&[]);
    let tokens = within(Duration::from_secs(400), "all are ready", || {
        let is_idle = operator.metric("queue_depth") == 0.0;
        is_idle
            .then(|| bed.management.list(TOKENS, ""))
            .filter(|all| all.iter().all(|token| token["status"]["secretName"].is_string()))
    });
    operator.settle();
    assert!(!creation.writes().iter().any(|request| request.code == 429), "the API server was flooded");
    drop(operator);
    let audit = bed.management.audit();
    let operator = bed.operator(&[]);
    operator.settle();
    assert_untouched(&audit);

    // The garbage collector would only slow the test down.
    drop(operator);
    bed.management.stop_controllers();
    let first = Timestamp::now().as_second() + 15;
    let expiry = |index: usize| first + index as i64 / 50;
    for (index, token) in tokens.iter().enumerate() {
        let created: Timestamp = token.text("/metadata/creationTimestamp").parse().unwrap();
        bed.management.patch(
            TOKENS,
            &token.key(),
            json!({"spec": {"ttl": format!("{}s", expiry(index) - created.as_second())}}),
        );
    }
    let _operator = bed.operator(&[]);
    within(Duration::from_secs(200), "all have expired", || bed.management.list(TOKENS, "?limit=1").is_empty());
    let deletions = audit.writes_to(TOKENS);
    for (index, token) in tokens.iter().enumerate() {
        let of_token = |write: &&Request| write.namespace == token.namespace() && write.name == token.name();
        let deleted = deletions.iter().filter(of_token).find(|write| write.verb == "delete").unwrap();
        let delay = deleted.received.as_second() - expiry(index);
        assert!((0..60).contains(&delay), "{} went {delay}s after its expiry", token.key());
    }
}
