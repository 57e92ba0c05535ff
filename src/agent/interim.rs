//! Settings that stand in for the wanted ones while those must wait: a lost agent comes back as it last ran, and a
//! rollback returns an agent to what it last ran well with.

use jiff::Timestamp;

use super::{
    agent_state::{ChangeKind, Hold},
    compare::template,
    diff::{self, Diff},
    endpoint::{ca_digest, public_url},
    gate,
    inputs::{Inputs, Interim},
    previous::{self, Previous},
    render::{self, Manifests},
    settings::Settings,
    snapshot::Snapshot,
    unknown_version::known_version,
    workload::{Workload, name_of},
};
use crate::{fleet::duration::GoDuration, json::JsonExt};

/// `manifests` are those of the wanted settings.
pub fn choose(inputs: &Inputs, manifests: &Manifests, snapshot: &Snapshot, now: Timestamp) -> Option<Interim> {
    let is_this_changes = |previous: &Previous| previous.change == inputs.desired.change.to_string();
    if inputs.pacing.is_rolling_back
        && let Some(previous) = Previous::of(inputs, snapshot).filter(is_this_changes)
    {
        let mut settings = inputs.settings().clone();
        keep_workload(&mut settings, previous.workload);
        let (hold, pending) = (Hold::RolledBack, ChangeKind::Rollout);
        return Some(Interim { settings, hold, pending, moves: [false; 3], is_rollback: true });
    }
    // One that has never worked has nothing to come back to.
    if inputs.is_settled() || inputs.heard_at.is_none() || snapshot.taken_from.is_some() {
        return None;
    }
    let wanted = diff::diff(inputs, manifests, snapshot, now);
    let is_lost = match snapshot.is_downstream {
        true => wanted.restores_a_vital_part() || snapshot.agent(&inputs.settings().namespace).credential().is_none(),
        false => snapshot.bundle.is_none(),
    };
    if !is_lost || wanted.is_forced() || wanted.has_begun || wanted.is_namespace_move {
        return None;
    }
    let mut settings = inputs.settings().clone();
    let moves = keep_endpoint(&mut settings, inputs, snapshot);
    let hold = gate::guard(inputs, &Diff { moves, ..wanted }, now)?;
    if hold != Hold::MoveTrial {
        keep_pod(&mut settings, inputs, snapshot);
    }
    let kind = render::first_workload_kind(&settings);
    let [kept, new] = [&settings, inputs.settings()].map(|settings| render::workload::workload(settings, kind));
    let pending = match () {
        () if !template::differences(&kept, &new).template.is_empty() => ChangeKind::Rollout,
        () if moves.contains(&true) => ChangeKind::Reregister,
        () => return None,
    };
    Some(Interim { settings, hold, pending, moves, is_rollback: false })
}

fn keep_pod(settings: &mut Settings, inputs: &Inputs, snapshot: &Snapshot) {
    let agent = snapshot.agent(&inputs.settings().namespace);
    if agent.config_map().is_some() {
        let interval = agent.config().garbage_collection_interval.parse();
        settings.garbage_collection_interval.value = interval.unwrap_or(GoDuration::ZERO);
    }
    match previous::last_given(inputs, snapshot) {
        Some(workload) => keep_workload(settings, workload),
        // With neither a Bundle nor a workload, the FleetAgent still knows the image.
        None => keep_image(settings, &inputs.record.report.applied_image),
    }
}

fn keep_image(settings: &mut Settings, image: &str) {
    if let Some(version) = known_version(image) {
        (settings.image.value, settings.version.value) = (image.to_owned(), version);
    }
}

fn keep_workload(settings: &mut Settings, workload: Workload) {
    keep_image(settings, template::first_image(&workload));
    // The copy of a pull Secret that only the newer settings name would not be used.
    let pulls_with = workload.pod_spec().items("/imagePullSecrets");
    if !settings.pull_secrets.iter().map(String::as_str).eq(pulls_with.iter().map(name_of)) {
        settings.pull_secrets.value.clear();
    }
    settings.kept_workload = Some(Box::new(workload));
}

/// Goes back to the management URL, CA and TLS mode that the agent last worked with, as far as they are known.
/// Returns which of the three that has changed.
fn keep_endpoint(settings: &mut Settings, inputs: &Inputs, snapshot: &Snapshot) -> [bool; 3] {
    let (agent, report) = (snapshot.agent(&inputs.settings().namespace), &inputs.record.report);
    let (before, wanted_url) = (settings.endpoint_parts(), public_url(&settings.url));
    let ways = [agent.credential(), agent.bootstrap(), agent.previous()].into_iter().flatten();
    let ways: Vec<_> = ways.map(|access| access.endpoint).collect();
    let is_sent = ways.iter().any(|way| public_url(&way.url) == wanted_url && wanted_url != *report.applied_url);
    if !snapshot.is_downstream || report.applied_url.is_empty() || agent.state().r#move.is_some() || is_sent {
        return [false; 3];
    }
    if wanted_url != *report.applied_url {
        settings.url.value = report.applied_url.to_string();
    }
    let is_sent = ways.iter().any(|way| ca_digest(&way.ca) == ca_digest(&settings.ca));
    if let Some(way) = ways.into_iter().find(|way| ca_digest(&way.ca) == *report.applied_ca && !is_sent) {
        settings.ca.value = way.ca;
    }
    settings.tls_mode.value = agent.config().tls_mode.parse().unwrap_or(*settings.tls_mode);
    let after = settings.endpoint_parts();
    std::array::from_fn(|part| before[part] != after[part])
}
