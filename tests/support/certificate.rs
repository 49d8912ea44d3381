//! Certificates for a hub, as files.

use std::path::Path;

use rcgen::{BasicConstraints, CertificateParams, DnType, IsCa, Issuer, KeyPair};

/// The paths of PEM files.
pub struct Certificate {
    pub certificate: String,
    pub key: String,
    /// What a client must trust.
    pub authority: String,
}

impl Certificate {
    /// Signed by an authority of its own.
    pub fn issue(directory: &Path, names: &[&str]) -> Certificate {
        let (mut authority, authority_key) = (params(&[]), KeyPair::generate().unwrap());
        authority.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        authority.distinguished_name.push(DnType::CommonName, "A test's authority");
        let root = authority.self_signed(&authority_key).unwrap();
        let key = KeyPair::generate().unwrap();
        let own = params(names).signed_by(&key, &Issuer::new(authority, authority_key)).unwrap();
        Certificate::write(directory, [own.pem(), key.serialize_pem(), root.pem()])
    }

    /// As `openssl req -x509` makes it: signed by itself, and marked as an authority's.
    pub fn self_signed(directory: &Path, names: &[&str], last_year: i32) -> Certificate {
        let (mut own, key) = (params(names), KeyPair::generate().unwrap());
        own.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        own.not_after = rcgen::date_time_ymd(last_year, 12, 31);
        let own = own.self_signed(&key).unwrap().pem();
        Certificate::write(directory, [own.clone(), key.serialize_pem(), own])
    }

    /// For `flowhub serve`.
    pub fn flags(&self) -> [&str; 4] {
        ["--tls-certificate", &self.certificate, "--tls-key", &self.key]
    }

    fn write(directory: &Path, texts: [String; 3]) -> Certificate {
        let paths = ["certificate.pem", "key.pem", "authority.pem"].map(|it| directory.join(it));
        paths.iter().zip(texts).for_each(|(path, text)| std::fs::write(path, text).unwrap());
        let [certificate, key, authority] = paths.map(|path| path.display().to_string());
        Certificate { certificate, key, authority }
    }
}

fn params(names: &[&str]) -> CertificateParams {
    CertificateParams::new(Vec::from_iter(names.iter().map(ToString::to_string))).unwrap()
}
