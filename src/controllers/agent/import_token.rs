//! The token with which an imported agent registers. It exists only while one is about to.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;
use tokio::sync::oneshot;

use super::link;
use crate::{
    agent::{observed::Account, render::TokenValues},
    api::{Kind, Write, cluster::Cluster, token::Token},
    controllers::{Context, context::Failure, credentials, members},
    enrolment::objects,
    json::JsonExt,
    problem::{Cause, Problem},
    runtime::{error::RequestError, queue::Slot},
};

/// An agent may need this long to pull its image and start.
const MIN_REMAINING: Duration = Duration::from_secs(3600);
/// Longer than a token takes when all is well, so that an import shows no passing failure.
const PATIENCE: Duration = Duration::from_secs(10);

pub async fn values(context: &Context, cluster: &Cluster, slot: &mut Slot) -> Result<TokenValues, Failure> {
    let deadline = Timestamp::now().checked_add(MIN_REMAINING).unwrap_or(Timestamp::MAX);
    if context.caches.tokens.get(&cluster.import_token()).is_some_and(|token| token.is_live(deadline)) {
        let values = published(context, cluster, None, slot).await?;
        // They may be from a backup, or from before a new signing key.
        if is_live(context, cluster, values.get("token").map_or("", String::as_str)).await? {
            return Ok(values);
        }
    }
    if let Some(old) = context.caches.tokens.get(&cluster.import_token()) {
        context.send(&Write::delete_by_uid(Kind::ClusterRegistrationToken.id(&old.key), &old.uid)).await?;
    }
    let created = context.send(&Write::Create(objects::import_token(cluster))).await?;
    published(context, cluster, Some(context.new_values.expect(created.uid())), slot).await
}

/// Whether this is the bearer token of the Cluster's current import token, and works.
pub async fn is_live(context: &Context, cluster: &Cluster, bearer: &str) -> Result<bool, RequestError> {
    let caches = &context.caches;
    let token = caches.tokens.get(&cluster.import_token()).filter(|token| token.is_live(Timestamp::now()));
    let is_current = token.zip(Account::of(bearer)).is_some_and(|(token, account)| {
        let current = caches.member(&Kind::ServiceAccount.id(&token.account()));
        account.secret == members::token_secret(&token.account())
            && current.is_some_and(|sa| sa.uid.to_string() == account.uid)
    });
    Ok(is_current && !credentials::is_refused(context, bearer).await?)
}

/// Waits for the token's values. `handed_over` has those of a token that we have just made.
async fn published(
    context: &Context,
    cluster: &Cluster,
    handed_over: Option<oneshot::Receiver<Value>>,
    slot: &mut Slot,
) -> Result<TokenValues, Failure> {
    let (key, tokens) = (cluster.import_token(), &context.caches.tokens);
    let is_settled = |token: Option<&Token>| token.is_some_and(|t| !t.status_secret.is_empty() || t.trouble.is_some());
    let _ = slot.lend(link::PATIENCE, tokio::time::timeout(PATIENCE, tokens.wait_for(&key, is_settled))).await;

    let token = tokens.get(&key);
    let values = match handed_over.and_then(|mut values| values.try_recv().ok()) {
        _ if token.as_ref().is_none_or(|token| token.status_secret.is_empty()) => None,
        Some(values) => Some(values),
        None => Some(objects::stored_values(context.read(&Kind::Secret.id(&key)).await?.as_ref())),
    };
    let Some(values) = values.filter(|values| !values.text("/token").is_empty()) else {
        let (id, remedy) = (Kind::ClusterRegistrationToken.id(&key), "Check that kube-controller-manager is running.");
        return Err(match token.and_then(|token| token.trouble.clone()) {
            Some(trouble) => Problem { cause: Cause::WaitingForToken, message: trouble.into() },
            None => Problem::new(Cause::WaitingForToken, id, "it is not ready", remedy),
        }
        .into());
    };
    let entries = values.as_object().into_iter().flatten();
    Ok(entries.filter_map(|(name, value)| Some((name.clone(), value.as_str()?.to_owned()))).collect())
}
