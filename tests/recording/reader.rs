//! Files of every layout, and files that are cut or damaged.

use std::path::Path;

use flowhub::recording::{Omissions, ReadError, Recording};
use mcap::{Compression, WriteOptions};

use crate::files::{Builder, noise, path_in};

type Played = Vec<(u64, Vec<u8>)>;

fn play(path: &str) -> Result<(Played, Omissions, bool), ReadError> {
    let recording = Recording::open(Path::new(path))?;
    let (mut timeline, mut played) = (recording.timeline(), Vec::new());
    while let Some(entry) = timeline.next_entry()? {
        played.push((entry.log_time, entry.payload));
    }
    Ok((played, timeline.omissions().clone(), recording.is_cut_off()))
}

fn layouts() -> Vec<WriteOptions> {
    let chunked = |compression| WriteOptions::new().compression(compression).chunk_size(Some(200));
    vec![
        chunked(Some(Compression::Zstd)),
        chunked(Some(Compression::Lz4)),
        chunked(None),
        chunked(None).emit_summary_records(false).emit_summary_offsets(false),
        chunked(None).repeat_schemas(false),
        chunked(None).repeat_channels(false).emit_message_indexes(false),
        WriteOptions::new().use_chunks(false),
    ]
}

fn write(path: &str, options: WriteOptions, messages: &Played) {
    let mut builder = Builder::with(path, options);
    let channels = [builder.topic("/a"), builder.topic("/b")];
    for (index, (time, payload)) in messages.iter().enumerate() {
        builder.write(channels[index % 2], *time, payload);
    }
    builder.finish();
}

fn in_order(count: u64) -> Played {
    (0..count).map(|time| (time, noise(20, time))).collect()
}

#[test]
fn every_layout_plays_in_time_order_and_ties_keep_file_order() {
    let directory = tempfile::tempdir().unwrap();
    let (path, mut random) = (path_in(&directory, "a.mcap"), fastrand::Rng::with_seed(1));
    let messages: Played =
        (0..300).map(|index| (index / 4 + random.u64(..30), noise(20, index))).collect();
    let mut sorted = messages.clone();
    sorted.sort_by_key(|message| message.0);
    for options in layouts() {
        write(&path, options.clone(), &messages);
        assert!(
            play(&path).unwrap() == (sorted.clone(), Omissions::default(), false),
            "{options:?}"
        );
        let recording = Recording::open(Path::new(&path)).unwrap();
        let channels = recording.channels().values();
        let described =
            channels.map(|channel| (&*channel.schema.as_ref().unwrap().name, channel.messages));
        assert_eq!(described.collect::<Vec<_>>(), [("Text", 150); 2], "{options:?}");
    }
}

#[test]
fn a_file_cut_anywhere_gives_a_growing_start_of_its_messages() {
    let directory = tempfile::tempdir().unwrap();
    let (path, messages) = (path_in(&directory, "a.mcap"), in_order(12));
    for options in layouts() {
        write(&path, options.clone(), &messages);
        let (whole, mut most) = (std::fs::read(&path).unwrap(), 0);
        for length in (mcap::MAGIC.len()..whole.len() - mcap::MAGIC.len()).step_by(3) {
            std::fs::write(&path, &whole[..length]).unwrap();
            let (played, omissions, is_cut_off) = play(&path).unwrap();
            assert!(is_cut_off && played.len() >= most, "at {length} of {options:?}");
            assert_eq!((&played[..], omissions), (&messages[..played.len()], Omissions::default()));
            most = played.len();
        }
        assert_eq!(most, messages.len());
    }
}

#[test]
fn a_chunk_that_its_writer_never_closed_gives_its_messages() {
    let directory = tempfile::tempdir().unwrap();
    let (path, messages) = (path_in(&directory, "a.mcap"), in_order(20_000));
    for compression in [None, Some(Compression::Zstd), Some(Compression::Lz4)] {
        let mut builder =
            Builder::with(&path, WriteOptions::new().compression(compression).chunk_size(None));
        let channel = builder.topic("/a");
        messages.iter().for_each(|(time, payload)| builder.write(channel, *time, payload));
        let (played, _, is_cut_off) = play(&path).unwrap();
        assert!(is_cut_off && played.len() > 10_000, "{} with {compression:?}", played.len());
        assert!(played == messages[..played.len()]);
    }
}

#[test]
fn a_damaged_chunk_is_withheld_whole_and_the_rest_plays() {
    let directory = tempfile::tempdir().unwrap();
    let (path, messages) = (path_in(&directory, "a.mcap"), in_order(40));
    write(&path, WriteOptions::new().compression(None).chunk_size(Some(200)), &messages);
    let mut bytes = std::fs::read(&path).unwrap();
    let place = bytes.windows(20).position(|window| window == messages[20].1).unwrap();
    bytes[place] ^= 1;
    std::fs::write(&path, bytes).unwrap();
    let (played, omissions, _) = play(&path).unwrap();
    assert_eq!((omissions.damaged_chunks, played.len(), played.last()), (1, 36, messages.last()));
    assert!(played.iter().all(|message| messages.contains(message)));
}

#[test]
fn a_changed_byte_never_panics_or_alters_a_checksummed_payload() {
    let directory = tempfile::tempdir().unwrap();
    let (path, messages) = (path_in(&directory, "a.mcap"), in_order(8));
    for options in layouts().into_iter().take(4) {
        write(&path, options, &messages);
        let whole = std::fs::read(&path).unwrap();
        for place in 0..whole.len() {
            let mut bytes = whole.clone();
            bytes[place] ^= 0xa5;
            std::fs::write(&path, bytes).unwrap();
            let played = play(&path).map(|played| played.0).unwrap_or_default();
            assert!(played.iter().all(|message| messages.contains(message)), "at {place}");
        }
    }
}

#[test]
fn memory_does_not_grow_with_the_file() {
    let directory = tempfile::tempdir().unwrap();
    let path = path_in(&directory, "a.mcap");
    for options in [WriteOptions::new().compression(None), WriteOptions::new().use_chunks(false)] {
        write(&path, options, &(0..640).map(|time| (time, vec![7; 100_000])).collect());
        let used = allocation_counter::measure(|| {
            let recording = Recording::open(Path::new(&path)).unwrap();
            let mut timeline = recording.timeline();
            assert_eq!(std::iter::from_fn(|| timeline.next_entry().unwrap()).count(), 640);
        });
        assert!(used.bytes_max < 4 << 20, "{used:?}");
    }
}

#[test]
fn what_is_not_a_recording_is_named_as_such() {
    let directory = tempfile::tempdir().unwrap();
    let path = path_in(&directory, "a.mcap");
    let problem = |path: &str| play(path).unwrap_err().to_string();
    assert!(problem(&path).starts_with("cannot read"));
    assert!(problem(&path_in(&directory, "")).contains("is a directory with no .mcap"));
    for (content, expected) in [("", "is empty"), ("SQLite format 3", "is not an MCAP file")] {
        std::fs::write(&path, content).unwrap();
        assert!(problem(&path).contains(expected), "{}", problem(&path));
    }
}

#[test]
fn a_message_that_no_flow_can_carry_is_passed_over_in_little_memory() {
    let directory = tempfile::tempdir().unwrap();
    let path = path_in(&directory, "a.mcap");
    for (options, huge) in layouts().into_iter().zip([600 << 20, 20 << 20, 20 << 20, 20 << 20]) {
        let messages = vec![(0, noise(20, 0)), (1, vec![0; huge]), (2, noise(20, 2))];
        write(&path, options.chunk_size(None), &messages);
        let used = allocation_counter::measure(|| {
            let recording = Recording::open(Path::new(&path)).unwrap();
            let mut timeline = recording.timeline();
            let entries = std::iter::from_fn(|| timeline.next_entry().unwrap());
            let sizes: Vec<_> = entries.map(|it| (it.bytes as usize, it.payload.len())).collect();
            assert_eq!(sizes, [(20, 20), (huge, 0), (20, 20)]);
            assert_eq!(*timeline.omissions(), Omissions::default());
        });
        assert!(used.bytes_max < 4 << 20, "{used:?}");
    }
}

#[test]
fn damage_that_hides_chunks_passes_neither_for_a_cut_nor_for_a_whole_file() {
    let directory = tempfile::tempdir().unwrap();
    let (path, messages) = (path_in(&directory, "a.mcap"), in_order(12));
    write(&path, WriteOptions::new().compression(None).chunk_size(Some(200)), &messages);
    let whole = std::fs::read(&path).unwrap();
    let summary = mcap::Summary::read(&whole).unwrap().unwrap();
    let chunk = summary.chunk_indexes[1].chunk_start_offset as usize;
    for (place, value) in [(chunk, 0), (chunk, 0x90), (chunk + 7, 1)] {
        let mut bytes = whole.clone();
        bytes[place] = value;
        std::fs::write(&path, bytes).unwrap();
        let (played, omissions, is_cut_off) = play(&path).unwrap();
        assert!(played.len() < 12 && omissions.first_damage.is_some() && !is_cut_off, "{value}");
    }
}
