//! Everything about an agent that can differ: its settings, and its parts.

/// To add a setting, begin here. The compiler then asks how it is described, and where it goes in the pod.
///
/// The names are public: they appear in reports and metrics. Reports list the settings in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::EnumIter, strum::IntoStaticStr)]
#[strum(serialize_all = "camelCase")]
pub enum Field {
    #[strum(serialize = "apiServerURL")]
    ApiServerUrl,
    #[strum(serialize = "apiServerCA")]
    ApiServerCa,
    #[strum(serialize = "agentTLSMode")]
    AgentTlsMode,
    #[strum(serialize = "clientID")]
    ClientId,
    RedeployAgentGeneration,
    Namespace,
    FleetVersion,
    Image,
    ImagePullPolicy,
    ImagePullSecrets,
    CheckinInterval,
    GarbageCollectionInterval,
    BundleDeploymentWorkers,
    DriftWorkers,
    Replicas,
    LeaseDuration,
    RetryPeriod,
    RenewDeadline,
    Debug,
    SecurityContext,
    Hardened,
    GvkErrorMapping,
    CopyResourcesDownstream,
    Tolerations,
    Affinity,
    Resources,
    Env,
    HostNetwork,
    PriorityClass,
    PodDisruptionBudget,
    PodTemplate,
    /// Not a setting.
    Part(Part),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, strum::EnumIter, strum::IntoStaticStr)]
#[strum(serialize_all = "camelCase")]
pub enum Part {
    /// The whole agent, as in a first installation.
    #[default]
    Agent,
    Credential,
    /// `rotateCredentialsAfter` has passed.
    CredentialAge,
    /// The agent goes to another.
    ManagementCluster,
    Workload,
    Config,
    Rbac,
    ServiceAccount,
    Service,
    NetworkPolicy,
    Bundle,
    Labels,
    Pods,
    Strategy,
    NodeSelector,
    Volumes,
    Containers,
    /// What an earlier change has left behind.
    Leftovers,
    /// The way back from a management URL or a rollout that did not work.
    Rollback,
    /// Fleet's flag for a change that is not complete.
    AgentConfigChanged,
}

impl From<Part> for Field {
    fn from(part: Part) -> Self {
        Self::Part(part)
    }
}

impl Field {
    /// The settings, then the parts.
    pub fn all() -> impl Iterator<Item = Self> {
        let settings = <Self as strum::IntoEnumIterator>::iter().filter(|field| !matches!(field, Self::Part(_)));
        settings.chain(<Part as strum::IntoEnumIterator>::iter().map(Self::Part))
    }

    pub fn name(self) -> &'static str {
        if let Self::Part(part) = self { part.into() } else { self.into() }
    }

    /// Whether the agent cannot work without it.
    pub fn is_vital(self) -> bool {
        use Part::*;
        matches!(self, Self::Part(Agent | Credential | Workload | Config | Rbac | ServiceAccount))
    }
}
