//! The kubeconfigs and variables that are given to kubectl and to us.

use Outcome::*;

use super::pki::{CA, Issued, NAMES, PAST, self_signed};
use crate::support::*;

/// An intended difference has the name that it has in docs/connections.md.
#[derive(Clone, Copy)]
pub enum Outcome {
    /// All in the same way, whose description has this part.
    Connects(&'static str),
    Refused,
    NotInSecrets(&'static str),
    OnlyWe(&'static str),
    OnlyKubectl(&'static str),
    OtherUser(&'static str),
}

const TOKEN: Outcome = Connects("Bearer secret-token");
const CERTIFICATE: Outcome = Connects("certificate Some");
const DIRECT: Outcome = Connects("direct");
const TUNNEL: Outcome = Connects("proxy, CONNECT");

#[derive(Clone)]
pub struct Case {
    pub name: &'static str,
    pub outcome: Outcome,
    pub variables: Vec<(&'static str, String)>,
    pub server_chain: String,
    pub server_key: String,
    pub has_tls13: bool,
    document: Value,
    save: fn(String) -> Vec<u8>,
}

impl Case {
    pub fn bytes(&self) -> Vec<u8> {
        (self.save)(serde_yaml::to_string(&self.document).unwrap())
    }

    fn saved(self, save: fn(String) -> Vec<u8>) -> Self {
        Self { save, ..self }
    }

    fn with(mut self, pointer: &str, changes: Value) -> Self {
        merge(self.document.pointer_mut(pointer).unwrap(), changes);
        self
    }

    fn cluster(self, changes: Value) -> Self {
        self.with("/clusters/0/cluster", changes)
    }

    fn user(mut self, user: Value) -> Self {
        self.document["users"][0]["user"] = user;
        self
    }

    fn another_user(mut self, entry: Value) -> Self {
        self.document["users"].as_array_mut().unwrap().push(entry);
        self
    }

    fn server(self, url: String) -> Self {
        self.cluster(json!({"server": url}))
    }

    fn ca(self, pem: &str) -> Self {
        self.cluster(json!({"certificate-authority-data": base64(pem)}))
    }

    fn client(self, certificate: &str, key: &str) -> Self {
        self.user(json!({"client-certificate-data": base64(certificate), "client-key-data": base64(key)}))
    }

    /// The server's certificate comes first.
    fn serving(self, chain: &[&Issued]) -> Self {
        Self {
            server_chain: chain.iter().map(|it| &*it.certificate).collect(),
            server_key: chain[0].key.clone(),
            ..self
        }
    }

    fn variable(mut self, name: &'static str, value: impl Into<String>) -> Self {
        self.variables.push((name, value.into()));
        self
    }

    /// A plugin that runs these commands, and then prints this status with the shell's expansions.
    fn plugin(self, first: &str, status: Value) -> Self {
        let version = "client.authentication.k8s.io/v1";
        let printed = json!({"apiVersion": version, "kind": "ExecCredential", "status": status}).to_string();
        let script = format!("{first}\nprintf %s \"{}\"", printed.replace('"', "\\\""));
        self.user(json!({"exec": {"apiVersion": version, "command": "/bin/sh", "args": ["-c", script], "interactiveMode": "Never"}}))
    }

    fn exec(self, changes: Value) -> Self {
        self.with("/users/0/user/exec", changes)
    }
}

/// What each case departs from: a token, and a server whose CA is given.
pub struct Base {
    ca: Issued,
    server: Issued,
    port: u16,
    proxy: String,
}

fn in_lines(text: &str, separator: &str) -> String {
    text.as_bytes().chunks(64).map(String::from_utf8_lossy).collect::<Vec<_>>().join(separator)
}

impl Base {
    pub fn new(witness: &Witness) -> Self {
        let ca = self_signed(&format!("{CA} -subj /CN=root"));
        Self {
            server: ca.sign(NAMES),
            ca,
            port: witness.server_port,
            proxy: format!("127.0.0.1:{}", witness.proxy_port),
        }
    }

    fn case(&self, name: &'static str, outcome: Outcome) -> Case {
        let api = Api::new(&format!("https://127.0.0.1:{}", self.port), &self.ca.certificate, "secret-token");
        let (server_chain, server_key, document) =
            (self.server.certificate.clone(), self.server.key.clone(), api.kubeconfig());
        Case {
            name,
            outcome,
            variables: Vec::new(),
            server_chain,
            server_key,
            has_tls13: true,
            document,
            save: String::into_bytes,
        }
    }

    #[rustfmt::skip]
    pub fn files_and_servers(&self) -> Vec<Case> {
        let (case, port, ca) = (|name, outcome| self.case(name, outcome), self.port, base64(&self.ca.certificate));
        let data = |text: String| json!({"certificate-authority-data": text});
        vec![
            case("YAML", TOKEN),
            case("JSON", TOKEN).saved(|text| yaml(&text).to_string().into()),
            case("saved by Notepad", TOKEN).saved(|text| format!("\u{feff}{}", text.replace('\n', "\r\n")).into()),
            case("saved by PowerShell", TOKEN).saved(|text| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect()),
            case("a merge key", TOKEN).saved(|text| format!("shared: &login {{token: secret-token}}\n{}", text.replace("token: secret-token", "<<: *login")).into()),
            case("a repeated key", TOKEN).saved(|text| format!("current-context: other\n{text}").into()),
            case("null fields", TOKEN).saved(|text| text.replace("    token:", "    exec: null\n    as-groups:\n    token:").into()),
            case("unknown fields", TOKEN).cluster(json!({"colour": ["blue"]})).with("", json!({"preferences": {}})),
            case("base64 in lines", TOKEN).cluster(data(in_lines(&ca, "\r\n") + "\n")),
            case("base64 with spaces", Refused).cluster(data(in_lines(&ca, " "))),
            case("PEM in place of base64", Refused).cluster(data(self.ca.certificate.clone())),
            case("two users of one name", Refused).another_user(json!({"name": "user", "user": {"token": "other"}})),
            case("a wrong type in an unused user", Refused).another_user(json!({"name": "other", "user": {"token": [1]}})),
            case("a missing file in an unused user", TOKEN).another_user(json!({"name": "other", "user": {"tokenFile": "/none"}})),
            case("another kind", Refused).with("", json!({"kind": "Secret"})),
            case("no kind and version", TOKEN).with("", json!({"kind": null, "apiVersion": null})),
            case("a missing context", Refused).with("", json!({"current-context": "gone"})),
            case("a missing cluster", Refused).with("/contexts/0/context", json!({"cluster": "gone"})),
            case("a missing user", Refused).with("/contexts/0/context", json!({"user": "gone"})),
            case("one context, which is not current", OnlyWe("A single context")).with("", json!({"current-context": null})),
            case("yes for true", TOKEN).cluster(json!({"certificate-authority-data": null, "insecure-skip-tls-verify": true})).saved(|text| text.replace(": true", ": yes").into()),
            case("true in quotes", Refused).cluster(json!({"certificate-authority-data": null, "insecure-skip-tls-verify": "true"})),
            case("Rancher's path", Connects("\"/k8s/clusters/c-1\"")).server(format!("https://127.0.0.1:{port}/k8s/clusters/c-1")),
            case("a last slash", Connects("\"/k8s\"")).server(format!("https://127.0.0.1:{port}/k8s/")),
            case("a query", Connects("\"/k8s\"")).server(format!("https://127.0.0.1:{port}/k8s?a=b")),
            case("a scheme in capitals", TOKEN).server(format!("HTTPS://127.0.0.1:{port}")),
            case("a host name", Connects("Some(\"localhost\")")).server(format!("https://localhost:{port}")),
            case("plain HTTP", Connects("direct, GET \"\" []")).server(format!("http://127.0.0.1:{port}")),
            case("no scheme", Connects("direct, GET \"\" []")).server(format!("127.0.0.1:{port}")),
            case("another scheme", Refused).server(format!("ftp://127.0.0.1:{port}")),
            case("a password in the URL", OtherUser("A user in the server's URL")).server(format!("https://a:b@127.0.0.1:{port}")),
            case("tls-server-name", Connects("Some(\"kubernetes\")")).cluster(json!({"tls-server-name": "kubernetes"})),
            case("a wrong tls-server-name", Refused).cluster(json!({"tls-server-name": "other"})),
            case("a CA file", NotInSecrets("Files and commands")).cluster(json!({"certificate-authority-data": null, "certificate-authority": self.ca.path("certificate")})),
            case("a CA as a file and as data", Refused).cluster(json!({"certificate-authority": self.ca.path("certificate")})),
        ]
    }

    #[rustfmt::skip]
    pub fn users(&self) -> Vec<Case> {
        let case = |name, outcome| self.case(name, outcome);
        let with = |name, outcome, options| {
            let client = self.ca.sign(options);
            case(name, outcome).client(&client.certificate, &client.key)
        };
        let (ec, rsa, token) = (self.ca.sign(""), self.ca.sign("-newkey rsa:2048"), || json!({"token": "secret-token"}));
        let (both, traditional) = (format!("{}{}", ec.key, ec.certificate), "pkey -in key -traditional");
        let with_parameters = ec.openssl("ecparam -name prime256v1") + &ec.openssl(traditional);
        std::fs::write(ec.path("token"), "secret-token\n").unwrap();
        let needs_server = format!("case $KUBERNETES_EXEC_INFO in *'\"server\":\"https://127.0.0.1:{}\"'*) ;; *) exit 1;; esac", self.port);
        vec![
            case("a password", Connects("Basic ")).user(json!({"username": "admin", "password": "pass:word"})),
            case("a token and a password", Refused).user(json!({"token": "t", "username": "admin", "password": "p"})),
            case("a token with a line break", Refused).user(json!({"token": "secret-token\n"})),
            case("a token with a last space", TOKEN).user(json!({"token": "secret-token "})),
            case("a number for a token", Refused).user(json!({"token": 123456})),
            case("a token file", NotInSecrets("Files and commands")).user(json!({"tokenFile": ec.path("token")})),
            case("no credential", OnlyWe("No credential")).user(json!({})),
            case("a removed auth-provider", Refused).user(json!({"auth-provider": {"name": "gcp"}})),
            case("impersonation", Connects("impersonate-extra-a.example%2fb")).user(json!({"token": "t", "as": "a", "as-uid": "1", "as-groups": ["b", "c"], "as-user-extra": {"a.example/b": ["d", "e"]}})),
            case("groups to impersonate, and no user", Refused).user(json!({"token": "t", "as-groups": ["b"]})),
            with("a certificate", CERTIFICATE, ""),
            with("MicroK8s's version 1 certificate", CERTIFICATE, "-x509v1 -newkey rsa:2048"),
            with("an Ed25519 key", CERTIFICATE, "-newkey ed25519"),
            with("a P-521 key", CERTIFICATE, "-newkey ec -pkeyopt ec_paramgen_curve:P-521"),
            with("an RSA key of 1024 bits", OnlyKubectl("Short RSA keys"), "-newkey rsa:1024"),
            with("a certificate and a token", TOKEN, "").with("/users/0/user", token()),
            with("a certificate without a key", Refused, "").with("/users/0/user", json!({"client-key-data": null})),
            case("a key without a certificate", TOKEN).with("/users/0/user", json!({"client-key-data": base64(&ec.key)})),
            case("kubeadm's PKCS #1 key", CERTIFICATE).client(&rsa.certificate, &rsa.openssl(traditional)),
            case("k3s's SEC 1 key and chain", CERTIFICATE).client(&(ec.certificate.clone() + &self.ca.certificate), &ec.openssl(traditional)),
            case("a key after its parameters", CERTIFICATE).client(&ec.certificate, &with_parameters),
            case("a key under the wrong label", CERTIFICATE).client(&rsa.certificate, &rsa.key.replace("PRIVATE", "RSA PRIVATE")),
            case("a certificate after its text", CERTIFICATE).client(&ec.openssl("x509 -in certificate -text"), &ec.key),
            case("both in one file", CERTIFICATE).client(&both, &both),
            case("another's key", Refused).client(&ec.certificate, &self.server.key),
            case("an encrypted key", Refused).client(&ec.certificate, &ec.openssl("pkey -in key -aes128 -passout pass:word")),
            case("a plugin", TOKEN).plugin("", token()),
            case("a plugin's certificate", CERTIFICATE).plugin("", json!({"clientCertificateData": ec.certificate, "clientKeyData": ec.key})),
            case("a plugin's key alone", Refused).plugin("", json!({"token": "t", "clientKeyData": ec.key})),
            case("a plugin that fails", Refused).plugin("exit 1", token()),
            case("a plugin that answers in another version", Refused).plugin("", token()).exec(json!({"apiVersion": "client.authentication.k8s.io/v1beta1"})),
            case("a plugin of a removed version", Refused).plugin("", token()).exec(json!({"apiVersion": "client.authentication.k8s.io/v1alpha1"})),
            case("a plugin that needs a terminal", Refused).plugin("", token()).exec(json!({"interactiveMode": "Always"})),
            case("a plugin without a mode", OnlyWe("No `interactiveMode`")).plugin("", token()).exec(json!({"interactiveMode": null})),
            case("a plugin beside a token", TOKEN).plugin("", json!({"token": "unused"})).with("/users/0/user", token()),
            case("a plugin's variable", TOKEN).plugin("", json!({"token": "$AWS_PROFILE"})).exec(json!({"env": [{"name": "AWS_PROFILE", "value": "secret-token"}]})),
            case("a plugin's other variable", NotInSecrets("Files and commands")).plugin("", token()).exec(json!({"env": [{"name": "OTHER", "value": "a"}]})),
            case("a plugin that is told the cluster", TOKEN).plugin(&needs_server, token()).exec(json!({"provideClusterInfo": true})),
            case("a plugin that is not told the cluster", Refused).plugin(&needs_server, token()),
        ]
    }

    #[rustfmt::skip]
    pub fn trust(&self) -> Vec<Case> {
        let (case, ca) = (|name, outcome| self.case(name, outcome), &self.ca);
        let server = |name, outcome, options: &str| case(name, outcome).serving(&[&ca.sign(options)]);
        let issuer = |name, outcome, options: &str, server_options: &str| {
            let ca = self_signed(options);
            case(name, outcome).ca(&ca.certificate).serving(&[&ca.sign(&format!("{NAMES} {server_options}"))])
        };
        let pinned = |name, outcome, server: Issued| case(name, outcome).ca(&server.certificate).serving(&[&server]);
        let below = |name, outcome, root: &Issued, options| {
            let between = root.sign(options);
            case(name, outcome).ca(&root.certificate).serving(&[&between.sign(NAMES), &between])
        };
        let insecure = |name| case(name, TOKEN).cluster(json!({"certificate-authority-data": null, "insecure-skip-tls-verify": true}));
        let system = |case: Case, roots: &Issued| case.variable("SSL_CERT_FILE", roots.path("certificate")).variable("SSL_CERT_DIR", scratch_dir("none").display().to_string());
        let (other, forger) = (self_signed(CA), self_signed(&format!("{CA} -subj /CN=root")));
        let expired = self_signed(&format!("{CA} {PAST} -subj /CN=root -key {}", ca.path("key")));
        let broken = ["AAAA", "!!"].map(|text| format!("-----BEGIN CERTIFICATE-----\n{text}\n-----END CERTIFICATE-----\n")).concat();
        let (marked, constrained) = (format!("{NAMES} {CA}"), format!("{CA} -addext nameConstraints=critical,permitted;DNS:example"));
        let old_tls = |case: Case| Case { has_tls13: false, ..case };
        vec![
            case("another CA", Refused).ca(&other.certificate),
            case("another CA of the same name", Refused).ca(&forger.certificate),
            case("a bundle with broken certificates", TOKEN).ca(&format!("{broken}{}{}", other.certificate, ca.certificate)),
            case("a bundle with comments and a key", TOKEN).ca(&format!("# ours\n{}\n{}", other.key, ca.certificate.replace('\n', "\r\n"))),
            case("a bundle without a certificate", Refused).ca("none"),
            case("an expired CA", Refused).ca(&expired.certificate),
            case("an expired CA beside its renewal", TOKEN).ca(&(expired.certificate.clone() + &ca.certificate)),
            system(case("the system's CAs", TOKEN).ca(""), ca),
            system(case("no CA that the system knows", Refused).ca(""), &other),
            system(case("a CA in place of the system's", Refused).ca(&other.certificate), ca),
            case("no verification, and a CA", Refused).cluster(json!({"insecure-skip-tls-verify": true})),
            insecure("no verification").serving(&[&other]),
            insecure("no verification of a version 1 certificate").serving(&[&self_signed("-x509v1")]),
            old_tls(insecure("the same in TLS 1.2").serving(&[&self_signed("-x509v1")])),
            old_tls(server("TLS 1.2 with RSA", TOKEN, &format!("{NAMES} -newkey rsa:2048"))),
            server("a name in the subject alone", Refused, "-subj /CN=127.0.0.1"),
            server("an expired server", Refused, &format!("{NAMES} {PAST}")),
            server("a client's certificate", Refused, &format!("{NAMES} -addext extendedKeyUsage=clientAuth")),
            server("a certificate for any purpose", TOKEN, &format!("{NAMES} -addext extendedKeyUsage=anyExtendedKeyUsage")),
            server("a signature with SHA-1", Refused, &format!("{NAMES} -sha1")),
            server("a signature with SHA-512", TOKEN, &format!("{NAMES} -sha512")),
            server("an unknown critical extension", Refused, &format!("{NAMES} -addext 1.2.3.4=critical,ASN1:NULL")),
            server("a server marked as a CA", TOKEN, &marked),
            server("the same, expired", Refused, &format!("{marked} {PAST}")),
            server("the same, for another host", Refused, &format!("{CA} -addext subjectAltName=DNS:other")),
            case("the same, forged", Refused).serving(&[&forger.sign(&marked)]),
            issuer("the same, outside its CA's names", Refused, &constrained, CA),
            pinned("a self-signed server", TOKEN, self_signed(&marked)),
            pinned("a pinned server", TOKEN, ca.sign(NAMES)),
            pinned("a pinned server that has expired", Refused, ca.sign(&format!("{NAMES} {PAST}"))),
            pinned("a pinned server for another host", Refused, ca.sign("-addext subjectAltName=DNS:other")),
            issuer("a version 1 CA", TOKEN, "-x509v1", ""),
            issuer("a CA that is none", Refused, "-addext basicConstraints=CA:FALSE", ""),
            issuer("a CA that does not say so", Refused, NAMES, ""),
            issuer("a CA that may not sign certificates", Refused, &format!("{CA} -addext keyUsage=digitalSignature"), ""),
            issuer("a CA with a critical extension that Go does not know", Refused, &format!("{CA} -addext nsCertType=critical,sslCA"), ""),
            issuer("a CA for clients", Refused, &format!("{CA} -addext extendedKeyUsage=clientAuth"), ""),
            issuer("a CA for other names", Refused, &constrained, ""),
            issuer("a CA that signs with RSA-PSS", TOKEN, &format!("{CA} -newkey rsa:2048"), "-sigopt rsa_padding_mode:pss -sigopt rsa_pss_saltlen:digest"),
            issuer("a CA with 1024 bits", OnlyKubectl("Short RSA keys"), &format!("{CA} -newkey rsa:1024"), ""),
            below("an intermediate CA", TOKEN, ca, CA),
            below("an intermediate that is no CA", Refused, ca, NAMES),
            below("an intermediate too many", Refused, &self_signed(&format!("{CA},pathlen:0")), CA),
        ]
    }

    /// Go sends `localhost` past any proxy, but only in lower case. In capitals it still resolves to loopback.
    #[rustfmt::skip]
    pub fn proxies(&self) -> Vec<Case> {
        let (proxy, port) = (&self.proxy, self.port);
        let (url, plain) = (format!("http://{proxy}"), format!("http://LOCALHOST:{port}"));
        let remote = |name, outcome| self.case(name, outcome).server(format!("https://LOCALHOST:{port}"));
        let through = |name, outcome, url: String| remote(name, outcome).cluster(json!({"proxy-url": url}));
        let except = |name, outcome, hosts: &str| remote(name, outcome).variable("HTTPS_PROXY", &url).variable("NO_PROXY", hosts);
        vec![
            through("an HTTP proxy", TUNNEL, url.clone()),
            through("its password", Connects("proxy-authorization"), format!("http://user:p%40ss@{proxy}/")),
            through("an HTTPS proxy", Connects("proxy, TLS"), format!("https://{proxy}")),
            through("a SOCKS proxy", Connects("SOCKS as None"), format!("socks5://{proxy}")),
            through("its password", Connects("\"p@ss\""), format!("socks5://user:p%40ss@{proxy}")),
            through("another scheme", Refused, format!("ftp://{proxy}")),
            through("no scheme", Refused, proxy.clone()),
            through("proxy-url beside NO_PROXY", TUNNEL, url.clone()).variable("NO_PROXY", "*"),
            through("proxy-url for loopback", TUNNEL, url.clone()).server(format!("https://127.0.0.1:{port}")),
            through("plain HTTP through a proxy", Connects("proxy, GET \"http://"), format!("http://user:pass@{proxy}")).server(plain.clone()),
            remote("HTTPS_PROXY", TUNNEL).variable("HTTPS_PROXY", &url),
            remote("in lower case", TUNNEL).variable("https_proxy", &url).variable("HTTPS_PROXY", ""),
            remote("without a scheme", TUNNEL).variable("HTTPS_PROXY", proxy),
            remote("with a password, and without a scheme", Connects("proxy-authorization")).variable("HTTPS_PROXY", format!("user:pass@{proxy}")),
            remote("with socks5h", Connects("SOCKS")).variable("HTTPS_PROXY", format!("socks5h://{proxy}")),
            remote("with a typo", OnlyKubectl("A proxy variable that is no URL")).variable("HTTPS_PROXY", format!("{proxy} ")),
            remote("HTTP_PROXY for HTTPS", DIRECT).variable("HTTP_PROXY", &url),
            remote("HTTP_PROXY for HTTP", Connects("proxy, GET")).variable("HTTP_PROXY", &url).server(plain),
            remote("ALL_PROXY", DIRECT).variable("ALL_PROXY", &url),
            self.case("loopback", DIRECT).variable("HTTPS_PROXY", &url),
            self.case("localhost", DIRECT).variable("HTTPS_PROXY", &url).server(format!("https://localhost:{port}")),
            except("NO_PROXY", DIRECT, "localhost"),
            except("with spaces and stray commas", DIRECT, ",other , LocalHost ,"),
            except("with a comma alone", TUNNEL, ","),
            except("with a star", DIRECT, "other,*"),
            except("with subdomains alone", TUNNEL, ".localhost,*.localhost"),
            except("with the end of a name", TUNNEL, "host"),
            except("with the port", DIRECT, &format!("localhost:{port}")),
            except("with another port", TUNNEL, "localhost:1"),
            except("with the name's network", TUNNEL, "127.0.0.0/8,bad/99"),
            except("in lower case", DIRECT, "").variable("no_proxy", "localhost"),
        ]
    }
}
