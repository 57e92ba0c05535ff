//! The settings that are the same for every Cluster: the ConfigMap's, our flags', and those of Fleet's Deployment.

use super::{
    endpoint::TlsMode,
    settings::{Source, Sourced, text},
};
use crate::{
    api::{Kind, ObjectId},
    fleet::{
        config::Config,
        names,
        tuning::{FleetController, Tuning},
        version::{Feature, Version},
    },
    problem::{Cause, Problem},
};

#[derive(Clone, Copy)]
pub struct Installation<'a> {
    pub system_namespace: &'a str,
    pub config: &'a Config,
    pub process: &'a Tuning,
    pub controller: Option<&'a FleetController>,
    /// `--fleet-version`.
    pub forced_version: Option<Version>,
}

impl Installation<'_> {
    pub fn config_map(&self) -> ObjectId {
        Kind::ConfigMap.named(self.system_namespace, names::CONTROLLER)
    }

    pub fn invalid_config(&self, fault: &str) -> Problem {
        Problem::new(Cause::InvalidConfig, self.config_map(), fault, "Correct its key \"config\".")
    }

    pub fn image(&self) -> Result<Sourced<String>, Problem> {
        let candidates = [
            (Source::ConfigMap, text(&self.config.agent_image)),
            (Source::FleetController, self.controller.and_then(FleetController::agent_image)),
        ];
        Some(Sourced::first(candidates, String::new())).filter(|image| !image.is_empty()).ok_or_else(|| {
            let fault = "agentImage is not set, and no fleet-controller Deployment tells the version";
            Problem::new(Cause::InvalidConfig, self.config_map(), fault, "Set agentImage.")
        })
    }

    /// The Fleet version whose manifest agents get. One outside the table is not guessed at.
    pub fn version(&self) -> Result<Sourced<Version>, Problem> {
        let candidates =
            [(Source::Process, self.forced_version), (Source::ImageTag, Version::of_image(&self.image()?))];
        let version = Sourced::first(candidates, Version::NEWEST);
        if version.is_supported() {
            return Ok(version);
        }
        let fault = format!("the agent image {}", version.unsupported());
        let remedy = "Upgrade the operator, or choose a manifest with --fleet-version.";
        Err(Problem::new(Cause::UnsupportedVersion, self.config_map(), fault, remedy))
    }

    /// By Fleet's Deployment, or else by the agent image that goes with it.
    pub fn controller_version(&self) -> Option<Version> {
        let of_agents = || self.forced_version.or_else(|| Version::of_image(&self.image().ok()?));
        self.controller.and_then(FleetController::version).or_else(of_agents)
    }

    /// Set if the ConfigMap is valid but for its version.
    pub fn unknown_version(&self) -> Option<Problem> {
        self.version().err().filter(|problem| problem.cause == Cause::UnsupportedVersion)
    }

    pub fn tls_mode(&self) -> Result<Sourced<TlsMode>, Problem> {
        let mode = text(&self.config.agent_tls_mode).map(|mode| mode.parse()).transpose().map_err(|_| {
            let mode = &self.config.agent_tls_mode;
            self.invalid_config(&format!("agentTLSMode is {mode:?}, but must be strict or system-store"))
        })?;
        Ok(Sourced::first([(Source::ConfigMap, mode)], TlsMode::SystemStore))
    }

    pub fn tuned<T>(&self, pick: impl Fn(&Tuning) -> Option<T>, built_in: T) -> Sourced<T> {
        let inherited = self.controller.and_then(|controller| pick(&controller.tuning));
        Sourced::first([(Source::Process, pick(self.process)), (Source::FleetController, inherited)], built_in)
    }

    pub fn agent_tuning<T>(&self, version: Version, pick: impl Fn(&Tuning) -> Option<T>, built_in: T) -> Sourced<T> {
        self.tuned(|tuning| pick(tuning).filter(|_| version.has(Feature::AgentTuning)), built_in)
    }

    fn propagates_debug(&self) -> bool {
        *self.tuned(|tuning| tuning.propagate_debug, true)
    }

    pub fn debug(&self) -> Sourced<Option<i32>> {
        self.tuned(|tuning| tuning.debug.filter(|_| self.propagates_debug()).map(Some), None)
    }

    pub fn security_context(&self, version: Version, debug: &Sourced<Option<i32>>) -> Sourced<bool> {
        if version.has(Feature::DebugDropsSecurityContext) {
            return Sourced::first([(debug.source, debug.map(|_| false))], true);
        }
        let pick = |tuning: &Tuning| tuning.disable_security_context.filter(|_| self.propagates_debug());
        self.tuned(|tuning| pick(tuning).map(|is_disabled| !is_disabled), true)
    }
}
