//! Carries out the steps of a [swap](crate::swap). Each can be repeated after a crash at any of its writes.

use k8s_openapi::api::core::v1::{Secret, ServiceAccount};
use serde_json::json;

use super::{reader::Reader, reconciler::Reconciler};
use crate::{
    agent::{bundle::LiveBundle, inputs::Inputs, render, snapshot::Snapshot, swapping},
    api::{
        JsonObject, Key, Kind, ObjectExt, SecretExt, Token, Write,
        bundle::{Errand, UID_LABEL},
        rbac,
        swap::{
            self, CREDENTIAL_ANNOTATION, Ending, MOVE_PROGRESS_ANNOTATION, MOVE_TO_ANNOTATION, Purpose,
            SWAP_ANNOTATION, Swap,
        },
    },
    controllers::{error::Failure, members},
    fleet::keys,
    json::JsonExt,
    kubernetes::RequestError,
    problem::{Cause, Problem},
    registration::objects::TokenValues,
    swap::{
        charts::Parcel,
        machine::{Action, Ongoing},
        objects::{self, Destination},
    },
    telemetry::events::Severity,
};

impl Reconciler<'_> {
    /// Returns `false` if Kubernetes must first fill in a token.
    pub async fn advance_swap(
        &mut self,
        inputs: &Inputs,
        snapshot: &Snapshot,
        action: &Action,
    ) -> Result<bool, Failure> {
        let (context, Some((ongoing, (token, _)))) =
            (self.context, inputs.sources.credential.ongoing.as_ref().zip(self.swap_token()))
        else {
            return Ok(true);
        };
        match action {
            Action::Advance(next) => {
                let patch = json!({"metadata": {"annotations": {SWAP_ANNOTATION: swap::stored(next)}}});
                context.send(&Write::patch(token.reference(), patch).at(token.revision())).await?;
                if ongoing.swap.step == swap::Step::TestingRoute && next.step != ongoing.swap.step {
                    self.withdraw(Errand::RouteTest, &ongoing.id).await?;
                }
            }
            Action::TestRoute => return self.test_route(inputs, snapshot, ongoing, &token).await,
            Action::Issue => self.issue(&ongoing.id).await?,
            Action::Ship => return self.ship(inputs, ongoing, &token).await,
            Action::End(ending) => self.end_swap(inputs, ongoing, *ending).await?,
            Action::CleanUp => self.clean_up_swap().await?,
        }
        Ok(true)
    }

    async fn issue(&mut self, id: &str) -> Result<(), RequestError> {
        self.prepare_for_errands().await?;
        let present = match self.granted_request() {
            Some(request) => self.context.get_json(&request.reference().id).await?,
            None => None,
        };
        self.context.send(&Write::create(&objects::request(&self.cluster, id, present.as_ref()))).await.map(drop)
    }

    /// Gives the Cluster the label that errands target. It also gets the name of its join token, which the
    /// registrations of a swap would otherwise be taken to tell.
    pub async fn prepare_for_errands(&mut self) -> Result<(), RequestError> {
        let cluster = self.cluster.clone();
        let requests = self.context.caches.requests_of_client(&cluster.client());
        let granted = requests.iter().rfind(|request| request.is_granted).map(|request| &*request.token);
        let token = cluster.registered_token().or(granted);
        if cluster.label(UID_LABEL) == Some(cluster.uid()) && cluster.registered_token() == token {
            return Ok(());
        }
        let metadata = json!({"labels": {UID_LABEL: cluster.uid()}, "annotations": {keys::REGISTERED_TOKEN: token}});
        self.update_cluster(&Write::patch(cluster.reference(), json!({"metadata": metadata})).at(cluster.revision()))
            .await
    }

    async fn destination(&self, swap: &Swap) -> Result<Destination, Failure> {
        if swap.purpose != Purpose::Departure {
            let (cluster, cluster_namespace) = (self.cluster.key.clone(), self.cluster_namespace());
            return Ok(Destination {
                url: swap.url.clone(),
                ca: swap.ca.clone(),
                cluster,
                cluster_namespace,
                ..Default::default()
            });
        }
        let key = self.cluster.key.sibling(&swap.to);
        let secret = self.context.get::<Secret>(&key).await?.ok_or_else(|| "it does not exist".to_owned());
        let unusable = |fault| Problem::new(Cause::InvalidCluster, Kind::Secret.id(&key), fault, "Run `move` again.");
        Ok(secret.and_then(|secret| Destination::from_secret(&secret)).map_err(unusable)?)
    }

    async fn test_route(
        &mut self,
        inputs: &Inputs,
        snapshot: &Snapshot,
        ongoing: &Ongoing,
        token: &Token,
    ) -> Result<bool, Failure> {
        let (context, mut to) = (self.context, self.destination(&ongoing.swap).await?);
        if ongoing.swap.purpose == Purpose::Move {
            let account = objects::route_test_account(&to.cluster_namespace, &ongoing.id);
            if context.caches.secrets.get(&members::token_secret(&account)).is_none() {
                let stored = context.send(&Write::upsert(&rbac::account(&account))).await?;
                members::request_token(context, &account, stored.text("/metadata/uid")).await?;
            }
            let Some(secret) = members::read_token(context, &account).await? else { return Ok(false) };
            to.route_test_token = secret.entry("token");
        }
        self.prepare_for_errands().await?;
        // The pod that the agent has is known to run there.
        let wanted = render::workload::workload(inputs.settings(), Kind::Deployment);
        let pod = snapshot.bundle.as_ref().and_then(LiveBundle::workload).unwrap_or(&wanted).template();
        self.send_errand(self.parcel(inputs, ongoing).route_test(&to, pod, &token.reference())).await
    }

    async fn ship(&mut self, inputs: &Inputs, ongoing: &Ongoing, token: &Token) -> Result<bool, Failure> {
        let (context, mut to) = (self.context, self.destination(&ongoing.swap).await?);
        if let Some(request) = context.caches.registrations.get(&objects::request_key(&self.cluster.key, &ongoing.id)) {
            // It is never reviewed, because its first use must be the agent's.
            let secret = members::read_token(context, &request.account(&to.cluster_namespace)).await?;
            to.token = secret.map(|secret| secret.entry("token")).unwrap_or_default();
        }
        let way_back = TokenValues::stored_in(context.get(&token.key()).await?.as_ref());
        if to.token.is_empty() || way_back.token.is_empty() {
            return Ok(false);
        }
        self.prepare_for_errands().await?;
        self.send_errand(self.parcel(inputs, ongoing).credential(&to, &way_back.entries(), &token.reference())).await
    }

    fn parcel<'a>(&'a self, inputs: &'a Inputs, ongoing: &'a Ongoing) -> Parcel<'a> {
        Parcel { cluster: &self.cluster, agent_namespace: &inputs.settings().namespace, id: &ongoing.id }
    }

    async fn send_errand(&self, (values, bundle): (Secret, JsonObject)) -> Result<bool, Failure> {
        self.context.send(&Write::upsert(&values)).await?;
        self.context.send(&Write::upsert(&bundle)).await?;
        Ok(true)
    }

    async fn end_swap(&mut self, inputs: &Inputs, ongoing: &Ongoing, ending: Ending) -> Result<(), RequestError> {
        let record = inputs.sources.credential.record.clone().unwrap_or_default();
        let record = swapping::ended(record, ongoing, ending, self.granted_registration().unwrap_or_default());
        self.update_cluster(&self.cluster.annotate(json!({CREDENTIAL_ANNOTATION: swap::stored(&record)}))).await?;
        self.context.telemetry.metrics.count_swap(ongoing.swap.purpose, ending);
        let message = match ending {
            Ending::Arrived => "The agent uses its new credential, and the old one is revoked.",
            Ending::FellBack => "The agent did not take the credential that it was sent, and has registered again.",
            Ending::RouteFailed => "Nothing has come in on the new route, so the agent keeps its old one.",
            Ending::Cancelled => "The move is no longer wanted, and the agent has not been touched.",
        };
        self.context.announce(self.cluster.reference(), Severity::Normal, "SwapEnded", message).await;
        Ok(())
    }

    /// Deletes an errand's Bundle and its values.
    pub async fn withdraw(&self, errand: Errand, id: &str) -> Result<(), RequestError> {
        let (context, key) = (self.context, self.cluster.key.sibling(&errand.bundle(id)));
        if let Some(bundle) = context.caches.bundles.get(&key).filter(|bundle| !bundle.is_deleting) {
            context.send(&Write::delete(Kind::Bundle.id(&key).with_uid(&bundle.uid))).await?;
        }
        self.delete_if_present::<Secret>(&key, context.caches.secrets.get(&key).is_some()).await
    }

    async fn delete_if_present<K>(&self, key: &Key, may_exist: bool) -> Result<(), RequestError>
    where
        K: crate::kubernetes::Readable,
    {
        if may_exist && let Some(object) = self.context.client.get::<K>(key).await? {
            self.context.send(&Write::delete(object.reference())).await?;
        }
        Ok(())
    }

    /// A Cluster can gain a kubeconfig in the middle of a swap. Once that leads to the agent, it is a better way back:
    /// if the agent has stored the unused credential, that is now dead, and is repaired like any other.
    /// Another management cluster's credential is not ours to end, so that keeps its way back.
    pub async fn drop_swap_once_imported(&mut self, inputs: &Inputs) -> Result<(), Failure> {
        let may_leave = |swap: &Swap| swap.purpose == Purpose::Departure && swap.step >= swap::Step::Shipping;
        let swap = self.swap_token().and_then(|(token, _)| token.swap.clone());
        if swap.is_none_or(|swap| may_leave(&swap)) || self.context.options.is_observing {
            return Ok(());
        }
        let (Some(downstream), settings) = (self.connect(inputs).await?, inputs.settings()) else { return Ok(()) };
        let mut reader = Reader::new(&downstream.client);
        reader.read_agent(&settings.namespace, false).await.map_err(|error| downstream.explain(&error))?;
        if reader.snapshot.agent(&settings.namespace).belongs_to(&settings.cluster, &settings.client_id) {
            self.clean_up_swap().await?;
        }
        Ok(())
    }

    /// A move to another management cluster must not go on by itself once a revocation is lifted.
    pub async fn call_off_departure(&mut self) -> Result<(), RequestError> {
        let name = self.cluster.annotation(MOVE_TO_ANNOTATION).filter(|_| !self.cluster.has_left());
        let Some(key) = name.map(|name| self.cluster.key.sibling(name)) else { return Ok(()) };
        if self.context.caches.secrets.get(&key).is_some()
            && let Some(secret) = self.context.get::<Secret>(&key).await?
            && Destination::from_secret(&secret).is_ok()
        {
            self.context.send(&Write::delete(secret.reference())).await?;
        }
        let annotations = json!({MOVE_TO_ANNOTATION: null, MOVE_PROGRESS_ANNOTATION: null});
        self.update_cluster(&self.cluster.annotate(annotations)).await
    }

    /// Deletes all objects of the swap, if there is one, but a credential that the agent has used.
    pub async fn clean_up_swap(&self) -> Result<(), RequestError> {
        let (context, Some((token, id))) = (self.context, self.swap_token()) else { return Ok(()) };
        for errand in [Errand::RouteTest, Errand::Credential] {
            self.withdraw(errand, &id).await?;
        }
        let (namespace, is_a_move) =
            (self.cluster_namespace(), token.swap.as_ref().is_some_and(|it| it.purpose == Purpose::Move));
        self.delete_if_present::<ServiceAccount>(&objects::route_test_account(&namespace, &id), is_a_move).await?;
        let request = context.caches.registrations.get(&objects::request_key(&self.cluster.key, &id));
        if let Some(unused) = request.filter(|request| context.caches.used_since(request, &namespace).is_none()) {
            for write in context.caches.revocation_of(&unused, &namespace) {
                context.send(&write).await?;
            }
        }
        context.send(&Write::delete(token.reference())).await.map(drop)
    }
}
