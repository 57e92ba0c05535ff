//! Checks our arithmetic against results known from Fleet.

use base64::prelude::{BASE64_STANDARD, Engine as _};
use serde_json::{Value, json};

use super::{duration::GoDuration, gojson, hashes, image, names, objectset, schemas};
use crate::json::JsonExt;

pub fn cases(table: &str) -> Vec<Value> {
    let tables: Value = serde_json::from_str(include_str!("../../tests/data/fleet-vectors.json")).unwrap();
    let cases = tables[table].as_array().unwrap().clone();
    assert!(!cases.is_empty());
    cases
}

fn check<T: Into<Value>>(table: &str, compute: impl Fn(&Value) -> T) {
    for case in cases(table) {
        assert_eq!(compute(&case["input"]).into(), case["expected"], "{table} of {}", case["input"]);
    }
}

#[test]
fn names_match_fleet() {
    check("safeConcatName", |parts| names::join(&parts.items("").iter().map(|p| p.text("")).collect::<Vec<_>>()));
    check("keyHash", |text| names::key_hash(text.text("")));
    check("clusterNamespace", |c| names::cluster_namespace(c["namespace"].text(""), c["name"].text("")));
    check("generatedClusterName", |c| names::self_registered_cluster(c["clientID"].text("")));
    check("registrationSecretName", |c| names::credential_secret(c["clientID"].text(""), c["clientRandom"].text("")));
    check("systemRegistrationNamespace", |namespace| names::registration_namespace(namespace.text("")));
    check("agentSetID", |c| names::agent_set(c["specAgentNamespace"].text("")));
    check("importTokenNames", |c| {
        let token = names::import_token(c["cluster"].text(""));
        let account = names::account(&token, c["tokenUID"].text(""));
        json!({
            "token": token,
            "serviceAccount": account,
            "serviceAccountSecret": names::account_secret(&account),
            "role": names::join(&[&account, "role"]),
            "roleBinding": names::join(&[&account, "to", "role"]),
            "creds": names::join(&[&account, "creds"]),
        })
    });
}

#[test]
fn hashes_match_fleet() {
    check("objectSetHash", |c| {
        objectset::hash(c["id"].text(""), c["ownerGVK"].text(""), c["ownerName"].text(""), c["ownerNamespace"].text(""))
    });
    check("apiServerCAHash", |c| {
        hashes::api_server_ca(c["base64"].as_str().map(|text| BASE64_STANDARD.decode(text).unwrap()).as_deref())
    });
    for case in cases("statusHash") {
        let field = case["statusField"].text("").trim_end_matches("Hash");
        let of = match field {
            "agentEnvVars" => &schemas::ENV,
            "agentTolerations" => &schemas::TOLERATIONS,
            "agentAffinity" => &schemas::AFFINITY,
            "agentResources" => &schemas::RESOURCES,
            _ => &schemas::SCHEDULING,
        };
        let value = gojson::canonical(&case["input"][field], of).unwrap();
        if let Some(bytes) = case["json"].as_str() {
            assert_eq!(gojson::encode(&value, of), bytes);
        }
        assert_eq!(hashes::spec_field(&value, of).unwrap_or_default(), case["expected"].text(""), "{case}");
    }
}

#[test]
fn tolerations_sort_as_in_fleet() {
    check("tolerationSort", |tolerations| hashes::sorted_tolerations(tolerations.items("")));
}

#[test]
fn quantities_and_durations_match_fleet() {
    check("quantity", |quantity| gojson::quantity(quantity).unwrap().canonical());
    check("duration", |text| text.text("").parse::<GoDuration>().ok().map(|duration| duration.to_string()));
}

#[test]
fn images_match_fleet() {
    check("agentImage", |c| {
        image::with_private_registry(
            c["agentImage"].text(""),
            c["systemDefaultRegistry"].text(""),
            c["privateRepoURL"].text(""),
        )
    });
}
