//! Which proxy leads to a server, by the rules of Go's `net/http`. hyper's own matcher follows curl's.

use std::net::IpAddr;

use http::{HeaderValue, Uri};
use hyper_util::client::legacy::connect::proxy::SocksV5;
use ipnet::IpNet;
use percent_encoding::percent_decode_str;

use base64::prelude::{BASE64_STANDARD, Engine as _};

use crate::kubernetes::error::Refusal;

#[derive(Clone)]
pub struct Proxy {
    /// A scheme, a host and a port.
    pub address: Uri,
    /// A user and a password.
    pub login: Option<(String, String)>,
}

impl Proxy {
    /// `NO_PROXY` does not apply to it.
    pub fn from_kubeconfig(url: &str) -> Result<Self, Refusal> {
        let fault = "the kubeconfig's proxy-url must be a URL that starts with http://, https:// or socks5://";
        Self::parse(url, &["http", "https", "socks5"]).ok_or(Refusal::malformed(fault))
    }

    pub fn from_environment(server: &Uri, variable: impl Fn(&str) -> Option<String>) -> Result<Option<Self>, Refusal> {
        let either_case =
            |name: &str| [name, &name.to_lowercase()].into_iter().filter_map(&variable).find(|text| !text.is_empty());
        let (name, usual_port) =
            if server.scheme_str() == Some("https") { ("HTTPS_PROXY", 443) } else { ("HTTP_PROXY", 80) };
        let (host, port) = (server.host().unwrap_or_default(), server.port_u16().unwrap_or(usual_port));
        let is_direct = is_direct(host, port, &either_case("NO_PROXY").unwrap_or_default());
        let Some(url) = either_case(name).filter(|_| !is_direct) else { return Ok(None) };
        let url = if url.contains("://") { url } else { format!("http://{url}") };
        // Go would quietly go round a proxy whose address has a typo.
        let unusable = Refusal::new(format!("{name} is not a proxy's URL"), "Correct that variable of the operator.");
        Self::parse(&url, &["http", "https", "socks5", "socks5h"]).map(Some).ok_or(unusable)
    }

    fn parse(url: &str, schemes: &[&str]) -> Option<Self> {
        let (scheme, rest) = url.split_once("://")?;
        let (scheme, authority) = (scheme.to_lowercase(), rest.split(['/', '?', '#']).next()?);
        let (login, host) = authority.rsplit_once('@').map_or((None, authority), |(login, host)| (Some(login), host));
        let has_port = host.rsplit(']').next()?.contains(':');
        let port = if scheme.starts_with("socks") && !has_port { ":1080" } else { "" };
        let address: Uri = format!("{scheme}://{host}{port}").parse().ok()?;
        let decoded = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
        let login = login.map(|login| login.split_once(':').unwrap_or((login, "")));
        let is_usable = schemes.contains(&&*scheme) && (address.port().is_some() || !has_port);
        is_usable.then(|| Self { address, login: login.map(|(name, password)| (decoded(name), decoded(password))) })
    }

    pub fn is_socks(&self) -> bool {
        self.address.scheme_str().is_some_and(|scheme| scheme.starts_with("socks"))
    }

    pub fn socks<C>(&self, connector: C) -> SocksV5<C> {
        let socks = SocksV5::new(self.address.clone(), connector);
        self.login.clone().into_iter().fold(socks, |socks, (name, password)| socks.with_auth(name, password))
    }

    pub fn authorization(&self) -> Option<HeaderValue> {
        let (name, password) = self.login.as_ref()?;
        format!("Basic {}", BASE64_STANDARD.encode(format!("{name}:{password}"))).try_into().ok()
    }
}

fn ip(host: &str) -> Option<IpAddr> {
    host.trim_matches(['[', ']']).parse().ok().map(|ip: IpAddr| ip.to_canonical())
}

fn is_direct(host: &str, port: u16, no_proxy: &str) -> bool {
    if host == "localhost" || ip(host).is_some_and(|ip| ip.is_loopback()) {
        return true;
    }
    let (address, host) = (ip(host), host.to_lowercase());
    no_proxy.to_lowercase().split(',').map(str::trim).any(|rule| {
        let (pattern, only_port) = match rule.rsplit_once(':').filter(|_| ip(rule).is_none()) {
            Some((pattern, only_port)) => (pattern, only_port),
            None => (rule, ""),
        };
        let is_match = match (address, pattern.strip_prefix("*.").or(pattern.strip_prefix('.'))) {
            (Some(address), _) => ip(pattern) == Some(address),
            (None, Some(parent)) => host.ends_with(&format!(".{parent}")),
            (None, None) => !pattern.is_empty() && (host == pattern || host.ends_with(&format!(".{pattern}"))),
        };
        let is_in_network = rule.parse::<IpNet>().is_ok_and(|network| address.is_some_and(|it| network.contains(&it)));
        rule == "*" || is_in_network || (is_match && (only_port.is_empty() || only_port == port.to_string()))
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Nothing is dialled here, so unlike the comparison with kubectl it can have hosts that are not loopback.
    #[test]
    fn no_proxy_has_domains_addresses_networks_and_ports() {
        for (host, no_proxy, expected) in [
            ("api.edge.example", "example", true),
            ("api.edge.example", " other , .EDGE.example,", true),
            ("api.edge.example", "*.edge.example", true),
            ("edge.example", ".edge.example", false),
            ("api.wedge.example", "edge.example", false),
            ("api.edge.example", "edge.example:6443", true),
            ("api.edge.example", "edge.example:443", false),
            ("api.edge.example", ",,:6443,10.0.0.0/99", false),
            ("192.0.2.7", "192.0.2.0/24", true),
            ("192.0.2.7", "192.0.2.7:6443", true),
            ("192.0.2.7", "2.7,192.0.3.0/24", false),
            ("[2001:db8::1]", "2001:db8::/32", true),
            ("[2001:db8::1]", "2001:db8:0::1", true),
            ("[2001:db8::1]", "[2001:db8::1]:443", false),
            ("[::1]", "", true),
        ] {
            assert_eq!(is_direct(host, 6443, no_proxy), expected, "{host} with {no_proxy}");
        }
    }
}
