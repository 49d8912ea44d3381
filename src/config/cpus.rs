//! The CPUs that shards are pinned to, as `taskset` and `isolcpus` write them.

use std::fmt;
use std::str::FromStr;

use serde::de::{Deserialize, Deserializer, Error, SeqAccess, Visitor};

use crate::hub::MAX_SHARDS;

const WANTED: &str = r#"a list of CPU numbers, such as "2-5,8""#;

/// In the order of the shards, each once.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CpuList(pub Vec<usize>);

impl CpuList {
    fn new(cpus: impl Iterator<Item = usize>) -> Result<CpuList, String> {
        let cpus: Vec<usize> = cpus.take(MAX_SHARDS + 1).collect();
        if !(1..=MAX_SHARDS).contains(&cpus.len()) {
            return Err(format!("list 1 to {MAX_SHARDS} CPUs"));
        }
        match cpus.iter().enumerate().find(|&(index, cpu)| cpus[..index].contains(cpu)) {
            Some((_, cpu)) => Err(format!("CPU {cpu} is listed twice; list each once")),
            None => Ok(CpuList(cpus)),
        }
    }
}

impl FromStr for CpuList {
    type Err = String;

    fn from_str(text: &str) -> Result<CpuList, String> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(first.trim().parse().ok()?..=last.trim().parse().ok()?)
                .filter(|range| !range.is_empty())
        };
        let ranges: Option<Vec<_>> = text.split(',').map(range).collect();
        CpuList::new(ranges.ok_or(format!("{text:?} is not {WANTED}"))?.into_iter().flatten())
    }
}

impl<'de> Deserialize<'de> for CpuList {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<CpuList, D::Error> {
        from.deserialize_any(TextOrArray)
    }
}

struct TextOrArray;

impl<'de> Visitor<'de> for TextOrArray {
    type Value = CpuList;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(WANTED)
    }

    fn visit_str<E: Error>(self, text: &str) -> Result<CpuList, E> {
        text.parse().map_err(E::custom)
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut array: A) -> Result<CpuList, A::Error> {
        let cpus = std::iter::from_fn(|| array.next_element::<usize>().transpose());
        CpuList::new(cpus.collect::<Result<Vec<_>, _>>()?.into_iter()).map_err(Error::custom)
    }
}
