//! A secret word in a file, which keeps the network out of an HTTP server.

use std::path::Path;

use anyhow::{Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use subtle::ConstantTimeEq;

use crate::identity::{private_file, random_bytes};

const SHORTEST_TOKEN: usize = 16;

pub struct Token(String);

impl Token {
    pub fn load(path: &Path, may_create: bool) -> Result<Token> {
        if may_create && !path.try_exists()? {
            private_file::create(path, &format!("{}\n", hex::encode(random_bytes::<24>())))?;
        }
        let token = private_file::read(path)?.trim().to_owned();
        let is_word =
            token.len() >= SHORTEST_TOKEN && token.bytes().all(|it| it.is_ascii_graphic());
        ensure!(is_word, "it must hold one word of {SHORTEST_TOKEN} or more ASCII characters");
        Ok(Token(token))
    }

    pub fn is(&self, offered: &[u8]) -> bool {
        offered.ct_eq(self.0.as_bytes()).into()
    }

    /// Whether the value of an Authorization header has it.
    pub fn is_in(&self, authorization: &str) -> bool {
        offered_token(authorization).is_some_and(|offered| self.is(&offered))
    }
}

/// Basic is for browsers, which ask for a password themselves.
fn offered_token(authorization: &str) -> Option<Vec<u8>> {
    let (scheme, value) = authorization.split_once(' ')?;
    match scheme.to_ascii_lowercase().as_str() {
        "bearer" => Some(value.trim().into()),
        "basic" => {
            let pair = BASE64_STANDARD.decode(value.trim()).ok()?;
            pair.splitn(2, |&byte| byte == b':').nth(1).map(Vec::from)
        }
        _ => None,
    }
}
