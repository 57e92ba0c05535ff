//! The agent's ConfigMap and credential: what it reads only at start.

use serde_json::Value;

use super::{
    ChangeKind::{Reregister, Restart, Update},
    Comparison, NOT_INSTALLED, Plan,
    moves::{Journey, ROLLBACK},
};
use crate::{
    agent::{
        compare,
        endpoint::{TlsMode, ca_digest, normalised_url, public_url},
        observed::Access,
        ownership::other_manager,
        render::{self, PREVIOUS_CREDENTIAL, TokenValues},
        settings::effective_interval,
        state::{State, Step, owner_mark},
    },
    api::{Kind, Write},
    digest::Digest,
    fleet::{duration::GoDuration, hashes},
    json::{self, JsonExt},
};

/// The reason of a forced redeploy, which waits for nothing.
pub const FORCED: &str = "redeployAgentGeneration";

impl Comparison<'_> {
    pub(super) fn explain_identity(&self, plan: &mut Plan) {
        let agent = self.agent;
        if let Some(former) = self.live.formers().next().filter(|_| self.is_moving()) {
            plan.because(Reregister, "namespace", format!("{} -> {}", former.namespace, agent.namespace));
        } else if agent.workloads().next().is_none() && agent.credential().is_none() && self.saved_workload().is_none()
        {
            plan.because(Reregister, NOT_INSTALLED, format!("not installed in namespace {}", agent.namespace));
        } else if self.journey == Journey::Returning {
            plan.because(Restart, ROLLBACK, "the agent did not come back on the new management URL, CA or TLS mode");
        } else {
            self.explain_credential(plan);
            self.explain_generation(plan);
            self.explain_config(plan);
        }
    }

    fn explain_credential(&self, plan: &mut Plan) {
        let taken = self.situation.taken_from.map(|url| format!("the agent is taken from {}", other_manager(url)));
        let mut lost = |detail: &str| plan.because(Reregister, "credential", taken.as_deref().unwrap_or(detail));
        let access = match (self.agent.credential(), self.agent.bootstrap()) {
            (Some(credential), _) => {
                if self.situation.is_credential_revoked || taken.is_some() {
                    lost("the management cluster no longer accepts it");
                } else if credential.cluster.as_ref() != Some(&self.settings().cluster) {
                    lost("it was not issued for this Cluster");
                } else if self
                    .agent
                    .state()
                    .step
                    .and_then(|step| step.credential)
                    .is_some_and(|uid| uid == credential.secret.uid())
                {
                    lost("its replacement was interrupted");
                }
                credential
            }
            (None, Some(bootstrap)) => {
                if self.situation.is_bootstrap_stale {
                    lost("the import token ended before the agent registered");
                }
                bootstrap
            }
            (None, None) => return lost("the agent has none, and no bootstrap Secret to get one"),
        };
        let (deployed, wanted) = (&access.endpoint.url, &self.settings().url);
        if normalised_url(deployed) != normalised_url(wanted) {
            plan.because(Reregister, "apiServerURL", format!("{} -> {}", public_url(deployed), public_url(wanted)));
        }
        if !self.has_wanted_ca(&access) {
            let (deployed, wanted) = (ca_digest(&access.endpoint.ca), ca_digest(&self.settings().ca));
            plan.because(Reregister, "apiServerCA", format!("{deployed} -> {wanted}"));
        }
    }

    fn has_wanted_ca(&self, access: &Access) -> bool {
        let settings = self.settings();
        let wanted = ca_digest(&settings.ca);
        if ca_digest(&access.endpoint.ca) == wanted {
            return true;
        }
        // When the system's roots suffice the agent stores no CA, so only a record tells which it was given.
        let may_have_dropped_it =
            access.cluster.is_some() && access.endpoint.ca.is_empty() && *settings.tls_mode == TlsMode::SystemStore;
        let fleets_record = self.situation.status.text("/apiServerCAHash");
        may_have_dropped_it
            && match self.agent.state().ca {
                Some(given) => given == wanted,
                None => {
                    fleets_record.is_empty() || fleets_record == hashes::api_server_ca(Some(settings.ca.as_bytes()))
                }
            }
    }

    /// Either record can be stale or restored, so a generation is served if one of them says so.
    fn explain_generation(&self, plan: &mut Plan) {
        let wanted = *self.settings().redeploy_generation;
        // Another Cluster's generations have nothing to do with ours.
        let in_the_state = self.agent.state().generation.filter(|_| self.situation.taken_from.is_none());
        let records = [in_the_state, self.situation.status["agentDeployedGeneration"].as_i64()];
        if let Some(served) = records.into_iter().flatten().next().filter(|_| !records.contains(&Some(wanted))) {
            plan.because(Reregister, FORCED, format!("{served} -> {wanted}"));
        }
    }

    fn explain_config(&self, plan: &mut Plan) {
        let settings = self.settings();
        if self.agent.config_map().is_none() {
            let id = Kind::ConfigMap.id(&settings.key(crate::fleet::names::AGENT));
            plan.because(Update, "config", format!("{id} is missing"));
            return self.explain_start_settings(plan);
        }
        let live = self.agent.config();
        let has_credential = self.agent.credential().is_some();
        match live.text("/clientID") {
            deployed if deployed == *settings.client_id => {}
            "" if has_credential => plan.because(Update, "clientID", "not in the agent's ConfigMap"),
            _ => plan.because(Reregister, "clientID", "differs from the one that the agent has"),
        }
        self.explain_start_settings(plan);
        if !live["labels"].is_object() && !has_credential {
            plan.because(Restart, "labels", "the agent cannot register without the map in its ConfigMap");
        } else if json::or_null(live["labels"].clone()) != json::or_null(serde_json::json!(settings.labels)) {
            plan.because(Update, "labels", "the Cluster's labels changed");
        }
    }

    /// The config that the agent started with. If its ConfigMap is lost, the Cluster's status has the same
    /// keys. What that lacks too is taken to be as wanted.
    pub(super) fn start_config(&self) -> Value {
        if self.agent.config_map().is_some() {
            return self.agent.config();
        }
        let (settings, status) = (self.settings(), self.situation.status);
        let wanted = [
            ("agentTLSMode", settings.tls_mode.to_string()),
            ("garbageCollectionInterval", settings.garbage_collection_interval.to_string()),
        ];
        let recorded = |key: &str| status[key].as_str().filter(|text| !text.is_empty()).map(str::to_owned);
        wanted.into_iter().map(|(key, wanted)| (key, recorded(key).unwrap_or(wanted))).collect()
    }

    fn explain_start_settings(&self, plan: &mut Plan) {
        let (settings, config) = (self.settings(), self.start_config());
        match (config.text("/agentTLSMode"), settings.tls_mode.to_string()) {
            (deployed, wanted) if deployed == wanted => {}
            ("", _) => plan.because(Update, "agentTLSMode", "not in the agent's ConfigMap"),
            (deployed, wanted) => plan.because(Reregister, "agentTLSMode", format!("{deployed} -> {wanted}")),
        }
        let deployed = config.text("/garbageCollectionInterval").parse().unwrap_or(GoDuration::ZERO);
        let [deployed, wanted] = [deployed, *settings.garbage_collection_interval].map(effective_interval);
        if deployed != wanted {
            plan.because(Restart, "garbageCollectionInterval", format!("{deployed} -> {wanted}"));
        }
    }

    /// Writes the config together with the record of the restart that it calls for.
    pub(super) fn write_config_map(&self, plan: &mut Plan) -> State {
        let before = self.agent.state();
        let mut state = before.clone();
        let is_reregistering = plan.has(Reregister);
        let is_restarting = is_reregistering || plan.has(Restart);
        let config_fields = ["config", "clientID", "agentTLSMode", "labels"];
        if !is_restarting && !plan.reasons.iter().any(|reason| config_fields.contains(&reason.field)) {
            return state;
        }
        state.generation = Some(*self.settings().redeploy_generation);
        state.owner = Some(owner_mark(self.situation.cluster_uid));
        state.ca = Some(ca_digest(&self.settings().ca));
        state.namespaces.clone_from(&self.live.former_namespaces);
        self.record_move(&before, &mut state, plan);
        if is_restarting {
            let pods: Vec<String> = self.agent.pods().map(|pod| pod.uid().to_owned()).collect();
            let template = if pods.is_empty() { String::new() } else { self.template_digest() };
            let credential = self.agent.credential().filter(|_| is_reregistering).map(|c| c.secret.uid().to_owned());
            state.step = Some(Step { pods, template, credential }).filter(|step| *step != Step::default());
        }
        let mut wanted = self.marked(render::config_map(self.settings()));
        state.write_to(&mut wanted);
        plan.downstream(match self.agent.config_map() {
            None => Some(Write::Create(wanted)),
            Some(live) => {
                let mut merged = compare::with_marks(live, &wanted);
                json::set(&mut merged, "/data/config", wanted.at("/data/config").clone());
                Write::change(live, &merged)
            }
        });
        state
    }

    pub(super) fn template_digest(&self) -> String {
        let template = self.agent.workloads().next().map_or(&Value::Null, |live| live.at("/spec/template"));
        Digest::of_json(template).to_string()
    }

    /// The agent ignores a bootstrap Secret while its credential works, so that is set aside.
    pub(super) fn reregister(&self, plan: &mut Plan) {
        if !plan.has(Reregister) {
            return;
        }
        let bootstrap = self.agent.bootstrap().map(|bootstrap| bootstrap.secret);
        let still_good = bootstrap.filter(|_| !self.situation.is_bootstrap_stale).map(entries);
        let token = still_good.or_else(|| self.situation.token.cloned());
        plan.needs_token = token.is_none();
        let wanted = self.marked(render::bootstrap_secret(self.settings(), &token.unwrap_or_default()));
        plan.downstream(compare::converge(&wanted, bootstrap));

        let current = self.current();
        plan.gives_up_credential = current.credential().is_some() && !self.situation.is_credential_revoked;
        let Some(credential) = self.agent.credential() else { return };
        if !self.situation.is_credential_revoked {
            let copy = self.marked(render::secret_copy(self.settings(), PREVIOUS_CREDENTIAL, credential.secret));
            plan.downstream(compare::converge(&copy, self.agent.previous().map(|previous| previous.secret)));
        }
        plan.downstream([Write::delete(credential.secret)]);
    }
}

fn entries(secret: &Value) -> TokenValues {
    let keys = secret["data"].as_object().into_iter().flat_map(|data| data.keys());
    keys.map(|key| (key.clone(), secret.secret_text(key))).collect()
}
