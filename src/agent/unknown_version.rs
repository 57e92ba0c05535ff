//! What agents get while Fleet is of a version whose manifest we do not know.
//!
//! Rancher upgrades Fleet unannounced. A new or lost agent must not wait for our next release, so
//! either it gets the last image that we knew, or Fleet gets its job back.

use super::settings::Source;
use crate::{
    api::fleet_agent::Applied,
    fleet::{image, version::Version},
};

/// `--on-unknown-version`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Mode {
    /// Hold running agents, and give new and lost ones the last known image
    #[default]
    Hold,
    /// Let Fleet's own agent management resume
    HandBack,
}

/// The image that stands in for the ConfigMap's.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum KnownImage {
    /// The one that this agent last had.
    Own(String),
    /// The one that the ConfigMap last had, before any Cluster's registry.
    Shared(String),
}

/// The version whose manifest goes with an image, if we know it. A tag that names none means the newest.
pub fn known_version(image: &str) -> Option<Version> {
    Some(Version::of_image(image).unwrap_or(Version::NEWEST))
        .filter(|version| !image.is_empty() && version.is_supported())
}

/// The newest known image that an agent has, as the ConfigMap would name it. `current` is the ConfigMap's.
/// Of each agent's sources, only those of the image and the version may be given.
pub fn newest_known_image<'a>(agents: impl IntoIterator<Item = &'a Applied>, current: &str) -> Option<String> {
    let is_shared = |agent: &Applied| agent.sources.get("image").is_some_and(|it| it == Source::ConfigMap.name());
    let is_pinned = |agent: &&Applied| agent.sources.values().any(|source| source.ends_with("Policy"));
    let agents = agents.into_iter().filter(|agent| !is_pinned(agent));
    let ranked = agents.filter_map(|agent| Some((known_version(&agent.image)?, is_shared(agent), agent)));
    let (_, is_shared, agent) = ranked.max_by_key(|(version, is_shared, _)| (*version, *is_shared))?;
    // Any other may lie in one Cluster's private registry.
    if is_shared { Some(agent.image.clone()) } else { Some(image::with_tag(current, image::tag(&agent.image)?)) }
}

/// Why Fleet must manage the agents itself, if it must.
pub fn reason_to_hand_back(mode: Mode, is_fleet_managing: bool, has_known_image: bool) -> Option<&'static str> {
    match mode {
        Mode::HandBack => Some("--on-unknown-version is hand-back"),
        // It will have upgraded the agents, so the image that we knew is of no more use.
        Mode::Hold if is_fleet_managing => Some("Fleet already manages the agents"),
        Mode::Hold => (!has_known_image).then_some("no earlier agent image is known"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn newest(agents: &[(&str, &str)]) -> Option<String> {
        let applied = |(image, source): &(&str, &str)| Applied {
            image: (*image).to_owned(),
            sources: [("image".to_owned(), (*source).to_owned())].into(),
            ..Applied::default()
        };
        newest_known_image(&agents.iter().map(applied).collect::<Vec<_>>(), "mirror:5000/agent:v0.17.0@sha256:ab")
    }

    #[test]
    fn the_newest_known_image_is_chosen_without_any_clusters_own_registry() {
        let (old, new, unknown) = (("a:v0.15.2", "ConfigMap"), ("a:v0.16.1", "ConfigMap"), ("a:v0.17.0", "ConfigMap"));
        let private = ("private/a:v0.16.1", "Cluster");
        assert_eq!(newest(&[new, private, old, unknown]).unwrap(), "a:v0.16.1");
        assert_eq!(newest(&[old, private]).unwrap(), "mirror:5000/agent:v0.16.1");
        assert_eq!(newest(&[(private.0, "Deployed")]).unwrap(), "mirror:5000/agent:v0.16.1");
        assert_eq!(newest(&[unknown, ("", ""), (old.0, "FleetPolicy")]), None);
    }

    #[test]
    fn we_keep_the_agents_only_to_hold_them_on_an_image_that_they_still_have() {
        assert_eq!(reason_to_hand_back(Mode::Hold, false, true), None);
        for (mode, is_fleet_managing, has_known_image) in
            [(Mode::HandBack, false, true), (Mode::Hold, true, true), (Mode::Hold, false, false)]
        {
            assert!(reason_to_hand_back(mode, is_fleet_managing, has_known_image).is_some());
        }
    }
}
