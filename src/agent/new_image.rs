//! The commonest change: a working agent is to get another image, and nothing else.
//!
//! The agent does that itself, from its Bundle. So only what the new pod needs is read and tried first, which is a third of
//! a whole check. In any doubt these functions say no, and a whole check follows.

use jiff::Timestamp;

use super::{
    agent_state::{ChangeKind, UP_TO_DATE},
    compare::template,
    diff::{self, Diff},
    endpoint::{ca_digest, normalised_url},
    field::Field,
    gate::gate,
    health::Health,
    inputs::{Desired, Inputs},
    plan::{DryRun, Expected, Outcome, Plan},
    probe_pod,
    render::Manifests,
    settings::Source,
    snapshot::{Account, Snapshot},
    unknown_version::known_version,
    workload::Workload,
};
use crate::api::{Kind, ObjectExt, Write};

/// By what the management cluster shows: whether the agent works, has had every other setting, and may restart now.
pub fn is_due(inputs: &Inputs, now: Timestamp) -> bool {
    let Inputs { sources, pacing, record, .. } = inputs;
    let mut restart = Diff { would_restart: true, is_working: true, is_well: true, ..Diff::default() };
    restart.because(ChangeKind::Rollout, Field::Image, "");
    // A change that was held may have damage waiting with it.
    record.report.deployed_reason == UP_TO_DATE
        && record.report.healthy_reason == <&str>::from(Health::CheckingIn)
        && inputs.has_a_quiet_agent()
        && inputs.settings().is_imported
        && inputs.settings().unknown_version.is_none()
        && sources.stray_namespace.is_none()
        && pacing.delivery.is_some()
        && !(inputs.is_settled() || inputs.is_frozen() || record.is_underway)
        // A rollout judges by the pods' ages, and an edit by hand has to be told from the change.
        && !(pacing.is_paced || pacing.are_repairs_off)
        && has_had_the_rest(inputs)
        && gate(inputs, &restart, None, now).is_none()
}

fn has_had_the_rest(inputs: &Inputs) -> bool {
    let (Desired { settings, pull_secrets, server, .. }, report) = (&inputs.desired, &inputs.record.report);
    let mut old = settings.clone();
    old.image.value = report.applied_image.to_string();
    if let Some(version) = known_version(&old.image).filter(|_| old.version.source == Source::ImageTag) {
        old.version.value = version;
    }
    old.version.minor() == settings.version.minor()
        && report.applied_digest == Some(Desired::new(old, pull_secrets.clone(), *server).digest)
}

/// The snapshot holds the Bundle, the Deployment and the credential.
pub fn diff(inputs: &Inputs, manifests: &Manifests, snapshot: &Snapshot, now: Timestamp) -> Option<Diff> {
    let (settings, agent) = (inputs.settings(), snapshot.agent(&inputs.settings().namespace));
    let (live, credential) = (agent.workload(Kind::Deployment)?, agent.credential()?);
    // With the other strategy the old pod would stop before the new one has shown that it works.
    let is_safe = !live.is_recreate() && !live.is_deleting() && live.has_only_ready_pods();
    let can_restart = Account::of(&credential.token).is_some()
        && credential.cluster.as_ref() == Some(&settings.cluster)
        && normalised_url(&credential.endpoint.url) == normalised_url(&settings.url)
        // An agent stores no CA where the system's roots suffice.
        && (credential.endpoint.ca.is_empty() || ca_digest(&credential.endpoint.ca) == ca_digest(&settings.ca))
        && !snapshot.is_credential_revoked;
    let is_delivered = *inputs.pacing.delivery.as_ref()?.manifest_id == snapshot.bundle.as_ref()?.manifest_id();
    let diff = diff::of_the_workload(inputs, manifests, snapshot, now);
    let is_the_image = diff.reasons.iter().map(|it| (it.field, it.is_damage)).eq([(Field::Image, false)]);
    (is_safe && can_restart && is_delivered && is_the_image).then_some(diff)
}

/// `admitted` is the reply to a dry run of the diff's workload. If a webhook has changed that, the plan is `None`.
pub fn plan(diff: &Diff, admitted: &Workload, notes: Vec<String>) -> Option<Plan> {
    let outcome = Outcome {
        state: diff.wait.clone()?,
        pending: ChangeKind::Rollout,
        changes_pod: true,
        expected: Some(Expected::NewPod),
        notes,
        ..Outcome::default()
    };
    let dry_runs = vec![DryRun { write: Write::create(&probe_pod::of(admitted)), replaces: None }];
    let plan = Plan { dry_runs, writes: vec![diff.bundle.clone()?], outcome, ..Plan::default() };
    template::differences(diff.next_workload.as_ref()?, admitted).is_empty().then_some(plan)
}
