//! One Lease, held the way Kubernetes's Go clients hold it.
//!
//! Expiry is timed locally from the last change seen, never by the holder's clock, and every write
//! names the resourceVersion. The Rust crates for this do one or the other.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use jiff::Timestamp;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
};

use super::{client::Client, error::RequestError};
use crate::{
    api::{Key, ObjectExt, Write},
    time,
};

/// The duration that the holder had from whom the Lease was seized.
const SEIZED_ANNOTATION: &str = "fleet-agent-operator.io/seized-lease-seconds";

pub struct LeaseLock {
    client: Client,
    key: Key,
    identity: String,
    duration: Duration,
    /// Written when the Lease is taken.
    pub annotations: BTreeMap<String, String>,
    /// The Lease as last seen, and since when it has looked like that.
    seen: Option<(Lease, Instant)>,
}

impl LeaseLock {
    pub fn new(client: Client, key: Key, identity: String, duration: Duration) -> Self {
        Self { client, key, identity, duration, annotations: BTreeMap::new(), seen: None }
    }

    fn spec(&self) -> Option<&LeaseSpec> {
        self.seen.as_ref()?.0.spec.as_ref()
    }

    fn holder(&self) -> &str {
        self.spec().and_then(|spec| spec.holder_identity.as_deref()).unwrap_or_default()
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
        let duration = Duration::from_secs(self.spec()?.lease_duration_seconds?.try_into().ok()?);
        (self.is_anothers() && self.seen.as_ref()?.1.elapsed() < duration).then(|| self.holder())
    }

    /// How much longer the holder from whom it was seized may go on writing.
    pub fn quiet_period(&self) -> Option<Duration> {
        let former: u32 = self.seen.as_ref()?.0.annotation(SEIZED_ANNOTATION)?.parse().ok()?;
        let end = time::after(self.spec()?.acquire_time.as_ref()?.0, 2 * Duration::from_secs(former.into()));
        time::until(end, Timestamp::now())
    }

    pub async fn refresh(&mut self) -> Result<(), RequestError> {
        let live = self.client.get::<Lease>(&self.key).await?;
        let unchanged = self.seen.take().filter(|(old, _)| live.as_ref().is_some_and(|new| new.spec == old.spec));
        self.seen = live.map(|lease| (lease, unchanged.map_or_else(Instant::now, |(_, since)| since)));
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
        let (mut lease, now) = (self.draft(), Some(MicroTime(Timestamp::now())));
        let spec = lease.spec.get_or_insert_default();
        if !self.is_ours() {
            let annotations = lease.metadata.annotations.get_or_insert_default();
            let seized = self.rival().and(spec.lease_duration_seconds);
            annotations.remove(SEIZED_ANNOTATION);
            annotations.extend(seized.map(|seconds| (SEIZED_ANNOTATION.to_owned(), seconds.to_string())));
            annotations.extend(self.annotations.clone());
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.holder_identity = Some(self.identity.clone());
        spec.lease_duration_seconds = Some((self.duration.as_secs_f64().ceil() as i32).max(1));
        spec.renew_time = now;
        self.write(&lease).await
    }

    /// Lets the next holder in at once. Returns whether it was ours to release.
    pub async fn release(&mut self) -> Result<bool, RequestError> {
        self.refresh().await?;
        let mut lease = self.draft();
        lease.metadata.annotations.get_or_insert_default().remove(SEIZED_ANNOTATION);
        let spec = lease.spec.get_or_insert_default();
        (spec.holder_identity, spec.lease_duration_seconds) = (Some(String::new()), Some(1));
        Ok(self.is_ours() && self.write(&lease).await?)
    }

    fn draft(&self) -> Lease {
        self.seen.as_ref().map_or_else(|| Lease { metadata: self.key.metadata(), spec: None }, |(live, _)| live.clone())
    }

    /// Returns `false` if someone else wrote first.
    async fn write(&mut self, wanted: &Lease) -> Result<bool, RequestError> {
        let write =
            self.seen.as_ref().map_or_else(|| Some(Write::create(wanted)), |(live, _)| Write::change(live, wanted));
        let Some(write) = write else { return Ok(true) };
        match self.client.send(&write).await {
            Ok(lease) => self.seen = serde_json::from_value(lease).ok().map(|lease| (lease, Instant::now())),
            Err(error) if error.is_conflict() || (error.is_not_found() && self.seen.is_some()) => return Ok(false),
            Err(error) => return Err(error),
        }
        Ok(true)
    }
}
