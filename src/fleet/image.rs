//! Image references.

/// Moves an image to a Cluster's private registry, without ever doubling the prefix.
pub fn with_private_registry(image: &str, default_registry: &str, private_registry: &str) -> String {
    if private_registry.is_empty() {
        return image.to_owned();
    }
    let rest = image.strip_prefix(default_registry).unwrap_or(image);
    if rest.starts_with(private_registry) {
        return rest.to_owned();
    }
    let segments = private_registry.split('/').chain(rest.split('/'));
    segments.filter(|segment| !matches!(*segment, "" | ".")).collect::<Vec<_>>().join("/")
}

/// Whether it can name an image. A lone version, such as `v0.16.1`, would name a repository.
pub fn is_reference(text: &str) -> bool {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "._-/:@[]".contains(c);
    let is_version = text.trim_start_matches('v').chars().all(|c| c.is_ascii_digit() || c == '.');
    text.chars().all(is_allowed) && !is_version && !text.contains("//") && !text.ends_with([':', '/', '@'])
}

pub fn tag(image: &str) -> Option<&str> {
    let named = image.split('@').next()?;
    named.rsplit('/').next()?.split_once(':').map(|(_, tag)| tag)
}

/// The same repository with another tag, and without a digest.
pub fn with_tag(image: &str, new: &str) -> String {
    let named = image.split('@').next().unwrap_or_default();
    let repository = tag(named).and_then(|old| named.strip_suffix(old)?.strip_suffix(':'));
    format!("{}:{new}", repository.unwrap_or(named))
}

/// The pull policy that Kubernetes gives a container that names none.
pub fn default_pull_policy(image: &str) -> &'static str {
    match tag(image) {
        Some("latest") => "Always",
        None if !image.contains('@') => "Always",
        _ => "IfNotPresent",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ports_and_digests_are_not_tags() {
        assert_eq!(tag("localhost:5000/rancher/fleet-agent"), None);
        assert_eq!(tag("localhost:5000/fleet-agent:v0.16.1@sha256:abc"), Some("v0.16.1"));
        assert_eq!(default_pull_policy("fleet-agent@sha256:abc"), "IfNotPresent");
        assert_eq!(default_pull_policy("localhost:5000/fleet-agent"), "Always");
    }
}
