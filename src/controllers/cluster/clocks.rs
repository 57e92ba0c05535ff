//! What a downstream cluster must tell before an agent can be judged by the time.

use std::time::Duration;

use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::{coordination::v1::Lease, core::v1::ConfigMap};

use super::reconciler::Reconciler;
use crate::{
    agent::{inputs::Inputs, settings::Settings},
    api::Write,
    fleet::names,
    json::JsonExt,
    kubernetes::{Client, RequestError},
};

/// Times in objects have whole seconds, so a smaller difference cannot be told from none.
const RESOLUTION: SignedDuration = SignedDuration::from_secs(2);
/// For how long a measurement stands.
const FRESH: SignedDuration = SignedDuration::from_mins(10);
const LONGEST_LEASE: i32 = 3600;

impl Reconciler<'_> {
    /// How far the cluster's clock is ahead of ours. That costs a request, so it is measured only for a turn, or if
    /// the agent's own time suggests a difference.
    pub async fn clock_offset(&mut self, inputs: &Inputs, client: &Client) -> SignedDuration {
        let is_off =
            self.cluster.check_in.is_some_and(|it| it.last_seen.duration_since(it.heard_at).abs() > RESOLUTION);
        let known = self.memory.clock_offset.filter(|(_, at)| Timestamp::now().duration_since(*at) < FRESH);
        if let Some((offset, _)) = known.filter(|(offset, _)| offset.is_zero() != is_off || inputs.is_on_trial()) {
            return offset;
        }
        if !is_off && !inputs.is_on_trial() {
            return SignedDuration::ZERO;
        }
        let measured = measure(client, inputs.settings()).await;
        self.memory.clock_offset = measured.map(|offset| (offset, Timestamp::now())).or(self.memory.clock_offset);
        self.memory.clock_offset.unwrap_or_default().0
    }
}

/// By the creation time in a dry run, because proxies replace the `Date` header.
async fn measure(client: &Client, settings: &Settings) -> Option<SignedDuration> {
    let probe = ConfigMap { metadata: settings.key("fleet-agent-dry-run").metadata(), ..ConfigMap::default() };
    let sent = Timestamp::now();
    let created: Timestamp =
        client.dry_run(&Write::create(&probe)).await.ok()?.text("/metadata/creationTimestamp").parse().ok()?;
    let (offset, round_trip) = (created.duration_since(sent), Timestamp::now().duration_since(sent));
    Some(if (-RESOLUTION..=RESOLUTION + round_trip).contains(&offset) { SignedDuration::ZERO } else { offset })
}

/// A new pod registers only once it has the agent's Lease, which the last pod may not have released.
pub async fn lease_wait(client: &Client, settings: &Settings) -> Result<Duration, RequestError> {
    let Some(lease) = client.get::<Lease>(&settings.key(names::AGENT)).await? else { return Ok(Duration::ZERO) };
    let seconds = lease.spec.and_then(|spec| spec.lease_duration_seconds).unwrap_or_default().clamp(0, LONGEST_LEASE);
    // It asks for the Lease at this interval, with as much again of jitter.
    let asking = settings.retry_period.positive().unwrap_or_default().saturating_mul(2);
    Ok(Duration::from_secs(seconds.unsigned_abs().into()).saturating_add(asking))
}
