//! ClusterRegistrationTokens: an account that may ask to register, its values Secret, and its expiry.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use k8s_openapi::api::core::v1::Secret;
use serde_json::{Value, json};

use super::{
    context::Context,
    credentials,
    error::{Failure, RETRY, Requeue, set_aside},
    failures::Source,
    members,
};
use crate::{
    api::{Key, Kind, Object, ObjectExt, Token, Write, token::Lifetime},
    digest::Digest,
    kubernetes::RequestError,
    problem::{Cause, Problem},
    registration::objects::{self, TokenValues},
    time,
};

/// How soon a new signing key is noticed, unless the repair interval is shorter.
const KEY_CHECK_PERIOD: Duration = Duration::from_secs(30);

/// No watch shows that a signing key has died. The oldest token is the first to die with one, so it
/// is checked again and again, for ever. Its refusal has all others checked.
pub async fn check_oldest(context: &Context) {
    let caches = &context.caches;
    let issued = |token: &Arc<Token>| {
        let secret = caches.secrets.get(&members::token_secret(&token.account())).filter(|_| token.has_values())?;
        Some((secret.account_token.as_ref()?.created, token.key()))
    };
    loop {
        if let Some((_, key)) = caches.tokens.values().iter().filter_map(issued).min() {
            doubt(context, &key);
            context.runners.tokens.wake(&key);
        }
        tokio::time::sleep(KEY_CHECK_PERIOD.min(context.options.repair_interval)).await;
    }
}

/// Has the token's values checked again.
fn doubt(context: &Context, key: &Key) {
    context.checked_values.lock().extend(context.caches.tokens.get(key).map(|_| (key.shared(), Digest::default())));
}

pub async fn reconcile(token: Arc<Token>, context: Arc<Context>) -> Requeue {
    let (began, result) = (Instant::now(), keep(&token, &context).await);
    // A refusal reaches the Cluster through the token's annotation.
    let failure = result.as_ref().err().filter(|_| context.caches.tokens.get(&token.key()).is_some());
    if let Some(cluster) = &token.cluster {
        context.note_outcome(cluster, Source::Token, began, failure.cloned().map(Failure::Transient));
    }
    result
}

async fn keep(token: &Token, context: &Context) -> Requeue {
    let now = Timestamp::now();
    let fleet = context.last_good_fleet_or_defaults();
    let needs_ttl = *fleet.installation().tuned(|tuning| tuning.token_ttl_required, false);
    if token.is_deleting() {
        return Ok(None);
    }
    if token.expiry().map_or(needs_ttl && token.lifetime != Lifetime::Invalid, |end| end <= now) {
        let why = if token.expiry().is_some() { "expired" } else { "no TTL, which is required" };
        tracing::info!("the token has {why}");
        return context.send(&Write::delete(token.reference())).await.map(|_| None);
    }

    let (problem, retry) = match set_aside(provide(context, token).await)? {
        Ok(true) => (None, None),
        Ok(false) => members::missing_token(context, &token.account(), token.created()),
        Err(problem) => (Some(problem), Some(RETRY)),
    };
    if problem.as_ref().is_some_and(|problem| problem.cause == Cause::WaitingForToken) {
        withdraw_values(context, token).await?;
    }
    members::show_trouble(context, token.reference(), token.trouble(), problem.as_ref()).await?;
    let until_expiry = token.expiry().map(|end| time::until(end, Timestamp::now()).unwrap_or_default());
    Ok(retry.into_iter().chain(until_expiry).min())
}

/// Returns `false` while Kubernetes has not filled in the account's token.
async fn provide(context: &Context, token: &Token) -> Result<bool, Failure> {
    let id = token.id();
    if token.lifetime == Lifetime::Invalid {
        let fault = "spec.ttl is not a duration";
        return Err(Problem::new(Cause::InvalidToken, id, fault, "Write it like 240h or 90m.").into());
    }
    let access = objects::token_access(token);
    let [account, permissions @ ..] = &access;
    members::ensure(context, account).await?;
    let is_filled = members::request_member_token(context, &token.account()).await?;
    for permission in permissions {
        members::ensure(context, permission).await?;
    }
    // This also removes the Role with which older Fleets let a token read every agent's credential.
    let wanted: Vec<_> = access.iter().map(Object::id).chain([Kind::Secret.id(&token.key())]).collect();
    let unwanted = context.caches.members_of(&id).into_iter().filter(|(id, _)| !wanted.contains(id));
    for write in unwanted.filter_map(|(id, member)| member.removal(id)) {
        context.send(&write).await?;
    }
    if !is_filled {
        // A new Secret for the same account may hold another token.
        doubt(context, &token.key());
    }
    if !is_filled || !write_values(context, token).await? {
        return Ok(false);
    }
    if token.status.secret_name != token.name() || token.status.expires != token.stated_expiry() {
        let status = json!({"secretName": token.name(), "expires": token.stated_expiry().map(time::format)});
        write_status(context, token, status).await?;
    }
    Ok(true)
}

/// On a successor, the status would vouch for this token's values.
async fn write_status(context: &Context, token: &Token, status: Value) -> Result<(), RequestError> {
    if let Some(revision) = context.caches.tokens.revision_if(&token.key(), |it| it.uid() == token.uid()) {
        context.send(&Write::patch_status(token.id(), status).at(revision)).await?;
    }
    Ok(())
}

/// Values whose token is dead would install an agent that can never register.
async fn withdraw_values(context: &Context, token: &Token) -> Result<(), RequestError> {
    if token.has_values() {
        write_status(context, token, json!({"secretName": null})).await?;
    }
    let id = Kind::Secret.id(&token.key());
    if let Some(values) = context.caches.member(&id).filter(|values| values.owner == token.id()) {
        context.send(&Write::delete(id.with_uid(values.uid))).await?;
    }
    Ok(())
}

async fn write_values(context: &Context, token: &Token) -> Result<bool, Failure> {
    let (fleet, key) = (context.last_good_fleet_or_defaults(), token.key().shared());
    let mut values =
        TokenValues::new(token, &context.options.system_namespace, &fleet.config, fleet.version_or_newest());
    let revision = || context.caches.secrets.get(&key).map(|secret| secret.revision);
    // The account's UID stands for its token: the Secret's revision also moves with each day of use.
    let account_uid = context.caches.member(&Kind::ServiceAccount.id(&token.account())).map(|it| it.uid.to_string());
    let inputs = json!([values, account_uid, context.signing_keys.last_refused().map(|key| key.to_string())]);
    let checked = || Digest::of_json(&json!([inputs, revision()]));
    // An import token is tried before each use, so a start takes its values on trust.
    let cluster = token.cluster.as_ref().and_then(|cluster| context.caches.clusters.get(cluster));
    if cluster.is_some_and(|cluster| cluster.import_token() == key)
        && context.caches.tokens.get(&key).is_some()
        && token.has_values()
        && revision().is_some()
        && context.signing_keys.last_refused().is_none()
    {
        context.checked_values.lock().entry(key.clone()).or_insert_with(checked);
    }
    if context.checked_values.lock().get(&key) == Some(&checked()) {
        return Ok(true);
    }

    let Some(bearer) = credentials::live_token(context, &token.account()).await? else { return Ok(false) };
    values.token = bearer;
    let live = if revision().is_some() { context.get::<Secret>(&key).await? } else { None };
    let stored = TokenValues::stored_in(live.as_ref());
    // A blank URL is not known yet, so the last one is held.
    if values.api_server_url.is_empty() && !stored.api_server_url.is_empty() {
        (values.api_server_url, values.api_server_ca) = (stored.api_server_url.clone(), stored.api_server_ca.clone());
    }
    if stored != values {
        members::converge(context, &values.secret(token), live.map(Object::from).as_ref()).await?;
    }
    // It may have been deleted meanwhile, after which nothing would remove the entry.
    context.checked_values.lock().extend(context.caches.tokens.get(&key).map(|_| (key.clone(), checked())));
    if let Some(import) = context.awaited_values.lock().remove(token.uid()) {
        let _ = import.send(values);
    }
    Ok(true)
}
