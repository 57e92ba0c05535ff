//! The token with which an imported agent registers. It exists only while one is about to.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;

use crate::{
    agent::render::TokenValues,
    api::{Kind, Write, cluster::Cluster, token::Token},
    controllers::{Context, context::Failure},
    enrolment::objects,
    json::JsonExt,
    problem::{Cause, Problem},
    runtime::queue::Slot,
};

/// An agent may need this long to pull its image and start.
const MIN_REMAINING: Duration = Duration::from_secs(3600);
/// Longer than a token takes when all is well, so that an import shows no passing failure.
const PATIENCE: Duration = Duration::from_secs(10);

pub async fn values(context: &Context, cluster: &Cluster, slot: &mut Slot) -> Result<TokenValues, Failure> {
    let (key, tokens) = (cluster.import_token(), &context.caches.tokens);
    let id = Kind::ClusterRegistrationToken.id(&key);
    let deadline = Timestamp::now().checked_add(MIN_REMAINING).unwrap_or(Timestamp::MAX);
    let new_values = match tokens.get(&key) {
        Some(token) if token.is_live(deadline) => None,
        ending => {
            if let Some(token) = ending {
                context.send(&Write::delete_by_uid(id.clone(), &token.uid)).await?;
            }
            let created = context.send(&Write::Create(objects::import_token(cluster))).await?;
            Some(context.new_values.expect(created.uid()))
        }
    };
    let is_settled = |token: Option<&Token>| token.is_some_and(|t| !t.status_secret.is_empty() || t.trouble.is_some());
    let _ = slot.lend(super::survey::PATIENCE, tokio::time::timeout(PATIENCE, tokens.wait_for(&key, is_settled))).await;

    let token = tokens.get(&key);
    let values = match new_values.and_then(|mut values| values.try_recv().ok()) {
        _ if token.as_ref().is_none_or(|token| token.status_secret.is_empty()) => Value::Null,
        Some(values) => values,
        None => objects::stored_values(context.read(&Kind::Secret.id(&key)).await?.as_ref()),
    };
    if values.text("/token").is_empty() {
        return Err(match token.and_then(|token| token.trouble.clone()) {
            Some(trouble) => Problem { cause: Cause::WaitingForToken, message: trouble.into() },
            None => Problem::new(
                Cause::WaitingForToken,
                id,
                "it is not ready",
                "Check that kube-controller-manager is running.",
            ),
        }
        .into());
    }
    let entries = values.as_object().into_iter().flatten();
    Ok(entries.filter_map(|(name, value)| Some((name.clone(), value.as_str()?.to_owned()))).collect())
}
