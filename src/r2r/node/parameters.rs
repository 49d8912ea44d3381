//! The node's own tags. It has every parameter, and no function.

use zerocopy::IntoBytes;

use super::Config;
use crate::r2r::exchange::answer_retrieve;
use crate::r2r::login::Description;
use crate::r2r::unit::TagStore;
use crate::r2r::{Field, Id, Refusal, tag};

pub struct Parameters(TagStore);

impl Parameters {
    pub fn new(node: Id, config: &Config) -> Parameters {
        let description = Description {
            name: format!("node {}", node.node_number()),
            maker: "flowhub".into(),
            model: "hub".into(),
            software_version: env!("CARGO_PKG_VERSION").into(),
            functions: Vec::new(),
        };
        let store = TagStore::with_parameters(config.node_serial(), &description);
        let mut store = store.expect("the texts are short");
        store.insert(tag::ID, node.as_bytes().to_vec().into());
        store.insert(tag::RESEND_LIMIT, config.resend_limit.to_string().into());
        Parameters(store)
    }

    pub fn retrieve(&self, unix_micros: i64, asked: &[Field]) -> Result<Vec<Field>, Refusal> {
        answer_retrieve(asked, |tag| match tag {
            tag::TIME => Some(Field::time(unix_micros).value),
            _ => self.0.get(tag).cloned(),
        })
    }

    pub fn delete(&mut self, asked: &[Field]) -> Result<(), Refusal> {
        self.0.delete(&asked.iter().map(|field| field.tag).collect::<Vec<_>>())
    }
}
