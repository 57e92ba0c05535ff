//! What we remember of each Cluster between reconciles, and when its agent deserves another look.
//!
//! Memory only saves requests. Losing it costs a look, and never causes a write.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use arcstr::ArcStr;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::Value;

use super::secret::SecretFacts;
use crate::{
    agent::{
        endpoint::Endpoint,
        health::Sighting,
        pacing::Position,
        plan::{ChangeKind, Wait},
        report::{HISTORY, Standing},
    },
    api::{
        Key,
        cluster::Cluster,
        fleet_agent::{Change, Evidence},
    },
    digest::Digest,
    fleet::version::Version,
    runtime::backoff,
};

#[derive(Default)]
pub struct Memories {
    /// Boxed, because up to half of a map's places are empty.
    clusters: Mutex<HashMap<Key, Box<Memory>>>,
    /// Pairs of a Cluster and one that is in conflict with it.
    rivals: Mutex<BTreeSet<(Key, Key)>>,
    /// The ConfigMap's pull Secrets, each with its revision.
    pub pull_secrets: Mutex<BTreeMap<Key, (u64, Arc<Value>)>>,
    /// Counts changes to what all Clusters share.
    epoch: AtomicU64,
    /// When each Cluster's agent last finished applying a BundleDeployment.
    work: Mutex<HashMap<Key, Timestamp>>,
    /// Offline Clusters that may go to these settings without a turn.
    released: Mutex<HashMap<Key, Digest>>,
    /// When the repairs that have been granted will all be due.
    repairs_booked_until: Mutex<Timestamp>,
    /// The versions of Fleet's Deployment and its agent image, and since when they have differed.
    pub skew: Mutex<Option<([Version; 2], Timestamp)>>,
}

#[derive(Clone, Default)]
pub struct Memory {
    uid: ArcStr,
    pub secret: Option<SecretFacts>,
    /// The agent's URL and CA, while nothing else names any.
    pub held_endpoint: Option<Box<Endpoint>>,
    /// Identifies the cluster and namespace that the kubeconfig led to.
    pub site: Option<Digest>,
    /// The Cluster whose agent is in the way.
    pub rival: Option<Key>,
    pub last: Option<Look>,
    /// The FleetAgent has it too, once that is written.
    pub evidence: Option<Box<Evidence>>,
    /// Where it stood, and in which epoch.
    pub position: Option<(Position, u64)>,
    /// When work in progress stops holding the change.
    pub work_deadline: Option<Timestamp>,
    pub repair_booked_for: Option<Timestamp>,
    /// The settings whose change was recorded and then cut short by a failed request.
    pub interrupted: Option<Digest>,
    /// As of the last valid settings.
    pub checkin_period: Option<Duration>,
    /// Oldest first.
    pub unreported: Vec<Change>,
    /// The fields of the Cluster's status that its CRD drops.
    pub pruned_status: Option<Digest>,
    /// The Cluster's generation and the revisions of its inputs, to count edits that changed nothing.
    pub edits: Option<[u64; 3]>,
}

impl Memory {
    pub fn remember(&mut self, change: Change) {
        if self.unreported.len() >= HISTORY {
            self.unreported.remove(0);
        }
        self.unreported.push(change);
    }
}

impl Memories {
    pub fn recall(&self, cluster: &Cluster) -> Memory {
        let known = self.clusters.lock().get(&cluster.key).filter(|memory| memory.uid == cluster.uid).cloned();
        known.map_or_else(|| Memory { uid: cluster.uid.clone(), ..Memory::default() }, |memory| *memory)
    }

    pub fn keep(&self, key: &Key, memory: Memory) {
        let rival = memory.rival.clone();
        let old = self.clusters.lock().insert(key.clone(), Box::new(memory));
        let mut rivals = self.rivals.lock();
        if let Some(former) = old.and_then(|old| old.rival) {
            rivals.remove(&(former, key.clone()));
        }
        rivals.extend(rival.map(|rival| (rival, key.clone())));
    }

    pub fn forget(&self, key: &Key) {
        self.keep(key, Memory::default());
        self.clusters.lock().remove(key);
        self.work.lock().remove(key);
    }

    pub fn epoch(&self) -> u64 {
        self.epoch.load(Ordering::Relaxed)
    }

    pub fn begin_epoch(&self) {
        self.epoch.fetch_add(1, Ordering::Relaxed);
    }

    pub fn position(&self, key: &Key) -> Position {
        let known = self.clusters.lock().get(key).and_then(|memory| memory.position);
        known.filter(|(_, epoch)| *epoch == self.epoch()).map(|(position, _)| position).unwrap_or_default()
    }

    pub fn note_work(&self, key: &Key) {
        self.work.lock().insert(key.clone(), Timestamp::now());
    }

    pub fn last_work(&self, key: &Key) -> Option<Timestamp> {
        self.work.lock().get(key).copied()
    }

    /// Replaces the released Clusters, and returns those that are new.
    pub fn release(&self, clusters: Vec<(Key, Digest)>) -> Vec<Key> {
        let mut released = self.released.lock();
        let new = clusters
            .iter()
            .filter(|(key, target)| released.get(key) != Some(target))
            .map(|(key, _)| key.clone())
            .collect();
        *released = clusters.into_iter().collect();
        new
    }

    pub fn is_released(&self, key: &Key, target: Digest) -> bool {
        self.released.lock().get(key) == Some(&target)
    }

    /// When the next repair may be made. A few can go at once.
    pub fn book_repair(&self, per_minute: u32) -> Timestamp {
        let spacing = Duration::from_secs(60) / per_minute.max(1);
        let mut booked = self.repairs_booked_until.lock();
        *booked = (*booked + spacing).max(Timestamp::now() - spacing * (REPAIR_BURST - 1));
        *booked
    }

    pub fn is_spared(&self, key: &Key) -> bool {
        self.clusters.lock().get(key).and_then(|memory| memory.last.as_ref()).is_some_and(|last| last.was_spared)
    }

    pub fn site_of(&self, key: &Key) -> Option<Digest> {
        self.clusters.lock().get(key)?.site
    }

    /// The Clusters that are in conflict with this one.
    pub fn rivals_of(&self, key: &Key) -> Vec<Key> {
        let rivals = self.rivals.lock();
        let pairs = rivals.range((key.clone(), Key::lowest())..).take_while(|(holder, _)| holder == key);
        pairs.map(|(_, rival)| rival.clone()).collect()
    }
}

/// What the management cluster shows of an agent.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Signs {
    /// Of everything that the agent is given.
    pub wanted: Digest,
    /// Of all else that always calls for a look when it changes.
    pub circumstances: Digest,
    pub bundle: Option<Digest>,
    /// Of the agent's BundleDeployment.
    pub delivery: Digest,
    pub import_token: Digest,
    pub check_in: Option<Timestamp>,
    /// The agent has asked for a credential.
    pub has_asked: bool,
    pub has_credential_in_use: bool,
    pub is_silent: bool,
    /// Others wait for this agent to prove itself.
    pub has_turn: bool,
    pub has_soaked: bool,
}

/// What a look has shown.
#[derive(Clone, Debug, PartialEq)]
pub struct Verdict {
    pub standing: Standing,
    pub sighting: Sighting,
    pub has_leftovers: bool,
    pub is_shared_move: bool,
    pub has_served_generation: bool,
    /// A change has been recorded, and is not complete.
    pub is_underway: bool,
    /// The change that has not been made.
    pub pending: ChangeKind,
    pub notes: Vec<String>,
}

impl From<Standing> for Verdict {
    fn from(standing: Standing) -> Self {
        let (sighting, pending) = (Sighting::default(), ChangeKind::None);
        Self {
            standing,
            sighting,
            has_leftovers: false,
            is_shared_move: false,
            has_served_generation: false,
            is_underway: false,
            pending,
            notes: Vec::new(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Look {
    pub signs: Signs,
    pub verdict: Verdict,
    /// `None` if only a sign can call for the next.
    pub next: Option<Instant>,
    /// How many looks in a row have ended like this one.
    repeats: u32,
    /// The report vouched for the agent, so we did not really look.
    pub was_spared: bool,
}

const REPAIR_BURST: u32 = 5;
const FIRST_RETRY: Duration = Duration::from_secs(2);
const LAST_RETRY: Duration = Duration::from_secs(10 * 60);
/// A pod that cannot start shows it within about this time.
const FIRST_CHECK: Duration = Duration::from_secs(15);
/// From an agent's request to well after its first check-in.
const REGISTRATION: Duration = Duration::from_secs(60);

impl Look {
    /// `interval` is `None` for a cluster that we cannot reach, where all there is to see is watched.
    pub fn new(signs: Signs, verdict: Verdict, last: Option<&Self>, interval: Option<Duration>) -> Self {
        let is_alike = |last: &&Self| {
            last.signs.wanted == signs.wanted && last.verdict.standing.reason() == verdict.standing.reason()
        };
        let repeats = last.filter(is_alike).map_or(0, |last| last.repeats.saturating_add(1));
        let growing = |first, limit| Some(backoff::exponential(first, repeats, limit));
        let until = |time: &Timestamp| time.duration_since(Timestamp::now()).try_into().unwrap_or_default();
        let Sighting { is_starting, is_registering, .. } = verdict.sighting;
        let delay = match &verdict.standing {
            Standing::Failed(_) | Standing::Waiting(Wait::Delivery) => growing(FIRST_RETRY, LAST_RETRY),
            Standing::Waiting(Wait::AgentApplying { until: end }) => {
                growing(FIRST_RETRY, LAST_RETRY).min(Some(until(end)))
            }
            Standing::Waiting(Wait::Moving { until: end }) => growing(FIRST_CHECK, LAST_RETRY).min(Some(until(end))),
            Standing::Waiting(Wait::Kubernetes) => growing(Duration::from_millis(250), Duration::from_secs(30)),
            Standing::Waiting(Wait::Held(hold)) => hold.until().as_ref().map(until),
            Standing::UpToDate if signs.has_turn && interval.is_some() => {
                growing(Duration::from_millis(500), Duration::from_secs(30))
            }
            _ if is_starting || is_registering => growing(FIRST_CHECK, LAST_RETRY),
            _ => None,
        };
        let next = delay.into_iter().chain(interval.map(backoff::jittered)).min();
        Self {
            signs,
            verdict,
            next: next.and_then(|delay| Instant::now().checked_add(delay)),
            repeats,
            was_spared: false,
        }
    }

    /// Stands in for a look after a restart. The real ones are spread over a whole interval.
    pub fn spared(signs: Signs, interval: Option<Duration>) -> Self {
        let next = interval.and_then(|interval| Instant::now().checked_add(interval.mul_f64(rand::random())));
        Self { signs, verdict: Standing::UpToDate.into(), next, repeats: 0, was_spared: true }
    }

    /// Takes in the current signs. Returns `false`, and keeps the old ones, if they call for a look.
    pub fn still_holds(&mut self, new: Signs, interval: Option<Duration>) -> bool {
        let (old, verdict) = (&self.signs, &mut self.verdict);
        let is_settled = verdict.standing == Standing::UpToDate;
        let has_checked_in = new.check_in > old.check_in;
        if is_settled && !new.has_turn && verdict.sighting.is_registering && !verdict.has_leftovers {
            if has_checked_in && new.has_credential_in_use {
                // A first check-in says all that a look would.
                verdict.sighting = Sighting::default();
                self.next = None;
            } else if new.has_asked && !old.has_asked && verdict.sighting.pod_trouble.is_none() {
                // Its pod has started, which is what the first check was to find out.
                self.next = Instant::now().checked_add(interval.unwrap_or(REGISTRATION).min(REGISTRATION));
            }
        }
        let is_waiting_for_the_agent =
            verdict.has_leftovers || verdict.sighting.is_registering || (new.has_turn && !verdict.sighting.is_proven);
        let is_outdated = (old.wanted, old.circumstances, old.bundle) != (new.wanted, new.circumstances, new.bundle)
            || self.next.is_some_and(|next| next <= Instant::now())
            || (old.delivery != new.delivery && (new.has_turn || matches!(verdict.standing, Standing::Waiting(_))))
            || (new.has_soaked && !old.has_soaked)
            || (old.import_token != new.import_token && (!is_settled || verdict.sighting.is_registering))
            || (has_checked_in && (is_waiting_for_the_agent || verdict.sighting.pod_trouble.is_some()))
            || (old.has_credential_in_use && !new.has_credential_in_use)
            || old.is_silent != new.is_silent;
        if !is_outdated {
            // Fleet's main controller can write an old check-in back.
            self.signs = Signs { check_in: new.check_in.max(old.check_in), ..new };
            self.next = self.next.or_else(|| Instant::now().checked_add(backoff::jittered(interval?)));
        }
        !is_outdated
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const INTERVAL: Option<Duration> = Some(Duration::from_secs(600));

    /// An agent that was installed a while ago, and whose first check has come due.
    fn overdue() -> Look {
        let mut verdict = Verdict::from(Standing::UpToDate);
        verdict.sighting.is_registering = true;
        Look { next: Some(Instant::now()), ..Look::new(Signs::default(), verdict, None, INTERVAL) }
    }

    #[test]
    fn an_agent_that_asks_for_a_credential_puts_its_first_check_off_once() {
        let asking = Signs { has_asked: true, ..Signs::default() };
        assert!(!overdue().still_holds(Signs::default(), INTERVAL));

        let mut look = overdue();
        assert!(look.still_holds(asking, INTERVAL));
        assert!(look.next <= Instant::now().checked_add(REGISTRATION));

        look.next = Some(Instant::now());
        assert!(!look.still_holds(asking, INTERVAL));
    }
}
