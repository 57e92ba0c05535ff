//! The two cheaper forms of a check: a [glance], and a [new image](new_image) alone. Where either gives `None`, a whole
//! check follows.

use jiff::Timestamp;

use super::{downstream::Downstream, reader::Reader, reconciler::Reconciler};
use crate::{
    agent::{
        bundle::LiveBundle,
        glance,
        inputs::Inputs,
        new_image,
        plan::{Expected, Outcome},
        render::render,
        snapshot::Snapshot,
        workload::Workload,
    },
    api::Kind,
    controllers::{credentials, error::Failure},
    fleet::names,
};

impl Reconciler<'_> {
    pub async fn glance(&mut self, inputs: &Inputs, last: &Outcome) -> Result<Option<Outcome>, Failure> {
        let namespace = inputs.settings().namespace.as_str();
        let kind = if let Some(Expected::Unchanged { kind, .. }) = last.expected { kind } else { Kind::Deployment };
        let Some((downstream, workload)) = self.open_at_workload(inputs, kind).await? else { return Ok(None) };
        let snapshot = if last.expected == Some(Expected::NewPod) {
            let mut reader = Reader::new(&downstream.client);
            reader.snapshot.insert(workload);
            if glance::needs_pods(inputs, reader.snapshot.agent(namespace)) {
                reader.read_pods(namespace).await.map_err(|error| downstream.explain(&error))?;
            }
            reader.snapshot
        } else {
            self.with_credential(&downstream, workload, namespace).await?
        };
        Ok(glance::outcome(inputs, last, snapshot.agent(namespace)).filter(|_| !snapshot.is_credential_revoked))
    }

    pub async fn pass_on_image(&mut self, inputs: &mut Inputs) -> Result<Option<Outcome>, Failure> {
        let Some((mut downstream, workload)) = self.open_at_workload(inputs, Kind::Deployment).await? else {
            return Ok(None);
        };
        let namespace = &inputs.settings().namespace;
        let mut snapshot = self.with_credential(&downstream, workload, namespace).await?;
        downstream.hide(snapshot.agent(namespace).credential().map(|credential| credential.token));
        snapshot.bundle = self.context.get_json(&Kind::Bundle.id(&self.cluster.bundle())).await?.map(LiveBundle::new);

        let now = Timestamp::now();
        let Some(diff) = new_image::diff(inputs, &render(inputs.settings()), &snapshot, now) else { return Ok(None) };
        let Some(write) = &diff.workload_write else { return Ok(None) };
        // A refusal may be due to damage that we have not seen, such as a lost ServiceAccount.
        let admitted = downstream.client.dry_run(write).await.ok().and_then(|it| serde_json::from_value(it).ok());
        let notes = self.memory.last_check.as_ref().map(|last| last.outcome.notes.clone()).unwrap_or_default();
        let Some(mut plan) = admitted.and_then(|it| new_image::plan(&diff, &it, notes)) else { return Ok(None) };
        self.downstream = Some(downstream);
        if self.rehearse(&plan).await.is_err() {
            return Ok(None);
        }
        plan.dry_runs.clear();
        self.apply(inputs, &snapshot, &diff, plan, now).await.map(Some)
    }

    /// It is not asked whether this is the management cluster, so nothing may be written there.
    async fn open_at_workload(
        &mut self,
        inputs: &Inputs,
        kind: Kind,
    ) -> Result<Option<(Downstream, Workload)>, Failure> {
        let opened = self.open(inputs, &kind.id(&inputs.settings().key(names::AGENT))).await?;
        Ok(opened.and_then(|(downstream, workload)| Some((downstream, workload?))))
    }

    async fn with_credential(
        &self,
        downstream: &Downstream,
        workload: Workload,
        namespace: &str,
    ) -> Result<Snapshot, Failure> {
        let mut reader = Reader::new(&downstream.client);
        reader.read_credential(namespace).await.map_err(|error| downstream.explain(&error))?;
        let mut snapshot = reader.snapshot;
        snapshot.insert(workload);
        if let Some(token) = snapshot.agent(namespace).credential().map(|credential| credential.token) {
            snapshot.is_credential_revoked = credentials::is_revoked(self.context, &token).await?;
        }
        Ok(snapshot)
    }
}
