//! What things are called: IDs, serials, tags and functions, on the wire and as people type them.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, Serializer};
use unicode_normalization::UnicodeNormalization;
use unicode_normalization::char::is_combining_mark;

use super::profile::{
    Cipher, Id, MAX_FUNCTION_BYTES, MAX_FUNCTIONS, MAX_NODE_NUMBER, MAX_UNIT_NUMBER, Permission,
    SERIAL_BYTES, Tag, UNIT_BITS,
};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} is not {expected}")]
pub struct NameError {
    text: String,
    expected: &'static str,
}

impl NameError {
    fn new(text: &str, expected: &'static str) -> NameError {
        NameError { text: text.chars().take(64).collect(), expected }
    }
}

impl Id {
    pub const UNREGISTERED: Id = Id([0; 3]);

    /// A node's own ID, for a node number of 1 to 1023.
    pub fn of_node(number: u16) -> Result<Id, NameError> {
        match number {
            1..=MAX_NODE_NUMBER => Ok(Id::from_bits(u32::from(number) << UNIT_BITS)),
            _ => Err(NameError::new(&number.to_string(), "a node id, which is 1 to 1023")),
        }
    }

    /// The ID of a unit of the same node, or of the node itself for 0.
    #[inline]
    pub fn with_unit(self, number: u16) -> Id {
        let node_bits = u32::from(self.node_number()) << UNIT_BITS;
        Id::from_bits(node_bits | u32::from(number & MAX_UNIT_NUMBER))
    }

    #[inline]
    pub fn node_number(self) -> u16 {
        (self.bits() >> UNIT_BITS) as u16
    }

    #[inline]
    pub fn unit_number(self) -> u16 {
        self.bits() as u16 & MAX_UNIT_NUMBER
    }

    #[inline]
    pub fn is_node(self) -> bool {
        self.unit_number() == 0 && self != Id::UNREGISTERED
    }

    #[inline]
    pub fn bits(self) -> u32 {
        u32::from_be_bytes([0, self.0[0], self.0[1], self.0[2]])
    }

    #[inline]
    fn from_bits(bits: u32) -> Id {
        let [_, bytes @ ..] = bits.to_be_bytes();
        Id(bytes)
    }
}

impl FromStr for Id {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Id, NameError> {
        let bits = parse_number(text).filter(|bits| bits >> 24 == 0);
        bits.map(Id::from_bits).ok_or_else(|| NameError::new(text, "an ID such as 16385"))
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.bits().fmt(f)
    }
}

impl Serialize for Id {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_u32(self.bits())
    }
}

/// Twenty-two digits and capital letters.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Serial([u8; SERIAL_BYTES]);

impl Serial {
    pub fn from_bytes(bytes: &[u8]) -> Option<Serial> {
        let valid = bytes.iter().all(|byte| byte.is_ascii_digit() || byte.is_ascii_uppercase());
        bytes.try_into().ok().filter(|_| valid).map(Serial)
    }

    pub fn as_str(&self) -> &str {
        str::from_utf8(&self.0).expect("a serial is ASCII")
    }
}

impl FromStr for Serial {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Serial, NameError> {
        Serial::from_bytes(text.trim().to_ascii_uppercase().as_bytes())
            .ok_or_else(|| NameError::new(text, "a serial, which is 22 digits and letters"))
    }
}

impl fmt::Display for Serial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.as_str())
    }
}

impl FromStr for Tag {
    type Err = NameError;

    /// Bare digits are refused: `1001` could be decimal or hexadecimal.
    fn from_str(text: &str) -> Result<Tag, NameError> {
        let number = parse_number(text).filter(|_| text.contains(['x', 'X']));
        let tag = number.and_then(|number| number.try_into().ok()).map(Tag);
        tag.ok_or_else(|| NameError::new(text, "a tag; write it in hexadecimal, like 0x1001"))
    }
}

impl fmt::Display for Tag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "0x{:04X}", self.0)
    }
}

/// Something a unit can do, such as `lift` or `0x1001`. Case and extra spaces do not matter.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Function(String);

impl Function {
    const SEPARATORS: [char; 8] = [',', ';', '|', '\n', '\r', '，', '；', '、'];

    /// Reads a separated list into a sorted one without repeats.
    pub fn parse_list(text: &str) -> Result<Vec<Function>, NameError> {
        let names = text.split(Function::SEPARATORS).filter(|name| !name.trim().is_empty());
        let mut functions = names.map(str::parse).collect::<Result<Vec<Function>, _>>()?;
        functions.sort_unstable();
        functions.dedup();
        if functions.len() > MAX_FUNCTIONS {
            return Err(NameError::new(text, "a list of at most 64 functions"));
        }
        Ok(functions)
    }

    pub fn join(functions: &[Function]) -> String {
        functions.iter().map(Function::as_str).collect::<Vec<_>>().join(",")
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

impl FromStr for Function {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Function, NameError> {
        let name = text.split_whitespace().collect::<Vec<_>>().join(" ").to_lowercase();
        let name: String = name.nfc().collect();
        let allowed =
            |c: char| c.is_alphanumeric() || is_combining_mark(c) || " _-./:+".contains(c);
        if name.is_empty() || name.len() > MAX_FUNCTION_BYTES || !name.chars().all(allowed) {
            let expected = "a function, which is up to 48 bytes of letters, digits and _-./:+";
            return Err(NameError::new(text, expected));
        }
        Ok(Function(name))
    }
}

impl fmt::Display for Function {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0)
    }
}

impl Permission {
    pub fn as_str(self) -> &'static str {
        ["none", "read", "write", "full"][self as usize]
    }
}

impl FromStr for Permission {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Permission, NameError> {
        (Permission::ALL.into_iter())
            .find(|level| text.trim().eq_ignore_ascii_case(level.as_str()))
            .ok_or_else(|| NameError::new(text, "a permission: none, read, write or full"))
    }
}

impl FromStr for Cipher {
    type Err = NameError;

    fn from_str(text: &str) -> Result<Cipher, NameError> {
        match text.trim().to_ascii_lowercase().as_str() {
            "3des" => Ok(Cipher::TripleDes),
            "aes-gcm" => Ok(Cipher::AesGcm),
            _ => Err(NameError::new(text, "a cipher: 3des or aes-gcm")),
        }
    }
}

fn parse_number(text: &str) -> Option<u32> {
    let text = text.trim().to_ascii_lowercase();
    match text.strip_prefix("0x") {
        Some(digits) => u32::from_str_radix(digits, 16).ok(),
        None => text.parse().ok(),
    }
}

/// Debug output and serde use the text that people type.
macro_rules! as_text {
    ($($name:ty),*) => {$(
        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Display::fmt(self, f)
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.collect_str(self)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
            }
        }
    )*};
}

as_text!(Serial, Tag, Function);

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
