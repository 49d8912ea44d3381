//! The hub's work for each message, with no sockets: `cargo bench --bench core -- [FILTER]`.

use std::hint::black_box;
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use flowhub::flow::dedup::{DedupWindow, Seen};
use flowhub::flow::name::Pattern;
use flowhub::flow::rate::{Downsampler, RateWindow};
use flowhub::net::BASE_DATAGRAM_BYTES;
use flowhub::session::keys::{Opener, Sealer, Secrets};
use flowhub::session::replay::ReplayWindow;
use flowhub::time::Time;
use flowhub::wire::datagram::{self, Ask, ConnectionId};
use flowhub::wire::frame::{self, ChannelId, Codec, FlowId, Frames};
use flowhub::wire::hello::Cipher;
use flowhub_test_support::forwarding::{BURST, COMMAND, FANOUT, FLEET, Forwarding, RELIABLE};
use zerocopy::IntoBytes;

fn parsing(criterion: &mut Criterion) {
    const FRAMES: u64 = 14;
    let mut group = criterion.benchmark_group("parse");
    let flow = FlowId { channel: ChannelId::to_hub(0, 1), epoch: 1 };
    let now = Time::from_nanos(1 << 40);
    let mut bytes =
        datagram::Header::sealed(ConnectionId(1), 9, false, Ask::Nothing).as_bytes().to_vec();
    for sequence in 1..=FRAMES {
        bytes.extend(frame::Header::data(flow, Codec::Binary, sequence, now, 64).as_bytes());
        bytes.extend([7; 64]);
    }
    group.bench_function("datagram_header", |bencher| {
        bencher.iter(|| datagram::Header::parse(black_box(&bytes)).unwrap().1.connection())
    });
    let pattern = Pattern::parse("/*/shared/**").unwrap();
    group.bench_function("pattern_match", |bencher| {
        bencher.iter(|| assert!(black_box(&pattern).covers(black_box("/amr-7/shared/map/tile"))))
    });
    group.throughput(Throughput::Elements(FRAMES)).bench_function("frames", |bencher| {
        bencher.iter(|| {
            for frame in Frames(black_box(&bytes[datagram::HEADER_BYTES..])) {
                let header = frame.unwrap().header;
                black_box((header.kind(), header.flow(), header.sequence(1), header.origin(now)));
            }
        })
    });
}

fn windows(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("window");
    group.bench_function("dedup", |bencher| {
        let mut window = DedupWindow::default();
        bencher.iter(|| {
            let sequence = black_box(window.newest() + 1);
            assert!(window.check(sequence) == Seen::Fresh);
            window.commit(sequence)
        })
    });
    group.bench_function("replay", |bencher| {
        let mut window = ReplayWindow::default();
        bencher.iter(|| {
            let counter = black_box(window.end());
            assert!(window.is_fresh(counter));
            window.commit(counter);
        })
    });
    group.bench_function("ack_runs_at_5_percent_loss", |bencher| {
        let mut window = ReplayWindow::default();
        (0..4096).filter(|counter| counter % 20 != 0).for_each(|counter| window.commit(counter));
        bencher.iter(|| black_box(&window).ack_runs().map(black_box).count())
    });
    let millisecond = Duration::from_millis(1);
    group.bench_function("rate", |bencher| {
        let (mut window, mut now) = (RateWindow::new(Some(900.0), 16), Time::default());
        bencher.iter(|| {
            now = now + millisecond;
            black_box(&mut window).admit(now)
        })
    });
    group.bench_function("downsample", |bencher| {
        let (mut downsampler, mut now) = (Downsampler::new(300.0), Time::default());
        bencher.iter(|| {
            now = now + millisecond;
            black_box(&mut downsampler).admit(now)
        })
    });
}

fn sealing(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("cipher");
    for (name, cipher) in [("aes", Cipher::Aes256Gcm), ("chacha", Cipher::ChaCha20Poly1305)] {
        let secrets = Secrets { cipher, rekey_bits: 22, sending: [1; 32], receiving: [1; 32] };
        for length in [110, BASE_DATAGRAM_BYTES] {
            let (mut sealed, mut scratch) = (vec![0; length], vec![0; length]);
            let (mut sealer, mut opener) = (Sealer::new(&secrets), Opener::new(&secrets));
            sealer.get_ready();
            let counter = sealer.seal(ConnectionId(1), Ask::Nothing, &mut sealed);
            group.throughput(Throughput::Bytes(length as u64));
            group.bench_function(format!("seal/{name}/{length}"), |bencher| {
                bencher.iter(|| sealer.seal(ConnectionId(1), Ask::Nothing, black_box(&mut scratch)))
            });
            // Opening is in place, so the time includes a fresh copy.
            group.bench_function(format!("open/{name}/{length}"), |bencher| {
                bencher.iter(|| {
                    scratch.copy_from_slice(&sealed);
                    opener.open(counter, black_box(&mut scratch)).unwrap().len()
                })
            });
        }
    }
}

/// From sealed datagram in to sealed datagram out. An element is a delivery. Both shards run on
/// this thread, so the cross-shard figures leave out cache misses and wake-ups between cores.
fn forward(criterion: &mut Criterion) {
    let mut group = criterion.benchmark_group("forward");
    for load in [FLEET, FANOUT, BURST, RELIABLE, COMMAND] {
        for (shard, route) in ["same_shard", "cross_shard"].into_iter().enumerate() {
            let mut hub = None;
            group.throughput(Throughput::Elements(load.deliveries_per_turn()));
            group.bench_function(format!("{}/{route}", load.name), |bencher| {
                let hub = hub.get_or_insert_with(|| Forwarding::start(load, shard));
                bencher.iter_custom(|turns| {
                    let mut spent = Duration::ZERO;
                    for _ in 0..turns {
                        let delivered = hub.turn(&mut |work| {
                            let started = Instant::now();
                            work();
                            spent += started.elapsed();
                        });
                        assert_eq!(delivered, load.deliveries_per_turn());
                    }
                    spent
                })
            });
        }
    }
}

criterion_group! {
    name = benches;
    config = Criterion::default()
        .sample_size(30)
        .warm_up_time(Duration::from_millis(300))
        .measurement_time(Duration::from_secs(1));
    targets = parsing, windows, sealing, forward
}
criterion_main!(benches);
