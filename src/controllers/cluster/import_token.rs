//! The token with which an imported agent registers. It exists only while one is about to.

use std::{collections::BTreeMap, time::Duration};

use jiff::Timestamp;

use super::reconciler::Reconciler;
use crate::{
    agent::snapshot::Account,
    api::{Kind, ObjectExt, Token, Write},
    controllers::{credentials, error::Failure, members},
    kubernetes::{RequestError, slots},
    problem::{Cause, Problem},
    registration::objects::{self, TokenValues},
    time,
};

/// An agent may need this long to pull its image and start.
const MIN_REMAINING: Duration = Duration::from_secs(3600);
/// Longer than a token takes when all is well, so that an import shows no passing failure.
const PATIENCE: Duration = Duration::from_secs(10);

impl Reconciler<'_> {
    /// The entries for the agent's bootstrap Secret, from a token that is made if need be.
    pub async fn import_token_values(&self) -> Result<BTreeMap<String, String>, Failure> {
        let (context, key) = (self.context, self.cluster.import_token());
        let deadline = time::after(Timestamp::now(), MIN_REMAINING);
        if let Some(token) = context.caches.tokens.get(&key).filter(|token| token.is_live(deadline)) {
            // The stored values may be from a backup, or from before a new signing key or a new Fleet.
            let (fleet, namespace) = (context.last_good_fleet_or_defaults(), &context.options.system_namespace);
            let mut values = TokenValues::new(&token, namespace, &fleet.config, fleet.version_or_newest());
            values.token = match token.has_values() {
                true => TokenValues::stored_in(context.get(&key).await?.as_ref()).token,
                false => self.published(|| None).await?.token,
            };
            if self.is_import_token(&values.token).await? {
                return Ok(values.entries());
            }
        }
        if let Some(old) = context.caches.tokens.get(&key) {
            context.send(&Write::delete(old.reference())).await?;
        }
        context.send(&Write::create(&objects::import_token(&self.cluster))).await?;
        let (sender, mut receiver) = tokio::sync::oneshot::channel();
        context.awaited_values.lock().retain(|_, sender| !sender.is_closed());
        context.awaited_values.lock().extend(context.caches.tokens.get(&key).map(|new| (new.uid().to_owned(), sender)));
        Ok(self.published(move || receiver.try_recv().ok()).await?.entries())
    }

    /// Whether this is the bearer token of the Cluster's current import token, and works.
    pub async fn is_import_token(&self, bearer: &str) -> Result<bool, RequestError> {
        let caches = &self.context.caches;
        let token = caches.tokens.get(&self.cluster.import_token()).filter(|token| token.is_live(Timestamp::now()));
        let is_current = token.zip(Account::of(bearer)).is_some_and(|(token, account)| {
            let current = caches.member(&Kind::ServiceAccount.id(&token.account()));
            account.secret() == members::token_secret(&token.account())
                && current.is_some_and(|it| it.uid.to_string() == account.uid)
        });
        Ok(is_current && !credentials::is_refused(self.context, bearer).await?)
    }

    /// Its UID, and whether its values are ready.
    pub fn import_token_state(&self) -> Option<(String, bool)> {
        self.context
            .caches
            .tokens
            .get(&self.cluster.import_token())
            .map(|token| (token.uid().to_owned(), token.has_values()))
    }

    /// Waits for the token's values. The token controller hands over those of a new one, which spares a read.
    async fn published(&self, handed_over: impl FnOnce() -> Option<TokenValues>) -> Result<TokenValues, Failure> {
        let (key, tokens) = (self.cluster.import_token(), &self.context.caches.tokens);
        let is_settled =
            |token: Option<&Token>| token.is_some_and(|token| token.has_values() || token.trouble().is_some());
        let _ = slots::lend(slots::PATIENCE, tokio::time::timeout(PATIENCE, tokens.wait_for(&key, is_settled))).await;

        let token = tokens.get(&key);
        let values = match handed_over() {
            _ if token.as_ref().is_none_or(|token| !token.has_values()) => TokenValues::default(),
            Some(values) => values,
            None => TokenValues::stored_in(self.context.get(&key).await?.as_ref()),
        };
        let (id, remedy) = (Kind::ClusterRegistrationToken.id(&key), "Check that kube-controller-manager is running.");
        match token.as_ref().and_then(|token| token.trouble()) {
            _ if !values.token.is_empty() => Ok(values),
            Some(trouble) => Err(Problem { cause: Cause::WaitingForToken, message: trouble.to_owned() }.into()),
            None => Err(Problem::new(Cause::WaitingForToken, id, "it is not ready", remedy).into()),
        }
    }
}
