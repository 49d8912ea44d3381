//! An entry: what one write adds to the store. Joined hubs apply the same entries in the same order.

use std::sync::Arc;

use bytes::Bytes;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::hub::NodeId;
use crate::hub::stored::{Appends, Stream};
use crate::wire::packed::{self, LENGTH_BYTES};
use crate::wire::qos::Schema;
use crate::wire::stored::{Description, ReadFrom, join, split};

/// A stream's small messages share a row until it has about this much.
const ROW_BYTES: usize = 32 << 10;

#[derive(Default)]
pub struct Entry {
    pub changes: Vec<Change>,
    pub runs: Vec<StreamRun>,
}

/// Consecutive messages of a stream.
#[derive(Clone)]
pub struct StreamRun {
    pub stream: Arc<Stream>,
    /// The publisher's position of the first.
    pub position: u64,
    pub count: u32,
    /// `None` for a gap.
    pub bytes: Option<Bytes>,
}

/// A subscription's owner and name.
pub type Key = (Arc<str>, Arc<str>);

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Change {
    /// Makes a subscription if it is new, and gives it to the reader with this token. A reader that
    /// comes back `after` a position displaces no other.
    Subscribe {
        key: Key,
        pattern: String,
        from: ReadFrom,
        after: Option<u64>,
        token: u64,
        /// Its entry's number, in a federation. A hub that was away can bring a claim late.
        #[serde(skip)]
        made: Option<i64>,
    },
    Acknowledge {
        key: Key,
        position: u64,
    },
    Unsubscribe {
        key: Key,
    },
    /// Deletes all that these flows have so far.
    Delete {
        flows: Vec<Arc<str>>,
    },
    /// Changes nothing. Once it is back, its hub has applied all that came before.
    CatchUp,
    /// A hub has missed entries, and asks the others to restate their subscriptions.
    Ask,
    Restate {
        key: Key,
        pattern: String,
        position: u64,
        token: u64,
    },
}

impl Change {
    pub fn date(&mut self, number: i64) {
        if let Change::Subscribe { made, .. } = self {
            *made = Some(number);
        }
    }
}

/// Which hub made an entry, and its number there.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Author {
    pub node: NodeId,
    pub number: i64,
}

#[derive(Serialize, Deserialize)]
struct Head {
    author: Author,
    changes: Vec<Change>,
    schemas: Vec<Arc<Schema>>,
    /// Each with its id, and the index of its schema.
    streams: Vec<(u64, Description, Option<usize>)>,
    /// A stream's index, and a position, count and length.
    runs: Vec<(usize, u64, u32, Option<usize>)>,
}

/// Joins the runs of each stream, so that a busy flow takes few rows.
pub fn gather<'a>(batches: impl Iterator<Item = &'a Appends>) -> Vec<StreamRun> {
    let mut runs: Vec<(StreamRun, Vec<u8>)> = Vec::new();
    let mut open = FxHashMap::default();
    for (append, payload) in batches.flat_map(|batch| batch.iter()) {
        let (stream, position, count) = (&append.stream, append.position, append.count);
        let new = |count, bytes| StreamRun { stream: stream.clone(), position, count, bytes };
        if append.is_gap || payload.len() > ROW_BYTES / 2 {
            open.remove(&Arc::as_ptr(stream));
            runs.push((new(count, (!append.is_gap).then(|| payload.to_bytes())), Vec::new()));
            continue;
        }
        let index = open.entry(Arc::as_ptr(stream)).or_insert(runs.len());
        if runs.get(*index).is_none_or(|(_, packed)| packed.len() >= ROW_BYTES) {
            *index = runs.len();
            runs.push((new(0, None), Vec::new()));
        }
        let (run, packed) = &mut runs[*index];
        run.count += count;
        match count {
            1 => packed::push(packed, &payload),
            _ => packed.extend_from_slice(&payload),
        }
    }
    let finish = |(mut run, packed): (StreamRun, Vec<u8>)| {
        if !packed.is_empty() {
            let start = if run.count == 1 { LENGTH_BYTES } else { 0 };
            run.bytes = Some(Bytes::from(packed).slice(start..));
        }
        run
    };
    runs.into_iter().map(finish).collect()
}

impl StreamRun {
    pub fn len(&self) -> usize {
        self.bytes.as_ref().map_or(0, Bytes::len)
    }
}

impl Entry {
    pub fn encode(author: Author, changes: &[Change], runs: &[StreamRun]) -> Vec<u8> {
        let changes = changes.to_vec();
        let mut head = Head { author, changes, schemas: vec![], streams: vec![], runs: vec![] };
        let (mut streams, mut schemas) = (FxHashMap::default(), FxHashMap::default());
        for StreamRun { stream, position, count, bytes } in runs {
            let index = *streams.entry(Arc::as_ptr(stream)).or_insert_with(|| {
                let mut flow = Description::clone(&stream.flow);
                let schema = flow.schema.take().map(|schema| {
                    *schemas.entry(Arc::as_ptr(&schema)).or_insert_with(|| {
                        head.schemas.push(schema);
                        head.schemas.len() - 1
                    })
                });
                head.streams.push((stream.id, flow, schema));
                head.streams.len() - 1
            });
            head.runs.push((index, *position, *count, bytes.as_ref().map(Bytes::len)));
        }
        join(&head, runs.iter().filter_map(|run| run.bytes.as_deref()))
    }

    pub fn decode(bytes: &Bytes) -> Option<(Author, Entry)> {
        let (Head { author, changes, schemas, streams, runs }, mut rest) = split(bytes)?;
        let stream = |(id, flow, schema): (u64, Description, Option<usize>)| {
            let schema = schema.and_then(|index| schemas.get(index).cloned());
            Arc::new(Stream { id, flow: Arc::new(Description { schema, ..flow }) })
        };
        let streams = Vec::from_iter(streams.into_iter().map(stream));
        let run = |(index, position, count, length): (usize, u64, u32, Option<usize>)| {
            let stream = streams.get(index).filter(|_| length.unwrap_or(0) <= rest.len())?.clone();
            Some(StreamRun { stream, position, count, bytes: length.map(|it| rest.split_to(it)) })
        };
        Some((author, Entry { changes, runs: runs.into_iter().map(run).collect::<Option<_>>()? }))
    }
}
