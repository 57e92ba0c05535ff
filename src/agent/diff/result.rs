//! The differences that were found, and the writes that would remove them.

use crate::{
    agent::{
        agent_state::{AgentState, ChangeKind, Reason},
        field::{Field, Part},
        health::ObservedHealth,
        workload::Workload,
    },
    api::{Object, Write},
    digest::Digest,
    swap::machine::Action,
};

/// Writes are sent in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Phase {
    /// A pointer in the old namespace, so that a move that is abandoned halfway is still found.
    Pointer,
    Namespace,
    /// Before the ConfigMap records a redeploy as served, so that a crash cannot lose it.
    WorkloadCopy,
    /// It records a restart before that begins.
    ConfigMap,
    /// What the workload needs.
    Support,
    Credential,
    /// Two agents must never run at once.
    StopFormerAgent,
    /// Before the workload, or the agent would undo the change.
    Bundle,
    Workload,
    /// What the workload has let go of.
    Removal,
    Restart,
    Leftovers,
    Recreation,
}

#[derive(Clone, Debug, Default)]
pub struct Diff {
    /// The weightiest first.
    pub reasons: Vec<Reason>,
    pub writes: Vec<(Phase, Write)>,
    /// Why the change is not complete when the writes are done.
    pub wait: Option<AgentState>,
    /// The same, if only the agent's arrival on a new management endpoint is missing.
    pub endpoint_wait: Option<AgentState>,
    /// The same for a swap that changes no setting.
    pub swap_wait: Option<AgentState>,
    /// The next step of a swap, which no hold stops.
    pub swap_action: Option<Action>,
    /// The change entered the history when its swap began.
    pub is_in_history: bool,
    /// The damage that is left out, because repairs are off.
    pub unrepaired: ChangeKind,
    pub health: ObservedHealth,
    pub notes: Vec<String>,

    // For the gate.
    /// The writes would start to replace the agent's pod.
    pub would_restart: bool,
    /// A change that has begun is seen through.
    pub has_begun: bool,
    pub is_working: bool,
    pub was_installed: bool,
    /// The agent runs what it was last given, and has checked in with that. It may have gone silent since.
    pub is_well: bool,
    /// Its last change is in question, and the wanted workload is the one from before.
    pub is_revert: bool,
    /// Which of the management URL, the CA and the TLS mode get a new value.
    pub moves: [bool; 3],

    // For the plan's dry runs.
    pub is_namespace_move: bool,
    /// The write of the Bundle and of the workload, even if they must wait.
    pub bundle: Option<Write>,
    pub workload_write: Option<Write>,
    /// The workload's write, if it cannot be tried until the new namespace is prepared.
    pub late_dry_run: Option<Write>,
    /// The workload as it will be, if it gets new pods.
    pub next_workload: Option<Workload>,
    /// The workload that is to be made anew.
    pub recreated: Option<Workload>,

    // For the plan and its outcome, where each is described.
    pub gives_up_credential: bool,
    pub needs_token: bool,
    pub serves_generation: bool,
    pub has_leftovers: bool,

    // To be remembered.
    /// The objects that are written, as we want them, to see what admission makes of them.
    pub wanted: Vec<Object>,
    /// Set if only the cluster's admission makes the workload differ.
    pub admitted: Option<Digest>,
    /// The digest of the manifests, if the agent has had them all.
    pub given_manifests: Option<Digest>,
}

impl Diff {
    pub fn because(&mut self, kind: ChangeKind, field: impl Into<Field>, detail: impl Into<String>) -> &mut Reason {
        self.reasons.push_mut(Reason { kind, field: field.into(), detail: detail.into(), is_damage: false })
    }

    pub fn write(&mut self, phase: Phase, writes: impl IntoIterator<Item = Write>) {
        self.writes.extend(writes.into_iter().map(|write| (phase, write)));
    }

    pub fn ordered_writes(&self) -> Vec<Write> {
        let mut writes = self.writes.clone();
        writes.sort_by_key(|(phase, _)| *phase);
        writes.into_iter().map(|(_, write)| write).collect()
    }

    pub fn kind(&self) -> ChangeKind {
        self.reasons.iter().map(|reason| reason.kind).max().unwrap_or_default()
    }

    pub fn has(&self, kind: ChangeKind) -> bool {
        self.reasons.iter().any(|reason| reason.kind == kind)
    }

    /// Whether the pod must go although its template may stay.
    pub fn needs_restart(&self) -> bool {
        self.has(ChangeKind::Restart) || self.has(ChangeKind::Reregister)
    }

    /// All reasons but tidying up.
    fn real_reasons(&self) -> impl Iterator<Item = &Reason> {
        self.reasons.iter().filter(|reason| reason.field != Part::Leftovers.into())
    }

    pub fn main_reason(&self) -> Option<&Reason> {
        self.real_reasons().next()
    }

    pub fn is_forced(&self) -> bool {
        self.reasons.iter().any(|reason| reason.field == Field::RedeployAgentGeneration)
    }

    pub fn begins_a_scheduled_rotation(&self) -> bool {
        !self.is_in_history && self.main_reason().is_some_and(|reason| reason.field == Part::CredentialAge.into())
    }

    /// Whether it only takes back a change that has not worked, which nothing holds.
    pub fn is_retreat(&self) -> bool {
        self.is_revert && !self.is_well && !self.needs_restart()
    }

    pub fn restores_a_vital_part(&self) -> bool {
        self.reasons.iter().any(|reason| reason.field.is_vital())
    }

    pub fn is_only_damage(&self) -> bool {
        self.real_reasons().all(|reason| reason.is_damage)
    }

    /// Whether it puts back what the agent had, and serves no new wish that could not wait for that.
    pub fn is_repair(&self) -> bool {
        let Some(main) = self.main_reason().filter(|main| main.is_damage && !self.is_forced()) else { return false };
        main.field == Part::Credential.into()
            || self.real_reasons().all(|it| it.is_damage || it.field == Part::Labels.into())
    }
}
