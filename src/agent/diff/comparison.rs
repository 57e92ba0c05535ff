//! What the parts of a diff share, and how they tell damage from a new setting.
//!
//! A difference is damage if the agent has had that part as we want it now. Besides
//! [our memory](crate::agent::given), each part has a record of that which outlasts a restart:
//!
//! | Part | Record |
//! |---|---|
//! | all of them | the digest in the FleetAgent |
//! | the workload, RBAC, the network policy | the Bundle |
//! | the ConfigMap, the priority class, the budget | the Cluster's status |

use std::{borrow::Cow, time::Duration};

use jiff::Timestamp;

use super::result::Diff;
use crate::{
    agent::{
        bundle::{self, LiveBundle},
        compare::{self, template},
        field::{Field, Part},
        inputs::{Inputs, Record},
        previous::{ANNOTATION, Previous},
        render::{self, Manifests},
        settings::Settings,
        snapshot::{LiveAgent, Snapshot},
        unknown_version::known_version,
        workload::{MIN_READY_SECONDS, Workload},
    },
    api::{Kind, Object, ObjectExt, Variant, Write, marks},
    digest::Digest,
    fleet::{names, version::Feature},
    time,
};

/// Fleet passes a Bundle on in about a second, and the agent's Helm upgrade takes a few more.
pub const AGENT_DEADLINE: Duration = Duration::from_secs(60);

/// How the agent stands in a move to the management endpoint that is wanted now.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EndpointMove {
    None,
    Trying {
        until: Timestamp,
    },
    /// The deadline has passed, and there is no way back.
    Failed,
    /// It is about to get its old credential back.
    Returning,
    Returned,
}

pub struct Comparison<'a> {
    pub inputs: &'a Inputs,
    pub snapshot: &'a Snapshot,
    pub now: Timestamp,
    /// The wanted or the interim ones, with the old endpoint after a move has failed.
    pub settings: Cow<'a, Settings>,
    /// The objects in the namespace where the agent should be.
    pub agent: LiveAgent<'a>,
    /// What the Bundle should hold, and the write that makes it so.
    pub objects: Vec<Object>,
    pub bundle_write: Option<Write>,
    /// The annotation that keeps the way back.
    pub previous: Option<String>,
    /// The agent is on its way from another namespace.
    pub is_moving: bool,
    pub endpoint_move: EndpointMove,
    /// The agent has had these objects.
    pub had_manifests: bool,
    pub manifests_digest: Digest,
    /// Damage that can be left as it is gets no reason and no write.
    pub leaves_damage: bool,
}

impl<'a> Comparison<'a> {
    pub fn new(inputs: &'a Inputs, manifests: &Manifests, snapshot: &'a Snapshot, now: Timestamp) -> Self {
        let settings = inputs.interim.as_ref().map_or(inputs.settings(), |interim| &interim.settings);
        let (live, previous) = (snapshot.bundle.as_ref(), Previous::to_record(inputs, snapshot));
        let (agent, objects) =
            (snapshot.agent(&settings.namespace), manifests.with_workload(workload_kind(settings, snapshot)));
        let mut objects = bundle::respelt(objects, live);
        for object in &mut objects {
            if let Object::JsonObject(workload) = object {
                add_lasting_parts(workload, inputs, snapshot);
            }
        }
        let mut comparison = Self {
            inputs,
            snapshot,
            now,
            settings: Cow::Borrowed(settings),
            agent,
            bundle_write: inputs.sources.bundle_owner.as_ref().and_then(|uid| {
                bundle::write(settings, &objects, uid, live, previous.as_deref().map(|text| (ANNOTATION, text)), now)
            }),
            previous,
            objects,
            is_moving: !agent.is_running() && snapshot.formers().any(|former| former.workloads().next().is_some()),
            endpoint_move: EndpointMove::None,
            had_manifests: false,
            manifests_digest: manifests.digest(),
            leaves_damage: false,
        };
        comparison.had_manifests = comparison.had_settings()
            || inputs.record.given.manifests == Some(comparison.manifests_digest)
            || comparison.has_applied_its_bundle();
        comparison
    }

    /// Whether the agent has had every setting, perhaps with other labels.
    fn had_settings(&self) -> bool {
        let Inputs { desired, record, .. } = self.inputs;
        let with_its_labels = || Some(desired.digest_with(&serde_json::from_value(self.agent.config().labels).ok()?));
        let has_had_the_wanted = self.inputs.is_settled()
            || record.given.settings.is_some()
            || record.report.applied_digest.is_some_and(|applied| Some(applied) == with_its_labels());
        // An interim for a lost agent is what it had. That of a rollback is not what it had last.
        self.inputs.interim.as_ref().map_or(has_had_the_wanted, |interim| !interim.is_rollback)
    }

    /// Whether a change has begun and is not complete, so that the records are of neither its start nor its end.
    pub fn is_changing(&self) -> bool {
        let Record { report, is_underway, .. } = &self.inputs.record;
        *is_underway || (report.was_ever_applied() && report.applied_digest.is_none())
    }

    /// The Bundle is the one record of the manifests that outlasts both a restart and the FleetAgent.
    fn has_applied_its_bundle(&self) -> bool {
        let Record { report, status, .. } = &self.inputs.record;
        let is_complete = |changed| {
            !self.is_changing()
                && (report.changed_at >= Some(changed) || time::after(changed, AGENT_DEADLINE) < self.now)
        };
        status.agent_deployed_generation.is_some()
            && self.is_delivered() != Some(false)
            && self
                .managed_bundle()
                .is_some_and(|bundle| self.bundle_write.is_none() && bundle.changed_at().is_none_or(is_complete))
    }

    /// `is_recorded` tells whether the part's own record shows that the agent has had it.
    pub fn is_damage(&self, is_recorded: bool) -> bool {
        // An unknown Fleet may have upgraded the agent while we were away.
        let is_unknown = |live| known_version(template::first_image(live)).is_none();
        let has_next_fleet = self.settings.unknown_version.is_some() && self.agent.workloads().any(is_unknown);
        let had_settings = self.endpoint_move == EndpointMove::None && self.had_settings();
        !has_next_fleet && (had_settings || (is_recorded && !self.is_moving))
    }

    /// Completes the reasons of the parts that have no record of their own, and puts the weightiest first.
    pub fn classify(&self, diff: &mut Diff) {
        let is_damage = self.is_damage(false);
        for reason in &mut diff.reasons {
            reason.is_damage |= match reason.field {
                Field::RedeployAgentGeneration | Field::Part(Part::Bundle | Part::Leftovers | Part::CredentialAge) => {
                    false
                }
                Field::Part(Part::Labels) => is_damage && self.inputs.is_settled(),
                Field::Part(Part::Credential) => self.endpoint_move == EndpointMove::None,
                _ => is_damage,
            };
        }
        diff.reasons.sort_by_key(|reason| std::cmp::Reverse(reason.kind));
        diff.reasons.dedup();
        diff.given_manifests = self.had_manifests.then_some(self.manifests_digest);
    }

    /// The Bundle, if its content is ours to keep.
    pub fn managed_bundle(&self) -> Option<&LiveBundle> {
        let is_ours = self.inputs.sources.bundle_owner.is_some();
        self.snapshot.bundle.as_ref().filter(|bundle| is_ours && !bundle.object.is_deleting())
    }

    /// Whether Fleet has passed the wanted Bundle on. `None` if nothing delivers one of ours to the agent.
    pub fn is_delivered(&self) -> Option<bool> {
        let (bundle, delivery) = (self.managed_bundle()?, self.inputs.pacing.delivery.as_ref()?);
        Some(self.bundle_write.is_none() && *delivery.manifest_id == bundle.manifest_id())
    }

    pub fn is_frozen_in_a_move(&self) -> bool {
        self.is_moving && self.inputs.is_frozen()
    }

    /// Whether the live object is what the cluster has stored for this wanted one before.
    pub fn is_as_admitted(&self, wanted: &Object, live: &Object) -> bool {
        let known = &self.inputs.record.evidence.admitted;
        !known.is_empty() && compare::admitted_digest(wanted, live).is_some_and(|it| known.contains(&it.to_string()))
    }

    pub fn marked<K: ObjectExt>(&self, object: K) -> K {
        marks::in_set(object, &names::agent_set(self.settings.scope()))
    }

    /// The writes that make the cluster have this object.
    pub fn converge(&self, wanted: impl Into<Object>) -> Vec<Write> {
        let wanted = self.marked(wanted.into());
        compare::converge(&wanted, self.snapshot.object(&wanted.id()))
    }

    pub fn wanted_workload(&self) -> Workload {
        self.marked(self.objects.iter().find_map(Workload::of).expect("manifests hold a workload").clone())
    }

    /// The agent that does the work: in a namespace move, the old one for as long as it runs.
    pub fn current(&self) -> LiveAgent<'_> {
        self.snapshot.formers().find(|former| self.is_moving && former.is_running()).unwrap_or(self.agent)
    }

    /// Whether the agent has a credential here, and has checked in since it stored it.
    pub fn has_checked_in(&self) -> bool {
        let stored = self.agent.secret(names::AGENT).map(|secret| self.snapshot.our_time(secret.created()));
        self.inputs.record.status.agent.namespace == self.agent.namespace
            && stored.is_some_and(|stored| !(self.is_changing() && self.inputs.is_in_doubt_about(stored)))
            && self.inputs.heard_at >= stored
    }
}

/// A Deployment, unless an agent of a version that came as a StatefulSet already is one.
fn workload_kind(settings: &Settings, snapshot: &Snapshot) -> Kind {
    let live = snapshot.agents(&settings.namespace).flat_map(LiveAgent::workloads).next();
    match live.or(snapshot.bundle.as_ref().and_then(LiveBundle::workload)) {
        Some(existing) if settings.version.has(Feature::SplitContainers) => existing.kind,
        _ => render::first_workload_kind(settings),
    }
}

/// Adds what comes from no setting. It goes along with a change of the pod template, and then stays.
fn add_lasting_parts(wanted: &mut Workload, inputs: &Inputs, snapshot: &Snapshot) {
    let credential = &inputs.sources.credential;
    let bundled = snapshot.bundle.as_ref().and_then(LiveBundle::workload);
    let owed = credential.ongoing.as_ref().filter(|ongoing| ongoing.owes_restart()).map(|ongoing| &*ongoing.id);
    let recorded = credential.record.as_ref().and_then(|record| record.restart.as_deref());
    // A rollback must not take an older mark along, nor a lost Bundle come back without one.
    let mark = owed.or(bundled.map_or(recorded, Workload::swap_mark));
    mark.inspect(|id| wanted.set_swap_mark(id));

    let live = snapshot.agent(&inputs.settings().namespace).workloads().next();
    let is_changing = match bundled.filter(|_| inputs.sources.bundle_owner.is_some()).or(live) {
        Some(present) => {
            let is_marked_anew = owed.is_some() && present.swap_mark() != owed;
            present.min_ready_seconds() > 0
                || is_marked_anew
                || !template::differences(wanted, present).template.is_empty()
        }
        // The first Bundle replaces the pod that was installed on the site.
        None => !snapshot.is_downstream,
    };
    // The other strategies stop the old pod first in any case.
    if is_changing && wanted.kind == Kind::Deployment && !wanted.is_recreate() {
        wanted.raise_min_ready_seconds(MIN_READY_SECONDS);
    }
}
