//! ClusterRegistrationTokens: their values, their expiry and their clean-up.

use jiff::{SignedDuration, Timestamp};

use crate::support::*;

#[test]
fn values_follow_the_config_but_hold_a_blank_url() {
    let bed = bed();
    let operator = bed.operator(&[]);
    let values = bed.token("join");
    let keys: Vec<&String> = values.as_object().unwrap().keys().collect();
    assert_eq!(
        keys,
        ["apiServerCA", "apiServerURL", "clusterNamespace", "systemRegistrationNamespace", "token", "tokenName"]
    );
    let url = || yaml(&bed.management.get("secrets", "fleet-default/join").secret("values"))["apiServerURL"].clone();
    bed.configure(json!({"apiServerURL": bed.other_url()}));
    until_equal(bed.other_url(), url);

    drop(operator);
    bed.configure(json!({"apiServerURL": ""}));
    let (audit, operator) = (bed.management.audit(), bed.operator(&[]));
    operator.settle();
    assert_untouched(&audit);

    bed.management.delete(TOKENS, "fleet-default/join");
    until("its objects are gone", || {
        ["secrets", "roles", "rolebindings"].iter().all(|kind| bed.management.list(kind, WORKSPACE).is_empty())
    });
}

#[test]
fn a_missing_or_bad_ttl_is_handled_as_configured() {
    let bed = bed();
    bed.management.add("ClusterRegistrationToken", "fleet-default/eternal", json!({}));
    bed.management.add("ClusterRegistrationToken", "fleet-default/typo", json!({"spec": {"ttl": "1d"}}));
    let operator = bed.operator(&[]);
    until_equal(json!({"secretName": "eternal"}), || {
        bed.management.get(TOKENS, "fleet-default/eternal")["status"].clone()
    });
    until("the typo is reported", || {
        bed.events("InvalidToken").iter().any(|event| event.contains("spec.ttl is not a duration"))
    });
    drop(operator);

    let mut command = bed.run_command(&[]);
    command.env("FLEET_REGISTRATION_TOKEN_TTL_REQUIRED", "true");
    let _operator = bed.operator_from(command);
    until("the eternal one is gone", || !bed.management.has(TOKENS, "fleet-default/eternal"));
}

#[test]
fn a_token_never_overwrites_someone_elses_secret() {
    let bed = bed();
    bed.management.add("Secret", "fleet-default/taken", json!({"stringData": {"values": "mine"}}));
    bed.management.add("ClusterRegistrationToken", "fleet-default/taken", json!({}));
    let _operator = bed.operator(&[]);
    until("the conflict is reported", || !bed.events("Conflict").is_empty());
    assert_eq!(bed.management.get("secrets", "fleet-default/taken").secret("values"), "mine");
}

#[test]
fn a_token_that_waited_for_the_operator_gets_no_warning_about_kubernetes() {
    let bed = bed();
    let early = bed.management.add("ClusterRegistrationToken", "fleet-default/early", json!({"spec": {"ttl": "1h"}}));
    bed.management.backdate(early, Timestamp::now() - SignedDuration::from_mins(5));
    let token = || bed.management.get(TOKENS, "fleet-default/early");
    let operator = bed.operator(&[]);
    until("it is ready", || token().at("/status/secretName").is_string());
    operator.settle();
    assert_eq!(bed.events("WaitingForToken").len(), 0);
}
