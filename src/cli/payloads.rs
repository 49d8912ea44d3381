//! The flags that say what a flow's payloads are, so that viewers can decode them.

use std::path::{Path, PathBuf};

use anyhow::{Context, bail, ensure};
use serde::de::IgnoredAny;

use crate::wire::qos::MAX_SCHEMA_BYTES;
use crate::{Codec, Schema};

/// Each language of definitions, with its usual encoding and the extensions of its files.
const LANGUAGES: [(&str, &str, &[&str]); 7] = [
    ("jsonschema", "json", &["json"]),
    ("ros2msg", "cdr", &["msg"]),
    ("ros2idl", "cdr", &["idl"]),
    ("omgidl", "cdr", &[]),
    ("ros1msg", "ros1", &[]),
    ("protobuf", "protobuf", &["binpb", "desc", "pb"]),
    ("flatbuffer", "flatbuffer", &["bfbs"]),
];

#[derive(clap::Args)]
#[group(id = "payloads")]
pub struct Args {
    /// The messages are JSON. One that is not is refused
    #[arg(long, conflicts_with = "encoding")]
    json: bool,

    /// The name of the messages' type, such as sensor_msgs/msg/LaserScan
    #[arg(long, value_name = "NAME")]
    schema: Option<String>,

    /// Its definition: a .json, .msg, .idl, .binpb or .bfbs file
    #[arg(long, value_name = "F", requires = "schema")]
    schema_file: Option<PathBuf>,

    /// The language of that file, such as jsonschema or ros2msg [default: by its extension]
    #[arg(long, value_name = "LANGUAGE", requires = "schema_file")]
    schema_encoding: Option<String>,

    /// How the messages are encoded, such as cdr or protobuf [default: by that language]
    #[arg(long, value_name = "ENCODING")]
    encoding: Option<String>,
}

impl Args {
    pub fn read(&self) -> anyhow::Result<(Codec, Option<Schema>)> {
        let mut schema =
            Schema { name: self.schema.clone().unwrap_or_default(), ..Schema::default() };
        if let Some(path) = &self.schema_file {
            schema.definition_encoding =
                self.schema_encoding.clone().map_or_else(|| language_of(path), Ok)?;
            schema.definition = read_definition(path, &schema.definition_encoding)?;
        }
        let usual = LANGUAGES.iter().find(|it| it.0 == schema.definition_encoding).map(|it| it.1);
        let given = self.encoding.as_deref().or(self.json.then_some("json"));
        schema.encoding = given.or(usual).unwrap_or_default().into();
        let codec = if schema.encoding == "json" { Codec::Json } else { Codec::Binary };
        let is_needed = self.schema.is_some() || (codec == Codec::Binary && given.is_some());
        Ok((codec, is_needed.then_some(schema)))
    }
}

pub fn check(codec: Codec, payload: &[u8]) -> anyhow::Result<()> {
    if codec == Codec::Json {
        let text = std::str::from_utf8(payload).context("the message is not JSON")?;
        serde_json::from_str::<IgnoredAny>(text).context("the message is not JSON")?;
    }
    Ok(())
}

pub fn without_byte_order_mark(text: &[u8]) -> &[u8] {
    text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text)
}

fn language_of(path: &Path) -> anyhow::Result<String> {
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    match LANGUAGES.iter().find(|it| it.2.contains(&&*extension)) {
        Some(language) => Ok(language.0.into()),
        None if extension == "proto" => bail!(
            "viewers need {path:?} compiled; make a .binpb with `protoc --include_imports --descriptor_set_out`"
        ),
        None if extension == "fbs" => {
            bail!("viewers need {path:?} compiled; make a .bfbs with `flatc -b --schema`")
        }
        None => bail!("cannot tell the language of {path:?} by its name; give --schema-encoding"),
    }
}

fn read_definition(path: &Path, language: &str) -> anyhow::Result<Vec<u8>> {
    let bytes = super::files::read(path, MAX_SCHEMA_BYTES, "shorten the definition")?;
    if !["jsonschema", "ros2msg", "ros2idl", "omgidl", "ros1msg"].contains(&language) {
        return Ok(bytes);
    }
    let text = std::str::from_utf8(without_byte_order_mark(&bytes));
    let text = text.with_context(|| format!("{path:?} is not UTF-8 text; save it as that"))?;
    if language == "jsonschema" {
        let value: serde_json::Value =
            serde_json::from_str(text).with_context(|| format!("{path:?} is not valid JSON"))?;
        ensure!(value.is_object(), "{path:?} is no JSON Schema, since it holds no object");
    }
    Ok(text.replace("\r\n", "\n").into())
}
