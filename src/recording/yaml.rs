//! The little that is read of rosbag2's YAML. Aliases are not followed, so no text can blow up.

use std::rc::Rc;

use yaml_rust2::ScanError;
use yaml_rust2::parser::{Event, Parser};

/// Each scalar that is a value or an item of a list, with the nearest key above it.
pub type Scalars = Vec<(Rc<str>, String)>;

struct Level {
    key: Rc<str>,
    /// `None` in a list.
    awaits_key: Option<bool>,
}

pub fn scalars(text: &str) -> Result<Scalars, ScanError> {
    let mut parser = Parser::new_from_str(text.trim_start_matches('\u{feff}'));
    let (mut scalars, mut levels) = (Vec::new(), Vec::<Level>::new());
    loop {
        let (event, level) = (parser.next_token()?.0, levels.last_mut());
        let key = level.as_ref().map_or_else(Rc::default, |level| level.key.clone());
        let awaits_key = match event {
            Event::StreamEnd => return Ok(scalars),
            Event::Scalar(text, ..) => {
                match level.filter(|level| level.awaits_key == Some(true)) {
                    Some(level) => level.key = text.into(),
                    None => scalars.push((key, text)),
                }
                levels.last_mut().map(|level| &mut level.awaits_key)
            }
            Event::MappingStart(..) | Event::SequenceStart(..) => {
                let awaits_key = matches!(event, Event::MappingStart(..)).then_some(true);
                levels.push(Level { key, awaits_key });
                None
            }
            Event::MappingEnd | Event::SequenceEnd => {
                levels.pop();
                levels.last_mut().map(|level| &mut level.awaits_key)
            }
            Event::Alias(_) => level.map(|level| &mut level.awaits_key),
            _ => None,
        };
        // A whole node has passed, and in a mapping keys and values take turns.
        awaits_key.into_iter().flatten().for_each(|awaits_key| *awaits_key = !*awaits_key);
    }
}

pub fn values<'a>(scalars: &'a Scalars, key: &'a str) -> impl Iterator<Item = &'a str> {
    scalars.iter().filter(move |scalar| *scalar.0 == *key).map(|scalar| &*scalar.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn values_are_found_in_either_style_and_past_aliases() {
        let text = "bag:\r\n  a: &x {b: 1}\r\n  c: *x\r\n  files: [p, 'q r']\r\n  d:\r\n    - files:\r\n      - s\r\n  b: 2";
        let scalars = scalars(text).unwrap();
        assert_eq!(Vec::from_iter(values(&scalars, "files")), ["p", "q r", "s"]);
        assert_eq!(Vec::from_iter(values(&scalars, "b")), ["1", "2"]);
    }
}
