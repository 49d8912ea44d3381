//! What a unit keeps between runs: its ID, a bound on its counters, and the node's settings.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::ClientError;
use crate::identity::{private_file, random_bytes};
use crate::r2r::profile::TagKind;
use crate::r2r::{Field, Id, Serial, Tag};

/// Counters claimed by one write. The next is made when half are used.
const RESERVATION: u32 = 1 << 20;

pub struct StateFile {
    path: Option<PathBuf>,
    saved: Saved,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Saved {
    serial: Serial,
    id: u32,
    /// No run has used this counter, or those after it.
    free_counter: u32,
    settings: BTreeMap<Tag, Vec<u8>>,
}

impl StateFile {
    pub fn load(path: Option<PathBuf>, serial: Serial) -> Result<StateFile, ClientError> {
        let read = |path: &PathBuf| match fs::read(path) {
            Ok(bytes) => Ok(Some(serde_json::from_slice::<Saved>(&bytes)?)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
        };
        let saved = match &path {
            Some(path) => read(path).map_err(|error| ClientError::State(path.clone(), error))?,
            None => None,
        };
        let saved = saved.filter(|saved| saved.serial == serial).unwrap_or_else(|| {
            let free_counter = u32::from_be_bytes(random_bytes());
            Saved { serial, id: 0, free_counter, settings: BTreeMap::new() }
        });
        Ok(StateFile { path, saved })
    }

    pub fn id(&self) -> Id {
        self.saved.id.to_string().parse().unwrap_or(Id::UNREGISTERED)
    }

    pub fn free_counter(&self) -> u32 {
        self.saved.free_counter
    }

    pub fn settings(&self) -> Vec<Field> {
        self.saved.settings.iter().map(|(&tag, value)| Field::new(tag, value.clone())).collect()
    }

    /// Makes sure that the counters from `next` on are claimed well ahead.
    pub fn reserve(&mut self, next: u32) -> Result<(), ClientError> {
        if (RESERVATION / 2..=RESERVATION).contains(&self.saved.free_counter.wrapping_sub(next)) {
            return Ok(());
        }
        self.save(Saved { free_counter: next.wrapping_add(RESERVATION), ..self.saved.clone() })
    }

    pub fn save_id(&mut self, id: Id) -> Result<(), ClientError> {
        self.save(Saved { id: id.bits(), ..self.saved.clone() })
    }

    pub fn save_settings(&mut self, fields: &[Field]) -> Result<(), ClientError> {
        let mut saved = self.saved.clone();
        let parameters = fields.iter().filter(|field| field.tag.kind() == TagKind::Parameter);
        saved.settings.extend(parameters.map(|field| (field.tag, field.value.to_vec())));
        self.save(saved)
    }

    fn save(&mut self, saved: Saved) -> Result<(), ClientError> {
        if let Some(path) = self.path.as_ref().filter(|_| saved != self.saved) {
            let text = serde_json::to_string(&saved).expect("it is plain data");
            private_file::replace(path, &text).map_err(|e| ClientError::State(path.clone(), e))?;
        }
        self.saved = saved;
        Ok(())
    }
}
