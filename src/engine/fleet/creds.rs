//! A NATS `.creds` file: a user's JWT and then its seed, each between two lines of dashes.

use std::path::Path;

use nkeys::KeyPair;

use crate::identity::private_file;

pub struct Creds {
    pub jwt: String,
    pub key: KeyPair,
}

impl Creds {
    pub fn load(path: &Path) -> Result<Creds, String> {
        let text = private_file::read(path).map_err(|it| format!("cannot read {path:?}: {it}"))?;
        Creds::parse(&text)
            .ok_or_else(|| format!("{path:?} is not a NATS .creds file, with a JWT and a seed"))
    }

    fn parse(text: &str) -> Option<Creds> {
        let lines: Vec<_> = text.lines().map(str::trim).collect();
        let mut values = lines.windows(3).filter_map(|lines| {
            let is_framed = lines[0].starts_with("---") && lines[2].starts_with("---");
            Some(lines[1]).filter(|line| is_framed && !line.is_empty() && !line.contains(' '))
        });
        Some(Creds { jwt: values.next()?.into(), key: KeyPair::from_seed(values.next()?).ok()? })
    }
}
