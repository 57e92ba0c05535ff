//! The workload that an agent last ran well with, kept for a rollback.
//!
//! It is an annotation of the Bundle, or of the workload itself with `manageAgent: false`. So it is stored by the very
//! write that makes the change, and holds no value that was not there before. Later releases must read it.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::{bundle::LiveBundle, inputs::Inputs, render::patch, snapshot::Snapshot, workload::Workload};
use crate::{
    api::{ObjectExt, Write},
    json,
};

pub const ANNOTATION: &str = "fleet-agent-operator.io/previous";

#[derive(Deserialize, Serialize)]
pub struct Previous {
    /// The digest of the change that has replaced it.
    pub change: String,
    pub workload: Workload,
}

impl Previous {
    pub fn of(inputs: &Inputs, snapshot: &Snapshot) -> Option<Self> {
        let previous: Self = serde_json::from_str(holder(inputs, snapshot)?.annotation(ANNOTATION)?).ok()?;
        (previous.workload.namespace() == *inputs.settings().namespace).then_some(previous)
    }

    /// The annotation to write along with a paced change.
    pub fn to_record(inputs: &Inputs, snapshot: &Snapshot) -> Option<String> {
        let change = inputs.desired.change;
        if !inputs.pacing.is_paced || inputs.interim.is_some() || inputs.record.report.shared == Some(change) {
            return None;
        }
        let older = Self::of(inputs, snapshot).filter(|older| is_still_the_way_back(&older.change, inputs));
        let workload = older.map(|older| older.workload).or_else(|| last_given(inputs, snapshot))?;
        Some(json!(Self { change: change.to_string(), workload }).to_string())
    }
}

fn holder<'a>(inputs: &'a Inputs, snapshot: &'a Snapshot) -> Option<&'a Workload> {
    match inputs.sources.bundle_owner {
        Some(_) => Some(&snapshot.bundle.as_ref()?.object),
        None => snapshot.agent(&inputs.settings().namespace).workloads().next(),
    }
}

/// Replaces the annotation of an earlier change. Left there, it would be taken for the way back from a later return
/// to those settings.
pub fn replacement(inputs: &Inputs, snapshot: &Snapshot, text: &str) -> Option<Write> {
    let holder = holder(inputs, snapshot).filter(|it| it.annotation(ANNOTATION).is_some_and(|old| old != text))?;
    Some(Write::patch(holder.reference(), json!({"metadata": {"annotations": {ANNOTATION: text}}})))
}

/// Whether what the agent had before that change is still the last that it ran well with.
pub fn is_still_the_way_back(change: &str, inputs: &Inputs) -> bool {
    let has_succeeded =
        inputs.record.report.last_turn.as_ref().is_some_and(|last| last.proven && last.target == change);
    let has_unfinished_turn = inputs.turn().is_some_and(|turn| turn.fix || !inputs.pacing.has_turn);
    let is_unproven = !has_succeeded && (has_unfinished_turn || inputs.overdue_at().is_some());
    is_unproven || change == inputs.desired.change.to_string()
}

/// The parts of the workload that settings decide, as the agent was last given them.
pub fn last_given(inputs: &Inputs, snapshot: &Snapshot) -> Option<Workload> {
    let namespace = &inputs.settings().namespace;
    let bundled = snapshot.bundle.as_ref().filter(|_| inputs.sources.bundle_owner.is_some());
    let whole = bundled.and_then(LiveBundle::workload).or_else(|| snapshot.agent(namespace).workloads().next())?;
    let spec = json::without_nulls(json!({"template": whole.template(), "replicas": whole.spec["replicas"]}));
    let given = patch::with_additions(Workload::new(whole.kind, &whole.key(), spec), &patch::additions(whole));
    (given.namespace() == **namespace).then_some(given)
}
