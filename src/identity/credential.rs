//! The file that lets a client reach a hub, and how a program finds it.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::{env, fmt, io};

use toml::{Table, Value};

use super::{
    AddressError, PublicKey, Role, SecretKey, check_enrolled_name, parse_hub, parse_hubs,
    private_file,
};

/// The name of the credential that commands on the hub's machine use.
pub const LOCAL_OPERATOR: &str = "operator";
/// The local operator's credential, within a state directory.
pub const LOCAL_CREDENTIAL_FILE: &str = "operator.toml";

const FORMAT_VERSION: i64 = 1;

/// All that a client needs to connect.
#[derive(Clone, Debug)]
pub struct Credential {
    /// A name, or a pattern with a trailing `*`.
    pub name: String,
    /// For the holder's information: the hub goes by its registry.
    pub role: Role,
    pub secret: SecretKey,
    pub hub_key: PublicKey,
    /// Each is `host:port`.
    pub hubs: Vec<String>,
}

/// No message quotes the file, since any part of a damaged one may be the secret.
#[derive(Debug, thiserror::Error)]
pub enum CredentialError {
    #[error(
        "no credential was given and there is none in {state_dir:?}; run `flowhub serve` \
         first, or set FLOWHUB_CREDENTIAL or --credential to a file from `flowhub enroll`"
    )]
    NoLocal { state_dir: PathBuf },
    #[error(
        "cannot read the credential {path:?}: {cause}; give a readable file as \
         `flowhub enroll` wrote it"
    )]
    Read { path: PathBuf, cause: io::Error },
    #[error("a credential's text was given in place of its path; save it to a file and name that")]
    TextForPath,
    #[error("{path:?} is not a valid credential: {cause}; copy it again, or enroll again")]
    Invalid { path: PathBuf, cause: String },
    #[error(
        "the credential {path:?} has format {version} and this flowhub reads format \
         {FORMAT_VERSION}; upgrade flowhub"
    )]
    Newer { path: PathBuf, version: i64 },
    #[error("{path:?} already exists; choose another file, or remove it first")]
    Exists { path: PathBuf },
    #[error("cannot write the credential {path:?}: {cause}; use an existing, writable directory")]
    Write { path: PathBuf, cause: io::Error },
    #[error("FLOWHUB_HUB is not valid: {0}")]
    HubVariable(AddressError),
}

/// `$XDG_STATE_HOME/flowhub`, else `~/.local/state/flowhub`, or `/var/lib/flowhub` for a user
/// with no home.
pub fn default_state_dir() -> PathBuf {
    let xdg = variable("XDG_STATE_HOME").map(PathBuf::from).filter(|path| path.is_absolute());
    xdg.or_else(|| Some(env::home_dir()?.join(".local/state")))
        .unwrap_or_else(|| "/var/lib".into())
        .join("flowhub")
}

fn variable(name: &str) -> Option<OsString> {
    env::var_os(name).filter(|value| !value.is_empty())
}

impl Credential {
    /// The file named by `FLOWHUB_CREDENTIAL`, else the operator's in `FLOWHUB_STATE_DIR` or the
    /// default state directory. `FLOWHUB_HUB`, a comma-separated list, replaces its addresses.
    pub fn discover() -> Result<Credential, CredentialError> {
        let mut credential = match variable("FLOWHUB_CREDENTIAL") {
            Some(path) => Credential::load(path)?,
            None => Credential::local(
                variable("FLOWHUB_STATE_DIR").map_or_else(default_state_dir, PathBuf::from),
            )?,
        };
        if let Some(hubs) = variable("FLOWHUB_HUB") {
            credential.hubs =
                parse_hubs(&hubs.to_string_lossy()).map_err(CredentialError::HubVariable)?;
        }
        Ok(credential)
    }

    /// The operator credential that a hub keeps in its state directory.
    pub fn local(state_dir: impl AsRef<Path>) -> Result<Credential, CredentialError> {
        let state_dir = state_dir.as_ref();
        match Credential::load(state_dir.join(LOCAL_CREDENTIAL_FILE)) {
            Err(CredentialError::Read { cause, .. }) if cause.kind() == io::ErrorKind::NotFound => {
                Err(CredentialError::NoLocal { state_dir: state_dir.into() })
            }
            result => result,
        }
    }

    pub fn load(path: impl AsRef<Path>) -> Result<Credential, CredentialError> {
        let path = path.as_ref();
        let text = private_file::read(path).map_err(|cause| {
            if path.to_string_lossy().contains("secret =") {
                CredentialError::TextForPath
            } else {
                CredentialError::Read { path: path.into(), cause }
            }
        })?;
        let invalid = |cause| CredentialError::Invalid { path: path.into(), cause };
        let table = parse_table(&text).map_err(invalid)?;
        match table.get("format").and_then(Value::as_integer) {
            Some(FORMAT_VERSION) => {
                let mut credential = Credential::from_table(&table).map_err(invalid)?;
                credential.secret.file = std::path::absolute(path).ok().map(Into::into);
                Ok(credential)
            }
            Some(version) if version > FORMAT_VERSION => {
                Err(CredentialError::Newer { path: path.into(), version })
            }
            _ => Err(invalid(format!("it has no line `format = {FORMAT_VERSION}`"))),
        }
    }

    /// Writes a new file that only this user can read. An existing file is left alone.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<(), CredentialError> {
        let path = path.as_ref();
        private_file::create(path, &self.to_toml()).map_err(|cause| match cause.kind() {
            io::ErrorKind::AlreadyExists => CredentialError::Exists { path: path.into() },
            _ => CredentialError::Write { path: path.into(), cause },
        })
    }

    /// Like [`save`](Credential::save), but takes the place of an existing file in one step.
    pub fn replace(&self, path: impl AsRef<Path>) -> Result<(), CredentialError> {
        let path = path.as_ref();
        private_file::replace(path, self.to_toml())
            .map_err(|cause| CredentialError::Write { path: path.into(), cause })
    }

    /// Puts another secret in the file that this was read from, in one step. All else in the file
    /// stays as it is, and so do its owner and mode.
    pub(crate) fn replace_secret(
        &self,
        path: &Path,
        new: &SecretKey,
    ) -> Result<(), CredentialError> {
        let write = || {
            let (text, old) = (private_file::read(path)?, self.secret.to_base64());
            if !text.contains(&old) {
                return Err(io::Error::other("its secret has changed meanwhile"));
            }
            private_file::update(&path.canonicalize()?, text.replace(&old, &new.to_base64()))
        };
        write().map_err(|cause| CredentialError::Write { path: path.into(), cause })
    }

    fn to_toml(&self) -> String {
        let fields = [
            ("format", Value::from(FORMAT_VERSION)),
            ("name", self.name.as_str().into()),
            ("role", self.role.as_str().into()),
            ("secret", self.secret.to_base64().into()),
            ("hub_key", self.hub_key.to_string().into()),
            ("hubs", self.hubs.clone().into()),
        ];
        let lines = fields.map(|(key, value)| format!("{key} = {value}\n")).concat();
        format!("# A flowhub credential. Whoever reads it can connect under this name.\n{lines}")
    }

    /// Not derived, because serde's errors quote the offending value.
    fn from_table(table: &Table) -> Result<Credential, String> {
        let hubs = table.get("hubs").and_then(Value::as_array).filter(|hubs| !hubs.is_empty());
        Ok(Credential {
            name: field(table, "name", |name| check_enrolled_name(name).map(|()| name.into()))?,
            role: field(table, "role", str::parse)?,
            secret: field(table, "secret", str::parse)?,
            hub_key: field(table, "hub_key", str::parse)?,
            hubs: hubs
                .ok_or("`hubs` must list at least one address, as in [\"192.0.2.1:6470\"]")?
                .iter()
                .map(|hub| hub.as_str().ok_or(AddressError::Malformed).and_then(parse_hub))
                .collect::<Result<_, _>>()
                .map_err(|error| format!("`hubs` is wrong ({error})"))?,
        })
    }
}

fn parse_table(text: &str) -> Result<Table, String> {
    // Chat and mail programs swap these in, and no valid value contains them.
    let text = text.replace(['“', '”'], "\"").replace('\u{a0}', " ").replace('\u{200b}', "");
    text.parse().map_err(|error: toml::de::Error| {
        let offset = error.span().map_or(0, |span| span.start);
        let line = 1 + text.bytes().take(offset).filter(|&byte| byte == b'\n').count();
        format!("line {line} is not valid TOML")
    })
}

fn field<T, E: fmt::Display>(
    table: &Table,
    key: &str,
    parse: impl FnOnce(&str) -> Result<T, E>,
) -> Result<T, String> {
    let text = table.get(key).and_then(Value::as_str);
    let text = text.ok_or_else(|| format!("it has no line `{key} = \"...\"`"))?;
    parse(text.trim()).map_err(|error| format!("`{key}` is wrong ({error})"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Credential {
        Credential {
            name: "load-*".into(),
            role: Role::Observer,
            secret: SecretKey::from_bytes([7; 32]),
            hub_key: PublicKey([9; 32]),
            hubs: vec!["hub.example:1".into(), "[::1]:2".into()],
        }
    }

    fn load_text(text: &str) -> Result<Credential, CredentialError> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        Credential::load(&file)
    }

    #[test]
    fn a_pasted_credential_reads_as_the_original() {
        let clean = sample().to_toml();
        for text in [
            clean.clone(),
            format!("\u{feff}{}", clean.replace('\n', "\r\n")),
            clean.replace('\n', " \t\n\n    "),
            clean.replace(' ', "\u{a0}"),
            clean.replace(" \"", " “").replace("\"\n", "”\u{200b}\n"),
            format!("{clean}added_later = true"),
        ] {
            assert_eq!(load_text(&text).unwrap().to_toml(), clean, "{text}");
        }
    }

    #[test]
    fn errors_name_the_cause_and_never_the_secret() {
        let (clean, secret) = (sample().to_toml(), sample().secret.to_base64());
        for (text, cause) in [
            (clean.replace(&format!("{secret}\""), &secret), "line 5"),
            (clean.replace(&secret, &secret[..40]), "`secret` is wrong"),
            (clean.replace("observer", &secret), "`role` is wrong"),
            (clean.replace("load-*", &secret), "`name` is wrong"),
            (clean.replace("[::1]:2", &secret), "`hubs` is wrong"),
            (clean.replace("hub_key", "key"), "no line `hub_key"),
            (clean.replace("format = 1", "format = 2"), "upgrade flowhub"),
            (String::new(), "no line `format"),
            (clean.repeat(1000), "larger than 64 KiB"),
        ] {
            let error = load_text(&text).unwrap_err();
            assert!(error.to_string().contains(cause), "{error}");
            assert!(!format!("{error} {error:?}").contains(&secret[..12]), "{error}");
        }
        assert!(matches!(Credential::load(&clean), Err(CredentialError::TextForPath)));
    }
}
