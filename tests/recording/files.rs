//! Makes MCAP files, and reads them back with the `mcap` crate's own reader.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufWriter;
use std::path::{Path, PathBuf};

use flowhub_test_support::process::{HubProcess, Process};
use mcap::records::{MessageHeader, Record};
use mcap::{WriteOptions, Writer};

pub const MS: u64 = 1_000_000;

pub struct Builder(pub Writer<BufWriter<File>>);

impl Builder {
    pub fn new(path: &str) -> Builder {
        Builder::with(path, WriteOptions::new())
    }

    pub fn with(path: &str, options: WriteOptions) -> Builder {
        let file = BufWriter::new(File::create(path).unwrap());
        Builder(options.compression_threads(0).create(file).unwrap())
    }

    pub fn topic(&mut self, topic: &str) -> u16 {
        self.channel(topic, "Text", b"string data", &[])
    }

    pub fn channel(
        &mut self,
        topic: &str,
        name: &str,
        schema: &[u8],
        metadata: &[(&str, &str)],
    ) -> u16 {
        let schema = self.0.add_schema(name, "ros2msg", schema).unwrap();
        let metadata = metadata.iter().map(|(key, value)| (key.to_string(), value.to_string()));
        self.0.add_channel(schema, topic, "cdr", &metadata.collect()).unwrap()
    }

    pub fn write(&mut self, channel_id: u16, log_time: u64, payload: impl AsRef<[u8]>) {
        let header = MessageHeader { channel_id, sequence: 0, log_time, publish_time: log_time };
        self.0.write_to_known_channel(&header, payload.as_ref()).unwrap();
    }

    pub fn finish(mut self) {
        self.0.finish().unwrap();
    }
}

/// One message for each topic, whose payload is the topic.
pub fn write_topics(path: &str, topics: &[&str]) {
    let mut builder = Builder::new(path);
    for topic in topics {
        let channel = builder.topic(topic);
        builder.write(channel, 0, topic);
    }
    builder.finish();
}

pub fn path_in(directory: &tempfile::TempDir, name: &str) -> String {
    directory.path().join(name).to_str().unwrap().into()
}

/// Bytes that do not compress.
pub fn noise(length: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// Fails unless the file is whole, with right checksums.
pub fn read(path: impl AsRef<Path>) -> Vec<mcap::Message<'static>> {
    let bytes = std::fs::read(path).unwrap();
    assert!(bytes.ends_with(mcap::MAGIC));
    let options = mcap::read::Options::ValidateChunkCrcs.into();
    mcap::MessageStream::new_with_options(&bytes, options).unwrap().map(Result::unwrap).collect()
}

/// How many messages can be read just now.
pub fn count(path: &str) -> usize {
    let bytes = std::fs::read(path).unwrap();
    mcap::MessageStream::new(&bytes).unwrap().take_while(Result::is_ok).count()
}

pub fn texts(path: &str) -> BTreeMap<String, Vec<String>> {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    for message in read(path) {
        let text = String::from_utf8_lossy(&message.data).into();
        topics.entry(message.channel.topic.clone()).or_default().push(text);
    }
    topics
}

/// The number of messages by the summary, which only a finished file has.
pub fn indexed(path: &str) -> u64 {
    let summary = mcap::Summary::read(&std::fs::read(path).unwrap()).unwrap();
    summary.expect("the file was finished").stats.unwrap().message_count
}

pub fn loss_record(path: &str) -> BTreeMap<String, String> {
    let bytes = std::fs::read(path).unwrap();
    let found = mcap::read::LinearReader::new(&bytes).unwrap().find_map(|record| match record {
        Ok(Record::Metadata(record)) if record.name == "flowhub.loss" => Some(record.metadata),
        _ => None,
    });
    found.unwrap()
}

/// Returns once the hub has the subscription.
pub fn start_recorder(hub: &HubProcess, pattern: &str, out: &str, more: &[&str]) -> Process {
    let process = hub.spawn(&[&["record", pattern, "--out", out], more].concat());
    process.wait_for_stderr("recording /");
    process
}

pub fn recordings_in(directory: &Path) -> Vec<PathBuf> {
    let paths = std::fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path());
    let mut paths: Vec<_> =
        paths.filter(|path| path.extension().is_some_and(|ext| ext == "mcap")).collect();
    paths.sort();
    paths
}
