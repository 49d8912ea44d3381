//! A node's reply to `get_type_description`, in the order of its fields.

use serde::Deserialize;

use super::text::short_name;

/// From the type id 2 on. The last four have a capacity.
const BUILT_IN: [&str; 21] = [
    "int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64", "float32", "float64",
    "", "char", "", "bool", "byte", "string", "wstring", "string", "wstring", "string", "wstring",
];
/// Type ids repeat at this distance: single, array, bounded sequence, sequence.
const IDS_PER_SHAPE: u8 = 48;

#[derive(Deserialize)]
pub struct Reply {
    _is_successful: bool,
    _failure: String,
    described: Type,
    referenced: Vec<Type>,
    sources: Vec<Source>,
}

#[derive(Deserialize)]
struct Type {
    name: String,
    fields: Vec<Field>,
}

#[derive(Deserialize)]
struct Field {
    name: String,
    type_id: u8,
    capacity: u64,
    string_capacity: u64,
    nested_type: String,
    _default: String,
}

#[derive(Deserialize)]
struct Source {
    type_name: String,
    encoding: String,
    text: String,
}

impl Reply {
    /// The `.msg` file of `package/Type`, which has its constants too, or else its bare fields.
    pub fn text_of(&self, name: &str) -> Option<String> {
        let is_file = |it: &&Source| it.encoding == "msg" && short_name(&it.type_name) == name;
        if let Some(source) = self.sources.iter().find(is_file) {
            return Some(source.text.clone());
        }
        let mut types = std::iter::once(&self.described).chain(&self.referenced);
        types.find(|it| short_name(&it.name) == name)?.fields.iter().map(Field::line).collect()
    }
}

impl Field {
    fn line(&self) -> Option<String> {
        let Field { name, capacity, string_capacity, .. } = self;
        let built_in = |id: u8| BUILT_IN.get(usize::from(id) - 2).filter(|name| !name.is_empty());
        let element = match self.type_id % IDS_PER_SHAPE {
            0 => return None,
            1 => short_name(&self.nested_type),
            id @ 19.. => format!("{}<={string_capacity}", built_in(id)?),
            id => built_in(id)?.to_string(),
        };
        Some(match self.type_id / IDS_PER_SHAPE {
            0 => format!("{element} {name}\n"),
            1 => format!("{element}[{capacity}] {name}\n"),
            2 => format!("{element}[<={capacity}] {name}\n"),
            _ => format!("{element}[] {name}\n"),
        })
    }
}
