//! Sends a plan's dry runs, and those of the credential that the agent will ask for.

use std::time::Duration;

use serde_json::Value;

use super::link::{Link, PATIENCE};
use crate::{
    agent::{
        plan::{DryRun, Plan, Target},
        probe_pod,
    },
    api::{Kind, Write, cluster::Cluster},
    controllers::{Context, context::Failure},
    enrolment::objects,
    runtime::{client::Selector, error::RequestError, queue::Slot},
};

/// Pod admission learns of a new PriorityClass a moment after it is created.
const UNKNOWN_CLASS: &str = "no PriorityClass with name";
const CLASS_RETRIES: usize = 10;
const CLASS_RETRY: Duration = Duration::from_millis(100);

/// Succeeds if each cluster would accept what the plan is about to ask of it.
pub async fn send(
    context: &Context,
    cluster: &Cluster,
    plan: &Plan,
    link: &Link,
    slot: &mut Slot,
) -> Result<(), Failure> {
    // An observer has no right to write on the management cluster, even in a dry run.
    let may_write = !context.options.is_observing;
    for dry_run in &plan.rehearsal.dry_runs {
        match dry_run.target {
            Target::Management if may_write => drop(context.client.dry_run(&dry_run.write).await?),
            Target::Management => {}
            Target::Downstream => slot.lend(PATIENCE, downstream(link, dry_run)).await.map_err(|e| link.failure(e))?,
        }
    }
    if plan.gives_up_credential && may_write {
        let namespace = context.caches.namespace_of(cluster);
        for object in objects::sample_grant(cluster, &namespace, &context.options.system_namespace) {
            context.client.dry_run(&Write::Create(object)).await?;
        }
    }
    Ok(())
}

async fn downstream(link: &Link, DryRun { write, replaces, .. }: &DryRun) -> Result<(), RequestError> {
    let mut reply = link.client.dry_run(write).await;
    for _ in 0..CLASS_RETRIES {
        if !reply.as_ref().is_err_and(|error| error.to_string().contains(UNKNOWN_CLASS)) {
            break;
        }
        tokio::time::sleep(CLASS_RETRY).await;
        reply = link.client.dry_run(write).await;
    }
    match (reply, write, replaces) {
        (Ok(_), ..) => Ok(()),
        // A name is found to be taken only after admission has passed.
        (Err(error), _, Some(_)) if error.is_conflict() => Ok(()),
        (Err(error), Write::Create(new), Some(old)) => {
            fits_after_all(link, &error, new, old).await?.then_some(()).ok_or(error)
        }
        (Err(error), ..) => Err(error),
    }
}

/// Whether a quota has refused the new object only for the room that the old one still takes.
async fn fits_after_all(link: &Link, refusal: &RequestError, new: &Value, old: &Value) -> Result<bool, RequestError> {
    let (refusal, id) = (refusal.to_string(), crate::api::ObjectId::of(new));
    let Some(full) = probe_pod::full_quota(&refusal) else { return Ok(false) };
    if id.kind != Kind::Pod {
        return Ok(true);
    }
    let selector = Selector { namespace: id.key.namespace(), ..Selector::default() };
    Ok(probe_pod::fits_in_place_of(new, old, &link.client.list(Kind::ResourceQuota, selector).await?, full))
}
