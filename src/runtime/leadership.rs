//! The right to write: our own Lease among replicas, and Fleet's as a fence that keeps its
//! agent management on standby.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    client::{Client, WriteGate},
    error::RequestError,
    lease::Lease,
};
use crate::{
    api::{Key, OPERATOR},
    problem::printable,
    telemetry::{Telemetry, health::Readiness},
};

pub const FENCE: &str = "fleet-agentmanagement-lock";

#[derive(Clone, Copy, Debug)]
pub struct Timings {
    pub lease: Duration,
    pub renew_deadline: Duration,
    pub retry: Duration,
    pub fence: Duration,
}

/// An upgrade or an API server's start can withhold a CRD or a right for a moment. Fleet is let in only
/// after this, because it may redeploy agents.
const LACK_PATIENCE: Duration = Duration::from_secs(15);

/// Why we cannot do Fleet's job, in words for the log.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unfit {
    /// A CRD or a right is missing.
    Lacking(String),
    UnknownFleet(String),
}

/// The work for which the Leases are held.
pub trait Service {
    /// `None` if the work can be done.
    async fn check(&self, client: &Client, is_fleet_managing: bool) -> Result<Option<Unfit>, RequestError>;

    /// Called before an unknown Fleet gets its Lease back.
    async fn retire(&self, client: &Client) -> Result<(), RequestError>;
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Standing {
    /// Another replica leads.
    Standby(String),
    /// Fleet's container holds the fence.
    Fenced(String),
    /// We leave the fence to Fleet.
    Unfit(Unfit),
    /// We have seized the fence, and Fleet may not have noticed yet.
    Seizing,
    Leading,
}

pub struct Leadership {
    client: Client,
    own: Lease,
    fence: Lease,
    timings: Timings,
    may_seize: bool,
    gate: WriteGate,
    telemetry: Arc<Telemetry>,
    standing: Option<Standing>,
    unfit_since: Option<Instant>,
}

/// Our Lease, under an identity that no other process has.
pub fn own_lease(client: &Client, namespace: &str, duration: Duration) -> Lease {
    let host = std::env::var("HOSTNAME").unwrap_or_else(|_| OPERATOR.to_owned());
    let identity = format!("{host}_{:08x}", rand::random::<u32>());
    Lease::new(client.clone(), Key::new(namespace, OPERATOR), identity, duration)
}

/// Fleet's Lease, under one identity for all replicas, so that Fleet cannot slip in between two of them.
pub fn fence_lease(client: &Client, namespace: &str, duration: Duration) -> Lease {
    Lease::new(client.clone(), Key::new(namespace, FENCE), OPERATOR.to_owned(), duration)
}

impl Leadership {
    pub fn new(client: &Client, namespace: &str, timings: Timings, may_seize: bool, telemetry: Arc<Telemetry>) -> Self {
        let (own, fence) = (own_lease(client, namespace, timings.lease), fence_lease(client, namespace, timings.fence));
        let (client, gate) = (client.clone(), WriteGate::default());
        Self { client, own, fence, timings, may_seize, gate, telemetry, standing: None, unfit_since: None }
    }

    pub fn annotate(&mut self, key: &str, text: String) {
        self.own.annotations[key] = text.into();
    }

    pub fn gate(&self) -> WriteGate {
        self.gate.clone()
    }

    /// Returns once we may write.
    pub async fn acquire(&mut self, service: &impl Service) {
        loop {
            match self.renew(service).await {
                Ok(Standing::Leading) => return,
                Ok(Standing::Unfit(Unfit::Lacking(what))) => self.telemetry.readiness.set(Readiness::NotReady(what)),
                Ok(_) => self.telemetry.readiness.set(Readiness::Ready),
                Err(error) => {
                    let message = format!("{error}. Check the connection, the namespace and our RBAC.");
                    tracing::warn!("{message}");
                    self.telemetry.readiness.set(Readiness::NotReady(message));
                }
            }
            let quiet = self.fence.quiet_period().filter(|_| self.standing == Some(Standing::Seizing));
            tokio::time::sleep(quiet.unwrap_or(Duration::MAX).min(self.timings.retry)).await;
        }
    }

    /// Returns once we may not.
    pub async fn keep(&mut self, service: &impl Service) {
        while self.gate.is_open() {
            tokio::time::sleep(self.timings.retry).await;
            if let Err(error) = self.renew(service).await {
                tracing::warn!("{error}");
            }
        }
    }

    /// Ends a term. The next begins with a check that we can serve.
    pub fn step_down(&mut self) {
        self.gate.close();
        self.standing = None;
        self.telemetry.metrics.leader.set(0);
        tracing::warn!("no longer leading");
    }

    /// Frees our Lease for the next replica. The fence stays, since an upgrade looks like an uninstall.
    pub async fn resign(&mut self) {
        self.gate.close();
        if self.own.is_ours()
            && let Err(error) = self.own.release().await
        {
            tracing::warn!("{error}");
        }
    }

    async fn renew(&mut self, service: &impl Service) -> Result<Standing, RequestError> {
        let started = Instant::now();
        let rival = |lease: &Lease| printable(lease.rival().unwrap_or("another process"), 200);
        let standing = if !self.own.hold(false).await? {
            Standing::Standby(rival(&self.own))
        } else if let Some(unfit) = self.check(service).await? {
            Standing::Unfit(unfit)
        } else if !self.fence.hold(self.may_seize).await? {
            Standing::Fenced(rival(&self.fence))
        } else if self.fence.quiet_period().is_some() {
            Standing::Seizing
        } else {
            Standing::Leading
        };
        match standing {
            Standing::Leading => self.gate.open_until(started + self.timings.renew_deadline),
            _ => self.gate.close(),
        }
        let metrics = &self.telemetry.metrics;
        metrics.leader.set((standing == Standing::Leading).into());
        let has_left_it = matches!(standing, Standing::Unfit(_)) && self.fence.rival().is_some();
        metrics.fleet_holds_lease.set((has_left_it || matches!(standing, Standing::Fenced(_))).into());
        metrics.handed_back.set(matches!(standing, Standing::Unfit(Unfit::UnknownFleet(_))).into());
        if self.standing.replace(standing.clone()).as_ref() != Some(&standing) {
            self.announce(&standing);
        }
        Ok(standing)
    }

    /// Comes before the fence is taken, and frees one that we hold in vain. Running controllers check for themselves.
    async fn check(&mut self, service: &impl Service) -> Result<Option<Unfit>, RequestError> {
        match self.standing {
            Some(Standing::Leading | Standing::Seizing) => return Ok(None),
            _ => self.fence.refresh().await?,
        }
        // There is no taking it just now, so the requests of a check are spared.
        if matches!(self.standing, Some(Standing::Fenced(_))) && !self.may_seize && self.fence.rival().is_some() {
            return Ok(None);
        }
        let unfit = service.check(&self.client, self.fence.is_anothers()).await?;
        self.unfit_since = unfit.as_ref().map(|_| self.unfit_since.unwrap_or_else(Instant::now));
        match unfit.as_ref().filter(|_| self.fence.is_ours()) {
            Some(Unfit::UnknownFleet(_)) => service.retire(&self.client).await?,
            Some(Unfit::Lacking(_)) if self.unfit_since.is_some_and(|since| since.elapsed() > LACK_PATIENCE) => {}
            _ => return Ok(unfit),
        }
        if self.fence.release().await? {
            tracing::warn!("released Lease {FENCE}, so that Fleet's own agent management resumes");
        }
        Ok(unfit)
    }

    fn announce(&self, standing: &Standing) {
        match standing {
            Standing::Standby(holder) => tracing::info!("standing by: {holder} leads"),
            Standing::Fenced(holder) => tracing::warn!(
                "standing by: Lease {FENCE} is held by {holder}, so Fleet manages the agents. --takeover replaces it."
            ),
            Standing::Unfit(Unfit::Lacking(why) | Unfit::UnknownFleet(why)) => {
                tracing::warn!("leaving the agents to Fleet: {why}")
            }
            Standing::Seizing => {
                let seconds = self.fence.quiet_period().unwrap_or_default().as_secs();
                tracing::info!("seized Lease {FENCE}; waiting {seconds}s for Fleet to stop writing");
            }
            Standing::Leading => tracing::info!("leading"),
        }
    }
}
