//! The agent's ConfigMap and credential: what it reads only at start.

use std::collections::BTreeMap;

use super::{
    comparison::{Comparison, EndpointMove},
    result::{Diff, Phase},
};
use crate::{
    agent::{
        agent_state::ChangeKind::{Reregister, Restart, Update},
        endpoint::{TlsMode, ca_digest, normalised_url, public_url},
        field::{Field, Part},
        ownership::other_manager,
        render,
        settings::effective_interval,
        snapshot::{Access, Account, AgentConfig},
        state::{self, State, owner_mark},
    },
    api::{Kind, ObjectExt, SecretExt, Write, marks},
    fleet::{duration::GoDuration, hashes, names},
    json,
};

pub const AGED: &str = "the credential has reached the age of rotateCredentialsAfter";

impl Comparison<'_> {
    pub fn explain_identity(&self, diff: &mut Diff) {
        let agent = self.agent;
        if let Some(former) = self.snapshot.formers().next().filter(|_| self.is_moving) {
            diff.because(Reregister, Field::Namespace, format!("{} -> {}", former.namespace, agent.namespace));
        } else if agent.workloads().next().is_none() && agent.credential().is_none() && self.saved_workload().is_none()
        {
            diff.because(Reregister, Part::Agent, format!("not installed in namespace {}", agent.namespace));
        } else if self.endpoint_move == EndpointMove::Returning {
            diff.because(
                Restart,
                Part::Rollback,
                "the agent did not come back on the new management URL, CA or TLS mode",
            );
        } else {
            self.explain_credential(diff);
            self.explain_generation(diff);
            let config = self.compare_config();
            // The ConfigMap is written whole, so new labels cannot go ahead of its repair.
            let is_left =
                self.leaves_damage && config.is_repair() && !config.restores_a_vital_part() && !diff.needs_restart();
            diff.reasons.extend(config.reasons.into_iter().filter(|_| !is_left));
        }
    }

    /// A rotation that is merely due can wait for an agent that is at rest.
    pub fn explain_age(&self, diff: &mut Diff) {
        let Self { inputs, agent, .. } = self;
        let is_at_rest = diff.reasons.is_empty() && diff.is_well && self.bundle_write.is_none();
        let is_free = self.endpoint_move == EndpointMove::None && !inputs.is_frozen() && !inputs.sources.is_silent;
        let account = agent.credential().and_then(|credential| Account::of(&credential.token));
        if is_at_rest && is_free && account.is_some_and(|it| Some(it.uid) == inputs.sources.credential.aged) {
            diff.because(Reregister, Part::CredentialAge, AGED);
        }
    }

    fn explain_credential(&self, diff: &mut Diff) {
        let taken =
            self.snapshot.taken_from.as_deref().map(|url| format!("the agent is taken from {}", other_manager(url)));
        let mut lost =
            |detail: &str| _ = diff.because(Reregister, Part::Credential, taken.as_deref().unwrap_or(detail));
        let to_set_aside = self.agent.state().step.and_then(|restart| restart.credential);
        let access = match (self.agent.credential(), self.agent.bootstrap()) {
            (Some(credential), _) => {
                if self.snapshot.is_credential_revoked || taken.is_some() {
                    lost("the management cluster no longer accepts it");
                } else if credential.cluster.as_ref() != Some(&self.settings.cluster) {
                    lost("it was not issued for this Cluster");
                } else if to_set_aside.as_deref() == Some(credential.secret.uid()) {
                    lost("its replacement was interrupted");
                }
                credential
            }
            (None, Some(bootstrap)) => {
                if self.snapshot.is_bootstrap_stale {
                    lost("the import token ended before the agent registered");
                }
                bootstrap
            }
            (None, None) => return lost("the agent has none, and no bootstrap Secret to get one"),
        };
        let (deployed, wanted) = (&access.endpoint.url, &self.settings.url);
        if normalised_url(deployed) != normalised_url(wanted) {
            diff.because(
                Reregister,
                Field::ApiServerUrl,
                format!("{} -> {}", public_url(deployed), public_url(wanted)),
            );
        }
        if !self.has_wanted_ca(&access) {
            let (deployed, wanted) = (ca_digest(&access.endpoint.ca), ca_digest(&self.settings.ca));
            diff.because(Reregister, Field::ApiServerCa, format!("{deployed} -> {wanted}"));
        }
    }

    fn has_wanted_ca(&self, access: &Access) -> bool {
        let settings = &*self.settings;
        let wanted = ca_digest(&settings.ca);
        if ca_digest(&access.endpoint.ca) == wanted {
            return true;
        }
        // When the system's roots suffice the agent stores no CA, so only a record tells which it was given.
        let may_have_dropped_it =
            access.cluster.is_some() && access.endpoint.ca.is_empty() && *settings.tls_mode == TlsMode::SystemStore;
        let fleets_record = &self.inputs.record.status.api_server_ca_hash;
        may_have_dropped_it
            && match self.agent.state().ca {
                Some(given) => given == wanted,
                None => {
                    fleets_record.is_empty() || *fleets_record == hashes::api_server_ca(Some(settings.ca.as_bytes()))
                }
            }
    }

    /// Any record can be stale or restored, so a generation is served if one of them says so.
    fn explain_generation(&self, diff: &mut Diff) {
        let wanted = *self.settings.redeploy_generation;
        // Another Cluster's generations have nothing to do with ours.
        let in_the_state = self.agent.state().generation.filter(|_| self.snapshot.taken_from.is_none());
        let while_unreachable = self.inputs.sources.credential.record.as_ref().map(|record| record.generation);
        let records = [in_the_state, self.inputs.record.status.agent_deployed_generation, while_unreachable];
        if let Some(served) = records.into_iter().flatten().next().filter(|_| !records.contains(&Some(wanted))) {
            diff.because(Reregister, Field::RedeployAgentGeneration, format!("{served} -> {wanted}"));
        }
    }

    fn compare_config(&self) -> Diff {
        let mut diff = Diff::default();
        let is_damage = |is_recorded: bool| self.is_damage(is_recorded && !self.is_changing());
        let (settings, status) = (&*self.settings, &self.inputs.record.status);
        let (live, has_credential) = (self.start_config(), self.agent.credential().is_some());
        if self.agent.config_map().is_none() {
            let id = Kind::ConfigMap.id(&settings.key(names::AGENT));
            let is_damage = self.is_damage(status.agent_deployed_generation.is_some());
            diff.because(Update, Part::Config, format!("{id} is missing")).is_damage = is_damage;
        }
        if live.client_id.is_empty() && !settings.client_id.is_empty() && has_credential {
            diff.because(Update, Field::ClientId, "not in the agent's ConfigMap");
        } else if live.client_id != *settings.client_id {
            diff.because(Reregister, Field::ClientId, "differs from the one that the agent has").is_damage =
                is_damage(false);
        }
        let (deployed, wanted) = (&live.tls_mode, settings.tls_mode.to_string());
        if deployed.is_empty() {
            diff.because(Update, Field::AgentTlsMode, "not in the agent's ConfigMap");
        } else if *deployed != wanted {
            diff.because(Reregister, Field::AgentTlsMode, format!("{deployed} -> {wanted}")).is_damage =
                is_damage(status.agent_tls_mode == wanted);
        }
        let deployed = live.garbage_collection_interval.parse().unwrap_or(GoDuration::ZERO);
        let [deployed, wanted] = [deployed, *settings.garbage_collection_interval].map(effective_interval);
        if deployed != wanted {
            let recorded = status.garbage_collection_interval.parse().map(effective_interval);
            diff.because(Restart, Field::GarbageCollectionInterval, format!("{deployed} -> {wanted}")).is_damage =
                is_damage(recorded == Ok(wanted));
        }
        if !live.labels.is_object() && !has_credential {
            diff.because(Restart, Part::Labels, "the agent cannot register without the map in its ConfigMap");
        } else if json::or_null(live.labels) != json::or_null(serde_json::json!(settings.labels)) {
            diff.because(Update, Part::Labels, "the Cluster's labels changed");
        }
        diff
    }

    /// The config that the agent started with. If its ConfigMap is lost, the Cluster's status has two of the same
    /// keys. What that lacks too is taken to be as wanted.
    pub fn start_config(&self) -> AgentConfig {
        if self.agent.config_map().is_some() {
            return self.agent.config();
        }
        let (settings, status) = (&*self.settings, &self.inputs.record.status);
        let or_wanted = |recorded: &str, wanted: String| if recorded.is_empty() { wanted } else { recorded.to_owned() };
        let interval = settings.garbage_collection_interval.to_string();
        AgentConfig {
            client_id: settings.client_id.value.clone(),
            tls_mode: or_wanted(&status.agent_tls_mode, settings.tls_mode.to_string()),
            garbage_collection_interval: or_wanted(&status.garbage_collection_interval, interval),
            labels: serde_json::json!(settings.labels),
        }
    }

    /// Writes the config together with the record of the restart that it calls for.
    pub fn write_config_map(&self, diff: &mut Diff) -> State {
        let before = self.agent.state();
        let config_fields = [Part::Config.into(), Field::ClientId, Field::AgentTlsMode, Part::Labels.into()];
        if !diff.needs_restart() && !diff.reasons.iter().any(|reason| config_fields.contains(&reason.field)) {
            return before;
        }
        let mut state = State {
            generation: Some(*self.settings.redeploy_generation),
            owner: Some(owner_mark(&self.inputs.sources.cluster_uid)),
            ca: Some(ca_digest(&self.settings.ca)),
            namespaces: self.snapshot.former_namespaces.clone(),
            ..before.clone()
        };
        self.record_move(&before, &mut state, diff);
        if diff.needs_restart() {
            let pods: Vec<String> = self.agent.pods().map(|pod| pod.uid().to_owned()).collect();
            let template = if pods.is_empty() { String::new() } else { self.template_digest() };
            let credential = self.agent.secret(names::AGENT).filter(|_| diff.has(Reregister)).map(|it| it.uid().into());
            state.step = Some(state::Restart { pods, template, credential }).filter(|it| *it != Default::default());
        }
        let wanted = state.written_to(self.marked(render::config_map(&self.settings)));
        let write = self.agent.config_map().map_or_else(
            || Some(Write::create(&wanted)),
            |live| {
                let mut merged = marks::adopted(live, &wanted);
                merged.data.get_or_insert_default().extend(wanted.data.clone().unwrap_or_default());
                Write::change(live, &merged)
            },
        );
        diff.write(Phase::ConfigMap, write);
        state
    }

    /// The agent ignores a bootstrap Secret while its credential works, so that is set aside.
    pub fn reregister(&self, diff: &mut Diff) {
        if !diff.has(Reregister) {
            return;
        }
        let still_good = self.agent.secret(names::BOOTSTRAP_SECRET).filter(|_| !self.snapshot.is_bootstrap_stale);
        let token: BTreeMap<String, String> = match still_good {
            Some(live) => live.data.iter().flatten().map(|(key, _)| (key.clone(), live.entry(key))).collect(),
            None => [("token".to_owned(), "to be filled in".to_owned())].into(),
        };
        diff.needs_token = still_good.is_none();
        diff.write(Phase::Credential, self.converge(render::bootstrap_secret(&self.settings, &token)));

        let is_revoked = self.snapshot.is_credential_revoked;
        diff.gives_up_credential = self.current().credential().is_some() && !is_revoked;
        let Some(credential) = self.agent.secret(names::AGENT) else { return };
        if !is_revoked {
            let copy = render::secret_copy(&self.settings, names::PREVIOUS_CREDENTIAL, credential);
            diff.write(Phase::Credential, self.converge(copy));
        }
        diff.write(Phase::Credential, [Write::delete(credential.reference())]);
    }
}
