//! How an agent reaches the management cluster.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::Secret;

use crate::{api::SecretExt, digest::Digest};

#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::Display, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum TlsMode {
    /// Trust only the given CA.
    Strict,
    /// Also trust the system's roots.
    SystemStore,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Endpoint {
    pub url: String,
    /// PEM, or empty.
    pub ca: String,
}

impl Endpoint {
    /// What a kubeconfig Secret or a bootstrap Secret names.
    pub fn of_secret(secret: &Secret) -> Self {
        Self { url: secret.entry("apiServerURL"), ca: secret.entry("apiServerCA") }
    }
}

/// A URL in the form in which it is compared.
pub fn normalised_url(url: &str) -> String {
    let url = url.trim().trim_end_matches('/');
    let Some(rest) = url.strip_prefix("https://") else { return url.to_owned() };
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    format!("https://{}{path}", authority.strip_suffix(":443").unwrap_or(authority))
}

/// A URL that is safe to show: a digest stands in for a user name and password, and for a query.
pub fn public_url(url: &str) -> String {
    let url = normalised_url(url);
    let (scheme, rest) = url.find("://").map_or(("", url.as_str()), |at| url.split_at(at + 3));
    let (user, rest) =
        rest.rsplit_once('@').map_or((String::new(), rest), |(user, rest)| (format!("{}@", Digest::of(user)), rest));
    match rest.split_once(['?', '#']) {
        Some((place, query)) => format!("{scheme}{user}{place}?{}", Digest::of(query)),
        None => format!("{scheme}{user}{rest}"),
    }
}

/// The certificates of a PEM bundle, whatever their order, line breaks and comments.
pub fn certificates(pem: &str) -> BTreeSet<Vec<u8>> {
    // Go skips a block that is broken, so each is parsed alone.
    let blocks = pem.match_indices("-----BEGIN CERTIFICATE-----").filter_map(|(at, _)| pem::parse(&pem[at..]).ok());
    blocks.map(pem::Pem::into_contents).collect()
}

/// Stands in for a CA in reports, and when comparing. `none` if there is no CA.
pub fn ca_digest(pem: &str) -> String {
    let certificates = certificates(pem);
    if certificates.is_empty() {
        return "none".to_owned();
    }
    Digest::of(certificates.into_iter().flatten().collect::<Vec<u8>>()).to_string()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_bundle_is_the_same_however_it_is_laid_out() {
        let pem = |body: &str| format!("-----BEGIN CERTIFICATE-----\n{body}\n-----END CERTIFICATE-----\n");
        let tidy = pem("b25l") + &pem("dHdv");
        let untidy = format!("# root\n{}{}", pem("dH\ndv"), pem("b25l")).replace('\n', "\r\n");
        assert_eq!(ca_digest(&tidy), ca_digest(&untidy));
        assert_ne!(ca_digest(&tidy), ca_digest(&pem("b25l")));
    }

    #[test]
    fn a_password_in_a_url_is_not_shown() {
        let shown = public_url("https://admin:hunter2@localhost:6443/");
        assert!(shown.ends_with("@localhost:6443") && !shown.contains("hunter2"), "{shown}");
        assert!(!public_url("https://localhost/?key=hunter2").contains("hunter2"));
    }
}
