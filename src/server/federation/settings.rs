//! How a hub reaches its federation: the `[nats]` table of its configuration.

use std::path::PathBuf;

use serde::Deserialize;

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// With none, the hub is on its own.
    pub urls: Vec<String>,
    pub fleet: Option<String>,
    /// A `.creds` file, with a user's JWT and seed.
    pub credentials: Option<PathBuf>,
    /// The authority to trust in place of the system's. It makes TLS required.
    pub ca: Option<PathBuf>,
    pub certificate: Option<PathBuf>,
    pub key: Option<PathBuf>,
    /// Copies of the bucket, when this hub is the one to make it.
    pub replicas: Option<usize>,
    /// The most that the bucket may hold, when this hub is the one to make it.
    #[serde(deserialize_with = "crate::units::bytes")]
    pub max_bytes: Option<u64>,
    /// The JetStream domain of the bucket. By default, that of the server.
    pub domain: Option<String>,
}

/// A URL may hold a password.
impl std::fmt::Debug for Settings {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.debug_struct("Settings").field("fleet", &self.name()).finish_non_exhaustive()
    }
}

impl Settings {
    /// The federation's name, which starts every subject and names the bucket.
    pub fn name(&self) -> &str {
        self.fleet.as_deref().unwrap_or("flowhub")
    }

    pub fn check(&self) -> Result<(), String> {
        let is_plain = |letter: char| letter.is_ascii_alphanumeric() || "-_".contains(letter);
        for (key, name) in [("fleet", self.fleet.as_ref()), ("domain", self.domain.as_ref())] {
            if name.is_some_and(|it| !(1..=64).contains(&it.len()) || !it.chars().all(is_plain)) {
                return Err(format!("nats.{key} must be 1 to 64 letters, digits, `-` and `_`"));
            }
        }
        if self.max_bytes.is_some_and(|bytes| !(1 << 20..=1 << 40).contains(&bytes)) {
            return Err("nats.max_bytes must be 1MiB to 1024GiB".into());
        }
        match (&self.certificate, &self.key, self.replicas) {
            (Some(_), None, _) => Err("nats.certificate needs nats.key too".into()),
            (None, Some(_), _) => Err("nats.key needs nats.certificate too".into()),
            (.., Some(count @ (0 | 6..))) => {
                Err(format!("nats.replicas is {count}; make it 1 to 5"))
            }
            _ => self.servers().map(drop),
        }
    }

    /// The errors leave the URL out, since it may hold a password.
    #[cfg(feature = "nats")]
    pub(super) fn servers(&self) -> Result<Vec<async_nats::ServerAddr>, String> {
        let parse = |(url, number): (&String, usize)| {
            let server = url.trim().parse::<async_nats::ServerAddr>().ok();
            let server =
                server.filter(|it| it.clone().into_inner().has_host() && !it.is_websocket());
            let forms = "nats://HOST:PORT or tls://HOST:PORT";
            server.ok_or_else(|| format!("nats.urls has a mistake in URL {number}; write {forms}"))
        };
        self.urls.iter().zip(1..).map(parse).collect()
    }

    #[cfg(not(feature = "nats"))]
    fn servers(&self) -> Result<(), String> {
        match self.urls.is_empty() {
            true => Ok(()),
            false => Err("nats.urls is set, but this flowhub was built without `nats`".into()),
        }
    }
}
