//! Secrets, and what the cache keeps of them: a little metadata, and never their content.

use std::time::Instant;

use jiff::Timestamp;
use k8s_openapi::{ByteString, api::core::v1::Secret};

use super::{key::Key, member::Member, object::ObjectExt};
use crate::fleet::names;

pub const ACCOUNT_ANNOTATION: &str = "kubernetes.io/service-account.name";
/// Kubernetes adds this in the same write as the token.
pub const ACCOUNT_UID_ANNOTATION: &str = "kubernetes.io/service-account.uid";
/// The API server adds this when a token first authenticates.
pub const LAST_USED_LABEL: &str = "kubernetes.io/legacy-token-last-used";

pub trait SecretExt {
    /// Empty if there is no such entry.
    fn entry(&self, key: &str) -> String;
}

impl SecretExt for Secret {
    fn entry(&self, key: &str) -> String {
        let bytes = self.data.as_ref().and_then(|data| data.get(key));
        bytes.map(|bytes| String::from_utf8_lossy(&bytes.0).into_owned()).unwrap_or_default()
    }
}

pub fn new<'a>(key: &Key, type_: &str, entries: impl IntoIterator<Item = (&'a str, &'a str)>) -> Secret {
    let data = entries.into_iter().map(|(key, text)| (key.to_owned(), ByteString(text.into()))).collect();
    Secret { metadata: key.metadata(), type_: Some(type_.to_owned()), data: Some(data), ..Secret::default() }
}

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
    pub fn of(secret: &impl ObjectExt) -> Self {
        let account_token = secret.annotation(ACCOUNT_ANNOTATION).map(|account| AccountToken {
            created: secret.created(),
            legacy_account: (secret.name() != names::account_secret(account)).then(|| secret.key().sibling(account)),
            account_uid: secret.annotation(ACCOUNT_UID_ANNOTATION).unwrap_or_default().into(),
            used: secret.label(LAST_USED_LABEL).map(|_| Instant::now()),
        });
        let member = Member::of_metadata(secret).map(Box::new);
        Self { revision: secret.revision(), member, account_token: account_token.map(Box::new) }
    }

    /// Keeps the time at which the use was first seen.
    pub fn carry_over(&mut self, old: &Self) {
        if let Some(used) = self.account_token.as_mut().and_then(|token| token.used.as_mut()) {
            *used = old.used().unwrap_or(*used);
        }
    }

    pub fn used(&self) -> Option<Instant> {
        self.account_token.as_ref()?.used
    }

    pub fn legacy_account(&self) -> Option<&Key> {
        self.account_token.as_ref()?.legacy_account.as_ref()
    }
}
