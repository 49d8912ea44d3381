//! What people type or save. The first byte chooses the parser.

use std::io::{Cursor, Write};

use flowhub::Credential;
use flowhub::config::{ConfigFile, CpuList, DEFAULT_TEXT};
use flowhub::flow::name::{Pattern, segments};
use flowhub::hub::IdentityPattern;
use flowhub::identity::{self, SecretKey};
use flowhub::r2r::{self, Function, Id, Secret, SecretFile, Serial, Tag};
use flowhub::recording::{Recording, names};
use flowhub_test_support::r2r::world::serial;
use tempfile::NamedTempFile;

use crate::input::with_extremes;

const PARSERS: [fn(&[u8]); 6] = [words, config, rosters, credential, secret, recording];

pub fn run(input: &[u8]) {
    if let Some((&choice, bytes)) = input.split_first() {
        PARSERS[usize::from(choice) % PARSERS.len()](bytes);
    }
}

fn words(bytes: &[u8]) {
    fn prints_as_it_parses<T: std::str::FromStr + ToString + PartialEq>(text: &str) -> bool {
        text.parse::<T>().ok().is_none_or(|name| name.to_string().parse().ok() == Some(name))
    }
    let whole = String::from_utf8_lossy(bytes);
    let (text, other) = whole.split_once('\n').unwrap_or((&whole, ""));
    if let Ok(pattern) = Pattern::resolve(text, "amr") {
        assert!(pattern.covers(pattern.as_str()));
        if let Ok(name) = Pattern::parse(other).and_then(Pattern::into_name) {
            let ours: Vec<_> = segments(pattern.as_str()).collect();
            assert_eq!(pattern.covers(&name), matches(&ours, &segments(&name).collect::<Vec<_>>()));
        }
    }
    assert!(prints_as_it_parses::<Id>(text) && prints_as_it_parses::<Tag>(text));
    assert!(prints_as_it_parses::<Serial>(text) && prints_as_it_parses::<Function>(text));
    _ = (Function::parse_list(text), text.parse::<CpuList>(), text.parse::<SecretKey>());
    _ = (identity::check_enrolled_name(text), identity::name_matches(text, other));
    _ = (identity::parse_hubs(text), text.parse::<IdentityPattern>().map(|who| who.covers(other)));
    _ = (text.parse::<names::Prefix>().map(|prefix| prefix.join(other)), names::rooted(other));
}

/// The textbook table: whether the pattern so far matches each prefix of the name.
fn matches(pattern: &[&str], name: &[&str]) -> bool {
    let mut row: Vec<_> = (0..=name.len()).map(|length| length == 0).collect();
    for &segment in pattern {
        let cell = |length: usize| match segment {
            "**" => row[..=length].contains(&true),
            _ => length > 0 && row[length - 1] && ["*", name[length - 1]].contains(&segment),
        };
        row = (0..=name.len()).map(cell).collect();
    }
    row[name.len()]
}

fn config(bytes: &[u8]) {
    match ConfigFile::parse(&String::from_utf8_lossy(bytes)) {
        Ok(file) => _ = file.engine(),
        Err(mistake) => assert!(!mistake.to_string().is_empty()),
    }
}

fn rosters(bytes: &[u8]) {
    match identity::roster::parse(bytes) {
        Ok(roster) => {
            assert!(roster.rows.iter().all(|row| identity::check_name(&row.name).is_ok()))
        }
        Err(error) => assert_is_one_line(error),
    }
    r2r::roster::parse(bytes).err().into_iter().for_each(assert_is_one_line);
}

fn credential(bytes: &[u8]) {
    Credential::load(saved(bytes)).err().into_iter().for_each(assert_is_one_line);
}

fn secret(bytes: &[u8]) {
    match SecretFile::parse(&String::from_utf8_lossy(bytes)) {
        Ok(file) => assert_eq!(SecretFile::parse(&file.to_toml()).unwrap().serial, file.serial),
        Err(error) => assert_is_one_line(error),
    }
}

fn recording(bytes: &[u8]) {
    let file = saved(bytes);
    if let Ok(recording) = Recording::open(file.path()) {
        let mut timeline = recording.timeline();
        while let Ok(Some(_)) = timeline.next_entry() {}
    }
}

fn saved(bytes: &[u8]) -> NamedTempFile {
    let mut file = NamedTempFile::new().unwrap();
    file.write_all(bytes).unwrap();
    file
}

fn assert_is_one_line(error: impl ToString) {
    let message = error.to_string();
    assert!(!message.contains(char::is_control), "{message:?}");
}

pub fn seeds() -> Vec<Vec<u8>> {
    let key = SecretKey::from_bytes([1; 32]);
    let (name, role, hubs) = ("amr".into(), flowhub::Role::Robot, vec!["127.0.0.1:6470".into()]);
    let file = NamedTempFile::new().unwrap();
    Credential { name, role, hub_key: key.public(), secret: key, hubs }.replace(&file).unwrap();
    let (node, secret) = (Id::of_node(1).unwrap(), Secret::from_bytes([4; 32]));
    let mut texts = vec![
        "\0/*/a/**/b\n/amr/a/x/y/b".into(),
        "\0amr-*\namr-7".into(),
        "\0[::1]:6470, localhost:1".into(),
        "\x002-5,7".into(),
        "\x000x1001".into(),
        format!("\0{}", serial(1)),
        "\x02\u{feff}Fleet\r\nName;Role\r\n\"amr-1\";robot\r\ndesk;operator\r\n".into(),
        format!("\x02serial,functions,permission\n{},\"lift,battery\",full\n", serial(1)),
        format!("\x03{}", std::fs::read_to_string(&file).unwrap()),
        format!("\x04{}", SecretFile { serial: serial(1), node, secret }.to_toml()),
    ];
    // Each table of the default file, with its examples switched on and its prose left out.
    let lines = DEFAULT_TEXT.lines().filter(|line| !line.starts_with("# "));
    let lines: Vec<_> = lines.map(|line| line.trim_start_matches('#')).collect();
    let tables = lines.chunk_by(|_, next| !next.starts_with('['));
    texts.extend(tables.map(|table| format!("\x01{}", table.join("\n"))));
    let mut seeds = with_extremes(texts.into_iter().map(String::into_bytes).collect());
    let compressed = [mcap::Compression::Zstd, mcap::Compression::Lz4].map(|it| (true, Some(it)));
    for (chunks, compression) in [(false, None), (true, None)].into_iter().chain(compressed) {
        let options = mcap::WriteOptions::new().use_chunks(chunks).compression(compression);
        seeds.push([&[5][..], &mcap_file(options)].concat());
    }
    seeds
}

fn mcap_file(options: mcap::WriteOptions) -> Vec<u8> {
    let mut bytes = Cursor::new(Vec::new());
    let options = options.calculate_chunk_crcs(false).chunk_size(Some(64));
    let mut writer = options.create(&mut bytes).unwrap();
    let schema = writer.add_schema("Pose", "jsonschema", b"{}").unwrap();
    let channel_id = writer.add_channel(schema, "/amr/pose", "json", &[].into()).unwrap();
    for (sequence, log_time) in (1..).zip([30, 10, 20]) {
        let header =
            mcap::records::MessageHeader { channel_id, sequence, log_time, publish_time: 5 };
        writer.write_to_known_channel(&header, b"{\"x\":1}").unwrap();
    }
    writer.finish().unwrap();
    drop(writer);
    bytes.into_inner()
}
