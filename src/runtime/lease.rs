//! One Lease, held the way Kubernetes's Go clients hold it.
//!
//! Expiry is timed locally from the last change seen, never by the holder's clock, and every write
//! names the resourceVersion. The Rust crates for this do one or the other.

use std::time::{Duration, Instant};

use jiff::Timestamp;
use serde_json::{Value, json};

use super::{client::Client, error::RequestError};
use crate::{
    api::{Key, Kind, Write},
    json::{self, JsonExt},
};

/// The duration that the holder had from whom the Lease was seized.
const SEIZED_ANNOTATION: &str = "fleet-agent-operator.io/seized-lease-seconds";

pub struct Lease {
    client: Client,
    key: Key,
    identity: String,
    duration: Duration,
    /// Written when the Lease is taken.
    pub annotations: Value,
    /// The Lease as last seen, and since when it has looked like that.
    seen: Option<(Value, Instant)>,
}

impl Lease {
    pub fn new(client: Client, key: Key, identity: String, duration: Duration) -> Self {
        Self { client, key, identity, duration, annotations: json!({}), seen: None }
    }

    fn holder(&self) -> &str {
        self.seen.as_ref().map_or("", |(lease, _)| lease.text("/spec/holderIdentity"))
    }

    pub fn is_ours(&self) -> bool {
        self.holder() == self.identity
    }

    /// Whether it names another holder, live or not.
    pub fn is_anothers(&self) -> bool {
        !self.holder().is_empty() && !self.is_ours()
    }

    /// Who else holds it, unless they have let it run out.
    pub fn rival(&self) -> Option<&str> {
        let (lease, since) = self.seen.as_ref()?;
        let duration = Duration::from_secs(lease.at("/spec/leaseDurationSeconds").as_u64().unwrap_or_default());
        Some(self.holder()).filter(|_| self.is_anothers() && since.elapsed() < duration)
    }

    /// How much longer the holder from whom it was seized may go on writing.
    pub fn quiet_period(&self) -> Option<Duration> {
        let (lease, _) = self.seen.as_ref()?;
        let former: u64 = lease.annotation(SEIZED_ANNOTATION).parse().ok()?;
        let end = lease.time("/spec/acquireTime")?.checked_add(Duration::from_secs(former.saturating_mul(2))).ok()?;
        end.duration_since(Timestamp::now()).try_into().ok()
    }

    pub async fn refresh(&mut self) -> Result<(), RequestError> {
        let live = self.client.get(&Kind::Lease.id(&self.key)).await?;
        let unchanged_since =
            self.seen.take().filter(|(old, _)| live.as_ref().is_some_and(|new| new["spec"] == old["spec"]));
        self.seen = live.map(|lease| (lease, unchanged_since.map_or_else(Instant::now, |(_, since)| since)));
        Ok(())
    }

    /// Renews or takes the Lease. Returns whether it is ours now.
    pub async fn hold(&mut self, may_seize: bool) -> Result<bool, RequestError> {
        if self.is_ours() && self.claim().await? {
            return Ok(true);
        }
        self.refresh().await?;
        Ok((may_seize || self.rival().is_none()) && self.claim().await?)
    }

    async fn claim(&mut self) -> Result<bool, RequestError> {
        let now = Timestamp::now().strftime("%Y-%m-%dT%H:%M:%S%.6fZ").to_string();
        let seconds = (self.duration.as_secs_f64().ceil() as i32).max(1);
        let mut fields =
            json!({"spec": {"holderIdentity": self.identity, "leaseDurationSeconds": seconds, "renewTime": now}});
        if !self.is_ours() {
            let spec = self.seen.as_ref().map_or(&Value::Null, |(lease, _)| &lease["spec"]);
            let seized = self.rival().map(|_| spec["leaseDurationSeconds"].to_string());
            fields["metadata"] = json!({"annotations": self.annotations});
            fields["metadata"]["annotations"][SEIZED_ANNOTATION] = seized.into();
            fields["spec"]["acquireTime"] = now.into();
            fields["spec"]["leaseTransitions"] = spec["leaseTransitions"].as_i64().map_or(0, |count| count + 1).into();
        }
        self.write(fields).await
    }

    /// Lets the next holder in at once. Returns whether it was ours to release.
    pub async fn release(&mut self) -> Result<bool, RequestError> {
        self.refresh().await?;
        let fields = json!({
            "metadata": {"annotations": {SEIZED_ANNOTATION: null}},
            "spec": {"holderIdentity": "", "leaseDurationSeconds": 1},
        });
        Ok(self.is_ours() && self.write(fields).await?)
    }

    /// Returns `false` if someone else wrote first.
    async fn write(&mut self, fields: Value) -> Result<bool, RequestError> {
        let mut wanted =
            self.seen.as_ref().map_or_else(|| Kind::Lease.object(&self.key, json!({})), |(lease, _)| lease.clone());
        json::merge(&mut wanted, &fields);
        let write = match &self.seen {
            Some((live, _)) => Write::change(live, &wanted),
            None => Some(Write::Create(wanted)),
        };
        let Some(write) = write else { return Ok(true) };
        match self.client.send(&write).await {
            Ok(lease) => self.seen = Some((lease, Instant::now())),
            Err(error) if error.is_conflict() || (error.is_not_found() && self.seen.is_some()) => return Ok(false),
            Err(error) => return Err(error),
        }
        Ok(true)
    }
}
