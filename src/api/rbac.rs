//! Short ways to build accounts, rules and bindings.

use k8s_openapi::api::{
    core::v1::ServiceAccount,
    rbac::v1::{ClusterRoleBinding, PolicyRule, Role, RoleBinding, RoleRef, Subject},
};

use super::{key::Key, kind::Kind, object::Object};

pub fn account(key: &Key) -> ServiceAccount {
    ServiceAccount { metadata: key.metadata(), ..ServiceAccount::default() }
}

pub fn rule(group: &str, resources: &[&str], verbs: &[&str]) -> PolicyRule {
    let [groups, resources, verbs] =
        [&[group], resources, verbs].map(|list| list.iter().map(|it| it.to_string()).collect());
    PolicyRule { api_groups: Some(groups), resources: Some(resources), verbs, ..PolicyRule::default() }
}

/// With a `name`, the rule is for the object of that name alone.
pub fn role(key: &Key, rule: PolicyRule, name: Option<&str>) -> Object {
    let rule = PolicyRule { resource_names: name.map(|name| vec![name.to_owned()]), ..rule };
    Role { metadata: key.metadata(), rules: Some(vec![rule]) }.into()
}

/// A ClusterRoleBinding if the key has no namespace.
pub fn binding(key: &Key, role_kind: Kind, role: &str, accounts: &[Key]) -> Object {
    let subject = |account: &Key| Subject {
        kind: Kind::ServiceAccount.to_string(),
        name: account.name().to_owned(),
        namespace: Some(account.namespace().to_owned()),
        api_group: None,
    };
    let (metadata, subjects) = (key.metadata(), Some(accounts.iter().map(subject).collect()));
    let role_ref =
        RoleRef { api_group: role_kind.group().to_owned(), kind: role_kind.to_string(), name: role.to_owned() };
    match key.namespace() {
        "" => ClusterRoleBinding { metadata, role_ref, subjects }.into(),
        _ => RoleBinding { metadata, role_ref, subjects }.into(),
    }
}
