//! Whether the management cluster still accepts a token, and a new one in place of one that it does not.
//!
//! When the service-account signing key is replaced, every token dies and no object changes. Only a
//! TokenReview shows it.

use std::{sync::Once, time::Duration};

use k8s_openapi::api::core::v1::{Secret, ServiceAccount};

use super::{context::Context, error::Failure, members};
use crate::{
    agent::snapshot::Account,
    api::{
        Key, Kind, ObjectExt, SecretExt, Write,
        secret::{ACCOUNT_ANNOTATION, ACCOUNT_UID_ANNOTATION},
    },
    kubernetes::RequestError,
    problem::{Cause, Problem},
    registration::objects,
};

const SECOND_OPINION: Duration = Duration::from_secs(1);

/// Never ask this of a credential that its agent has not used yet: a review counts as a use.
pub async fn is_refused(context: &Context, token: &str) -> Result<bool, RequestError> {
    static WARNING: Once = Once::new();
    if context.signing_keys.vouches_for(token) {
        return Ok(false);
    }
    let mut reply = context.client.accepts_token(token).await;
    // An API server that fails to look the account up also says no, and a refusal costs the token.
    if matches!(reply, Ok(false)) && !context.signing_keys.is_known_dead(token) {
        tokio::time::sleep(SECOND_OPINION).await;
        reply = context.client.accepts_token(token).await;
    }
    match reply {
        Ok(true) => context.signing_keys.note_accepted(token),
        // Observers have no such right, and nor has an operator whose RBAC is from an earlier release.
        Err(error) if error.code() == Some(403) => WARNING.call_once(|| {
            if !context.options.is_observing {
                tracing::warn!("{error}. Dead tokens go unnoticed until the operator may create tokenreviews.");
            }
        }),
        reply => return reply.map(|is_accepted| !is_accepted),
    }
    Ok(false)
}

/// The caches may lag, so an account's absence is confirmed first.
pub async fn account_exists(context: &Context, account: &Account) -> Result<bool, RequestError> {
    let key = account.secret();
    let id = Kind::ServiceAccount.id(&key.sibling(key.name().trim_end_matches("-token")));
    let secret = context.caches.secrets.get(&key);
    let is_known = secret.is_some_and(|it| it.account_token.as_ref().is_some_and(|it| *it.account_uid == account.uid));
    if is_known && context.caches.member(&id).is_some_and(|member| member.uid.to_string() == account.uid) {
        return Ok(true);
    }
    let Some(secret) = context.get::<Secret>(&key).await? else { return Ok(false) };
    let owner = key.sibling(secret.annotation(ACCOUNT_ANNOTATION).unwrap_or_default());
    Ok(context.get::<ServiceAccount>(&owner).await?.is_some_and(|live| live.uid() == account.uid))
}

/// For the token of a credential that an agent has stored. One that names no account is not ours to judge.
pub async fn is_revoked(context: &Context, token: &str) -> Result<bool, RequestError> {
    let Some(account) = Account::of(token) else { return Ok(false) };
    Ok(!account_exists(context, &account).await? || is_refused(context, token).await?)
}

/// The account's token, if the management cluster accepts it. `None` while Kubernetes makes one.
pub async fn live_token(context: &Context, account: &Key) -> Result<Option<String>, Failure> {
    let Some(secret) = members::read_token(context, account).await? else { return Ok(None) };
    let token = secret.entry("token");
    if !is_refused(context, &token).await? {
        return Ok(Some(token));
    }
    // The API server refuses a new token until its own cache has the Secret.
    if members::remaining(secret.created(), members::PATIENCE).is_none() {
        replace(context, account, &secret).await?;
    }
    Ok(None)
}

async fn replace(context: &Context, account: &Key, secret: &Secret) -> Result<(), Failure> {
    if context.signing_keys.note_refused(&secret.entry("token")) {
        tracing::warn!("the management cluster refuses a token that it issued, so all are checked again");
        context.wake_bootstrap();
        context.wake_all_tokens();
        context.wake_all_clusters();
    }
    if !context.signing_keys.book_replacement(account) {
        let (id, fault) = (secret.id(), "the API server refuses the token, though it is new");
        let remedy = "Check that kube-controller-manager signs with a key that the API server knows.";
        return Err(Problem::new(Cause::WaitingForToken, id, fault, remedy).into());
    }
    context.send(&Write::delete(secret.reference())).await?;
    let account_uid = secret.annotation(ACCOUNT_UID_ANNOTATION).unwrap_or_default();
    context.send(&Write::create(&objects::account_secret(account, account_uid))).await?;
    Ok(())
}
