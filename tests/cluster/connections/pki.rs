//! Certificates and keys as people make them with `openssl`.

use std::path::PathBuf;

use crate::support::*;

pub const CA: &str = "-addext basicConstraints=critical,CA:TRUE";
pub const NAMES: &str = "-addext subjectAltName=IP:127.0.0.1,DNS:localhost,DNS:kubernetes";
pub const PAST: &str = "-not_before 20200101000000Z -not_after 20210101000000Z";

#[derive(Clone)]
pub struct Issued {
    folder: PathBuf,
    pub certificate: String,
    pub key: String,
}

impl Issued {
    /// Runs `openssl` in the folder that has the files `certificate` and `key`.
    pub fn openssl(&self, arguments: &str) -> String {
        succeeds(tool("openssl").current_dir(&self.folder).args(arguments.split_whitespace()))
    }

    pub fn path(&self, file: &str) -> String {
        self.folder.join(file).display().to_string()
    }

    pub fn sign(&self, options: &str) -> Self {
        let issuer = format!("-CA {} -CAkey {}", self.path("certificate"), self.path("key"));
        self_signed(&format!("{issuer} {options}"))
    }
}

/// Without options it has no extension that matters, a name of its own, and a P-256 key.
pub fn self_signed(options: &str) -> Issued {
    let mut issued = Issued { folder: scratch_dir("pki"), certificate: String::new(), key: String::new() };
    let name = issued.folder.file_name().unwrap().display();
    let unless = |given: &[&str], default: String| {
        if given.iter().any(|it| options.contains(it)) { String::new() } else { default }
    };
    let key = unless(&["-newkey", "-key "], "-newkey ec -pkeyopt ec_paramgen_curve:P-256".to_owned());
    let subject = unless(&["-subj"], format!("-subj /CN={name}"));
    issued
        .openssl(&format!("req -x509 -config /dev/null -noenc -keyout key -out certificate {subject} {key} {options}"));
    [issued.certificate, issued.key] =
        ["certificate", "key"].map(|file| std::fs::read_to_string(issued.path(file)).unwrap());
    issued
}
