//! Which management cluster an agent answers to.
//!
//! An agent uninstalls every workload that its management cluster does not deploy. So it must change
//! hands once at most: a Cluster that never had it takes it, as after a restore, and one that has
//! lost it leaves it alone until someone raises `redeployAgentGeneration`.
//!
//! The other manager may be plain Fleet, which leaves no mark of its own. So the main evidence is the
//! agent's credential: who issued it, and where it leads.

use jiff::{SignedDuration, Timestamp};

use super::{
    endpoint::{normalised_url, public_url},
    snapshot::{Access, LiveAgent, Snapshot},
    state::{self, Move},
};
use crate::{
    api::{Key, Kind, ObjectExt, fleet_agent::TakenOver},
    problem::{Cause, Problem, printable},
};

const MAX_URL_BYTES: usize = 300;
/// Far longer than an old pod can go on checking in after a new one has registered elsewhere.
const OVERLAP: SignedDuration = SignedDuration::from_mins(10);

/// What this management cluster knows of its own dealings with the agent.
#[derive(Clone, Copy)]
pub struct Claim<'a> {
    pub cluster: &'a Key,
    pub cluster_uid: &'a str,
    pub client_id: &'a str,
    /// Empty while it is not known.
    pub wanted_url: &'a str,
    /// The URL that the agent last had, by the Cluster's status and by the FleetAgent.
    pub recorded_urls: [&'a str; 2],
    /// `spec.redeployAgentGeneration` and `status.agentDeployedGeneration`.
    pub generation: i64,
    pub deployed_generation: Option<i64>,
    /// A credential that was granted for this very Cluster still exists. None outlives a restore.
    pub has_granted_credential: bool,
    /// The agent has had all its current settings.
    pub is_settled: bool,
    /// A change of ours has begun, and has not been seen to end.
    pub is_changing: bool,
    /// The agent's last check-in here, as its own cluster's clock would show it.
    pub last_seen: Option<Timestamp>,
    /// An earlier check found the agent taken.
    pub taken_over: Option<&'a TakenOver>,
}

/// The URLs are safe to show, and empty if the objects do not tell.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Ownership {
    /// Damaged or not, or not installed at all.
    Ours,
    /// It answers to this URL, and we are the newcomer.
    ToTake(String),
    /// The management cluster at this URL has taken it from us.
    Lost(String),
}

/// The agents whose owner matters: those that run, wherever a namespace move has left them.
pub fn agents_to_judge<'a>(live: &'a Snapshot, namespace: &'a str) -> Vec<LiveAgent<'a>> {
    let running: Vec<LiveAgent> = live.agents(namespace).filter(LiveAgent::is_running).collect();
    if running.is_empty() { vec![live.agent(namespace)] } else { running }
}

/// `is_access_ours` tells whether the account behind [`LiveAgent::access`] is on this management cluster.
pub fn judge(agent: LiveAgent, is_access_ours: bool, claim: &Claim) -> Ownership {
    let owner = agent.state().owner;
    let is_marked_ours = owner == Some(state::owner_mark(claim.cluster_uid));
    let is_marked_theirs = owner.is_some() && !is_marked_ours;
    let has_their_client_id = claim.is_settled && !["", claim.client_id].contains(&&*agent.config().client_id);

    if is_access_ours {
        // Another operator writes the ConfigMap first, and takes our credential away last.
        let is_for_us = agent.credential().is_some_and(|it| it.cluster.as_ref() == Some(claim.cluster));
        return match is_for_us && is_marked_theirs && has_their_client_id {
            true => claim.contest(agent.bootstrap().as_ref()),
            false => Ownership::Ours,
        };
    }
    let Some(access) = agent.access().filter(|access| !access.endpoint.url.is_empty()) else {
        let is_theirs = claim.taken_over.is_some() || has_their_client_id;
        return if is_theirs { claim.contest(None) } else { Ownership::Ours };
    };
    // This holds even behind one URL, as when a restored management cluster has got the old one's name.
    if claim.taken_over.is_some() || (is_marked_theirs && claim.has_granted_credential) {
        return claim.contest(Some(&access));
    }
    let leads_to = |url: &str| normalised_url(url) == normalised_url(&access.endpoint.url);
    let is_where_we_sent_it = leads_to(claim.wanted_url) || (claim.is_changing && is_on_its_way(agent, &access));
    let is_where_it_was = claim.recorded_urls.into_iter().any(leads_to);
    match (is_where_we_sent_it, is_where_it_was) {
        (false, false) => claim.contest(Some(&access)),
        _ if is_marked_theirs => Ownership::ToTake(shown_url(&access)),
        // A status from a backup records the former management cluster's URL.
        (false, true) if !is_marked_ours && !claim.wanted_url.is_empty() => Ownership::ToTake(shown_url(&access)),
        _ => Ownership::Ours,
    }
}

/// Whether the recorded move is to the endpoint that the agent has.
fn is_on_its_way(agent: LiveAgent, access: &Access) -> bool {
    let (state, config) = (agent.state(), agent.config());
    let here = Move::destination(&access.endpoint.url, &state.ca.unwrap_or_default(), &config.tls_mode);
    state.r#move.is_some_and(|record| record.to == here.to_string())
}

fn shown_url(access: &Access) -> String {
    printable(&public_url(&access.endpoint.url), MAX_URL_BYTES)
}

impl Claim<'_> {
    /// For an agent that is another management cluster's now.
    fn contest(&self, theirs: Option<&Access>) -> Ownership {
        let remembered = || self.taken_over.map(|taken| taken.api_server_url.clone());
        let url = theirs.map(shown_url).or_else(remembered).unwrap_or_default();
        let known = [self.deployed_generation, self.taken_over.map(|taken| taken.redeploy_agent_generation)];
        let may_take = match known {
            [None, None] => !self.has_granted_credential,
            _ => !known.contains(&Some(self.generation)),
        };
        // It has been ours since it had that credential, so its cluster or ours is back from a backup.
        let stored = theirs.filter(|it| it.cluster.is_some()).map(|it| it.secret.created());
        let is_from_the_past =
            stored.zip(self.last_seen).is_some_and(|(stored, seen)| seen.duration_since(stored) > OVERLAP);
        if may_take || is_from_the_past { Ownership::ToTake(url) } else { Ownership::Lost(url) }
    }
}

/// Names the management cluster of an [`Ownership`].
pub fn other_manager(url: &str) -> String {
    if url.is_empty() { "another management cluster".to_owned() } else { format!("the management cluster at {url}") }
}

pub fn lost(cluster: &Key, url: &str) -> Problem {
    let fault = format!("{} has taken its agent, which is neither repaired nor removed from here", other_manager(url));
    let remedy = "Delete this Cluster, or raise its spec.redeployAgentGeneration to take the agent back. The agent \
        then uninstalls the workloads that are not deployed from here.";
    Problem::new(Cause::Conflict, Kind::Cluster.id(cluster), fault, remedy)
}

/// For a Cluster that is deleted.
pub fn not_ours(cluster: &Key, url: &str) -> Problem {
    let fault = format!("the agent answers to {}", other_manager(url));
    Problem::new(Cause::Conflict, Kind::Cluster.id(cluster), fault, "Remove it from there, if at all.")
}

/// For a Cluster whose namespace holds the agent of another Cluster of this management cluster.
pub fn occupied(cluster: &Key, namespace: &str, holder: &Key) -> Problem {
    let fault = format!("namespace {namespace} of its cluster holds the agent of Cluster {holder}");
    let remedy = format!(
        "If both lead to one cluster, delete one of the two, or give it another spec.agentNamespace. This cluster may \
        instead be a copy of that one, as from an etcd snapshot. Then, in the copy only, delete ConfigMap fleet-agent \
        and Secrets fleet-agent and fleet-agent-bootstrap in namespace {namespace}."
    );
    Problem::new(Cause::Conflict, Kind::Cluster.id(cluster), fault, &remedy)
}

#[cfg(test)]
mod tests {
    use std::sync::LazyLock;

    use k8s_openapi::api::core::v1::ConfigMap;
    use serde_json::json;

    use super::{Ownership::*, *};
    use crate::{agent::state::State, api::secret};

    const HERE: &str = "https://localhost:1";
    const THERE: &str = "https://localhost:2";
    static CLUSTER: LazyLock<Key> = LazyLock::new(|| Key::new("ws", "edge"));

    /// Of a Cluster whose agent was last seen working.
    fn veteran() -> Claim<'static> {
        Claim {
            cluster: &CLUSTER,
            cluster_uid: "ours",
            client_id: "id",
            wanted_url: HERE,
            recorded_urls: [HERE, HERE],
            generation: 0,
            deployed_generation: Some(0),
            has_granted_credential: true,
            is_settled: true,
            is_changing: false,
            last_seen: Some(Timestamp::from_second(60).unwrap()),
            taken_over: None,
        }
    }

    fn newcomer() -> Claim<'static> {
        let (recorded_urls, deployed_generation) = ([""; 2], None);
        Claim { recorded_urls, deployed_generation, has_granted_credential: false, is_settled: false, ..veteran() }
    }

    fn marked(uid: &str) -> State {
        State { owner: Some(state::owner_mark(uid)), ..State::default() }
    }

    /// An agent with a credential for `url`, or with none.
    fn live(url: Option<&str>, client_id: &str, state: State) -> Snapshot {
        let (mut live, key) = (Snapshot::default(), Key::new("agent", "fleet-agent"));
        let config = json!({"clientID": client_id, "agentTLSMode": "strict"}).to_string();
        let data = Some([("config".to_owned(), config)].into());
        live.insert(state.written_to(ConfigMap { metadata: key.metadata(), data, ..ConfigMap::default() }));
        if let Some(url) = url {
            let kubeconfig = json!({"clusters": [{"cluster": {"server": url}}]}).to_string();
            let entries = [("kubeconfig", &*kubeconfig), ("clusterNamespace", "ws"), ("clusterName", "edge")];
            live.insert(secret::new(&key, "Opaque", entries));
        }
        live
    }

    /// For an agent whose credential we do not know.
    fn owner(url: &str, state: State, claim: Claim) -> Ownership {
        judge(live(Some(url), "id", state).agent("agent"), false, &claim)
    }

    #[test]
    fn the_newcomer_takes_and_the_former_owner_yields_until_its_generation_is_raised() {
        // An operator's mark, none as under Fleet, and ours, which older Fleets and a clone of our etcd keep.
        for state in [marked("theirs"), State::default(), marked("ours")] {
            assert_eq!(owner(THERE, state.clone(), newcomer()), ToTake(THERE.into()));
            assert_eq!(owner(THERE, state.clone(), veteran()), Lost(THERE.into()));
            assert_eq!(owner(THERE, state.clone(), Claim { wanted_url: "", ..veteran() }), Lost(THERE.into()));
            assert_eq!(owner(THERE, state, Claim { generation: 1, ..veteran() }), ToTake(THERE.into()));
        }
    }

    #[test]
    fn a_restored_cluster_takes_the_agent_also_behind_the_same_url_and_the_original_yields() {
        let restored = Claim { has_granted_credential: false, ..veteran() };
        assert_eq!(owner(HERE, marked("theirs"), restored), ToTake(HERE.into()));
        assert_eq!(owner(HERE, State::default(), Claim { wanted_url: THERE, ..restored }), ToTake(HERE.into()));
        assert_eq!(owner(HERE, marked("theirs"), veteran()), Lost(HERE.into()));
    }

    #[test]
    fn a_dead_credential_for_a_url_of_ours_is_damage() {
        assert_eq!(owner(HERE, State::default(), veteran()), Ours);
        assert_eq!(owner("", State::default(), veteran()), Ours);
        for wanted_url in [HERE, THERE, ""] {
            assert_eq!(owner(HERE, marked("ours"), Claim { wanted_url, ..veteran() }), Ours);
        }
    }

    #[test]
    fn an_agent_that_we_moved_is_ours_even_after_the_url_was_changed_back() {
        assert_eq!(judge(live(Some(THERE), "id", State::default()).agent("agent"), true, &veteran()), Ours);

        let record = Move { to: Move::destination(THERE, "none", "strict").to_string(), ..Move::default() };
        let moving = State { ca: Some("none".into()), r#move: Some(record), ..State::default() };
        assert_eq!(owner(THERE, moving.clone(), Claim { is_changing: true, ..veteran() }), Ours);
        assert_eq!(owner(THERE, moving, veteran()), Lost(THERE.into()), "a clone of our etcd has moved it");
    }

    #[test]
    fn a_credential_from_long_before_the_last_check_in_is_from_a_backup_and_no_take_over() {
        let claim = Claim { last_seen: Timestamp::from_second(3600).ok(), ..veteran() };
        assert_eq!(owner(HERE, marked("before a change of workspace"), claim), ToTake(HERE.into()));
        assert_eq!(owner(THERE, marked("ours"), claim), ToTake(THERE.into()));
    }

    #[test]
    fn a_take_over_is_seen_from_its_first_write() {
        let halfway = live(Some(HERE), "their id", marked("theirs"));
        assert_eq!(judge(halfway.agent("agent"), true, &veteran()), Lost(String::new()));
        let edited = live(Some(HERE), "typo", marked("ours"));
        assert_eq!(judge(edited.agent("agent"), true, &veteran()), Ours);
    }

    #[test]
    fn a_lost_agent_stays_lost_when_its_objects_go_and_one_raise_takes_it_back_once() {
        let taken = TakenOver { api_server_url: THERE.into(), redeploy_agent_generation: 0 };
        let (nothing, claim) = (Snapshot::default(), Claim { taken_over: Some(&taken), ..veteran() });
        let owner = |claim: Claim| judge(nothing.agent("agent"), false, &claim);
        assert_eq!((owner(veteran()), owner(claim)), (Ours, Lost(THERE.into())));
        assert_eq!(owner(Claim { generation: 1, ..claim }), ToTake(THERE.into()));
        assert_eq!(owner(Claim { generation: 1, deployed_generation: Some(1), ..claim }), Lost(THERE.into()));

        let without_secrets = live(None, "their id", State::default());
        assert_eq!(judge(without_secrets.agent("agent"), false, &veteran()), Lost(String::new()));
    }
}
