//! What we keep of Secrets and Namespaces: a little metadata, and never a Secret's content.

use std::time::Instant;

use jiff::Timestamp;

use super::{Key, RawObject, member::Member};
use crate::fleet::{keys, names};

pub const ACCOUNT_ANNOTATION: &str = "kubernetes.io/service-account.name";
/// Kubernetes adds this in the same write as the token.
pub const ACCOUNT_UID_ANNOTATION: &str = "kubernetes.io/service-account.uid";
/// The API server adds this when a token first authenticates.
pub const LAST_USED_LABEL: &str = "kubernetes.io/legacy-token-last-used";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SecretMeta {
    pub revision: u64,
    pub member: Option<Box<Member>>,
    pub account_token: Option<Box<AccountToken>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AccountToken {
    pub created: Timestamp,
    /// Empty until Kubernetes has filled in the token.
    pub account_uid: Box<str>,
    /// The account, if the Secret has one of the random names that Kubernetes gave until 1.23.
    pub legacy_account: Option<Key>,
    /// When we learnt that the token has been used.
    pub used: Option<Instant>,
}

impl SecretMeta {
    pub fn legacy_account(&self) -> Option<&Key> {
        self.account_token.as_ref()?.legacy_account.as_ref()
    }

    pub fn from_raw(raw: &RawObject, previous: Option<&Self>) -> Self {
        let key = raw.key();
        let known_use = previous.and_then(|old| old.account_token.as_ref()?.used);
        let account_token = raw.annotation(ACCOUNT_ANNOTATION).map(|account| AccountToken {
            created: raw.created(),
            legacy_account: (key.name() != names::account_secret(account)).then(|| key.sibling(account)),
            account_uid: raw.annotation(ACCOUNT_UID_ANNOTATION).unwrap_or_default().into(),
            used: raw.label(LAST_USED_LABEL).map(|_| known_use.unwrap_or_else(Instant::now)),
        });
        Self {
            revision: raw.revision(),
            member: Member::from_raw(raw).map(Box::new),
            account_token: account_token.map(Box::new),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamespaceMeta {
    pub uid: Box<str>,
    pub is_deleting: bool,
    /// The Cluster for which it was created.
    pub cluster: Option<Key>,
}

impl NamespaceMeta {
    pub fn from_raw(raw: &RawObject) -> Self {
        let cluster = raw.annotation(keys::CLUSTER_NAMESPACE).zip(raw.annotation(keys::CLUSTER));
        Self {
            uid: raw.uid().into(),
            is_deleting: raw.is_deleting(),
            cluster: cluster
                .filter(|_| raw.label(keys::MANAGED) == Some("true"))
                .map(|(workspace, name)| Key::new(workspace, name).shared()),
        }
    }
}
