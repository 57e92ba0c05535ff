//! Only tokens that work are sent or published, and no credential in use is revoked.

use crate::support::*;

fn is_accepted(bed: &Bed, token: &str) -> bool {
    bed.management.with_token(token).text("/api").is_ok()
}

#[test]
fn a_new_signing_key_gets_every_token_replaced_unasked() {
    let bed = Bed::dedicated(BINARY, None);
    install_fleet_with_bootstrap(&bed);
    let (operator, agents) = running(&bed, &["edge", "forced"], &[]);
    let _local_agent = Kubelet::simulating(&bed.management);
    agents.freeze("waiting", true);
    bed.import("waiting", json!({}));
    bed.wait_for("waiting", "Registering");
    bed.wait_for(LOCAL, "Ready");
    let old = bed.token("join");
    operator.settle();

    // A forced redeploy comes before any check could have noticed.
    operator.signal("STOP");
    bed.management.replace_signing_key();
    agents.freeze("forced", true);
    bed.management.patch("clusters", "fleet-default/forced", json!({"spec": {"redeployAgentGeneration": 1}}));
    operator.signal("CONT");
    let bootstrap = |name: &str| {
        bed.downstream.try_get("secrets", &format!("{name}/fleet-agent-bootstrap")).ok().map(|it| it.secret("token"))
    };
    assert!(is_accepted(&bed, &until("it is sent a token", || bootstrap("forced"))));

    until("the values are new", || published_token(&bed, "join").is_some_and(|token| is_accepted(&bed, &token)));
    assert!(!is_accepted(&bed, old.text("/token")));
    until("the waiting agent has a live token", || bootstrap("waiting").is_some_and(|token| is_accepted(&bed, &token)));
    ["forced", "waiting"].iter().for_each(|name| agents.freeze(name, false));
    for name in ["edge", "forced", "waiting"] {
        until("its credential works", || credential(&bed, name).works());
        bed.wait_for(name, "Ready");
    }
    until("the local agent is back", || {
        let secret = bed.management.try_get("secrets", &format!("{LOCAL_AGENT}/fleet-agent"));
        secret.is_ok_and(|secret| Credential::from_secret(&secret).works())
    });
    assert_eq!(["edge", "forced"].map(|name| agents.starts(name)), [2, 2]);
}

#[test]
fn values_whose_token_is_gone_are_withdrawn_until_there_is_another() {
    let bed = bed();
    let _operator = bed.operator(&[]);
    bed.token("join");
    bed.management.stop_controllers();
    let account_secret = &bed
        .management
        .list("secrets", &format!("{WORKSPACE}?fieldSelector=type%3Dkubernetes.io/service-account-token"))[0];
    bed.management.delete("secrets", &account_secret.key());
    until("they are withdrawn", || published_token(&bed, "join").is_none());
    assert!(bed.management.get(TOKENS, "fleet-default/join").at("/status/secretName").is_null());
    bed.management.start_controllers();
    until("they are back", || published_token(&bed, "join").is_some_and(|token| is_accepted(&bed, &token)));
}

#[test]
fn where_use_is_not_marked_no_credential_that_may_be_in_use_is_revoked() {
    let bed = Bed::dedicated(BINARY, None);
    bed.management.restart_with("--service-account-lookup=false");
    let operator = bed.operator(&[]);
    let values = bed.token("join");
    let request = || Enrolment::request(&values, "own", &json!({})).unwrap();
    // The agent takes up its first credential and later its third. It never collects the others.
    for _ in 0..2 {
        let in_use = request().wait();
        until("it checks in", || in_use.works() && in_use.check_in(SYSTEM));
        let abandoned = request();
        until("the next is issued", || bed.management.has("secrets", abandoned.secret()));
        operator.settle();
        assert!(in_use.works() && in_use.check_in(SYSTEM));
    }
    assert_eq!(operator.metric("registrations_total result=retired"), 0.0);
}
