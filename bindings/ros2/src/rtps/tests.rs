//! Two participants over a link that loses datagrams. The tests with real nodes check the format.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::time::{Duration, Instant};

use super::*;

const ADDRESS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 7410);
const HISTORY: History = History { for_repairs: 1000, for_late_joiners: 0 };

struct Link {
    ends: [Participant; 2],
    now: Instant,
    random: fastrand::Rng,
    loss: f64,
    /// The share of datagrams of which a damaged copy arrives first.
    damage: f64,
}

impl Link {
    fn new(seed: u64, loss: f64) -> Link {
        let site = Site { is_partner: |_| true, reach: |address, _| address };
        let ends = [1, 2].map(|number| Participant::new([number; 12], 0, site));
        Link {
            ends,
            now: Instant::now(),
            random: fastrand::Rng::with_seed(seed),
            loss,
            damage: 0.0,
        }
    }

    fn add(&mut self, end: usize, profile: Profile, history: Option<History>) -> Guid {
        let (topic, dds_type) = ("rt/a".into(), "A".into());
        let endpoint = Endpoint { topic, dds_type, profile, ..Endpoint::default() };
        self.ends[end].add(self.now, endpoint, history)
    }

    fn write(&mut self, writer: Guid, payload: &[u8]) {
        let sample = Sample { payload: payload.to_vec().into(), ..Sample::default() };
        self.ends[0].write(self.now, writer.entity, sample, None);
    }

    /// In steps of 10 ms.
    fn run(&mut self, steps: usize) {
        for _ in 0..steps {
            self.now += Duration::from_millis(10);
            for end in 0..2 {
                self.ends[end].handle_timeout(self.now);
                let mut sent = vec![self.ends[end].announcement(Some(ADDRESS))];
                sent.extend(self.ends[end].poll_datagrams().map(|(_, datagram)| datagram));
                sent.retain(|_| self.random.f64() >= self.loss);
                self.random.shuffle(&mut sent);
                sent.iter().for_each(|datagram| self.deliver(1 - end, datagram));
            }
        }
    }

    fn deliver(&mut self, end: usize, datagram: &[u8]) {
        if self.random.f64() < self.damage {
            let mut copy =
                datagram[..self.random.usize(datagram.len() * 3 / 4..=datagram.len())].to_vec();
            for _ in 0..3 {
                let index = self.random.usize(..copy.len().min(200));
                copy[index] = self.random.choice([0, 1, 0x7f, 0xff, copy[index] ^ 2]).unwrap();
            }
            self.ends[end].handle_datagram(self.now, *ADDRESS.ip(), &copy);
        }
        self.ends[end].handle_datagram(self.now, *ADDRESS.ip(), datagram);
    }

    fn taken(&mut self, reader: Guid) -> Vec<Sample> {
        std::iter::from_fn(|| self.ends[1].take(reader.entity, None)).collect()
    }

    fn first_bytes(&mut self, reader: Guid) -> Vec<u8> {
        self.taken(reader).iter().map(|sample| sample.payload[0]).collect()
    }

    /// Writes samples small and large, and gives them with what arrived.
    fn exchange(&mut self, profile: Profile) -> (Vec<Vec<u8>>, Vec<Sample>) {
        let (writer, reader) = (self.add(0, profile, Some(HISTORY)), self.add(1, profile, None));
        self.run(500);
        let mut written = Vec::new();
        for _ in 0..40 {
            let mut payload = vec![0; self.random.choice([4, 1000, 15 << 10, 50_000]).unwrap()];
            self.random.fill(&mut payload);
            self.write(writer, &payload);
            written.push(payload);
            self.run(1);
        }
        self.run(1000);
        (written, self.taken(reader))
    }
}

#[test]
fn reliable_samples_arrive_whole_and_in_order() {
    for seed in 0..10 {
        let (written, taken) = Link::new(seed, 0.2).exchange(Profile::RELIABLE);
        assert!(taken.iter().map(|sample| &sample.payload).eq(&written), "seed {seed}");
    }
}

#[test]
fn lost_best_effort_samples_are_counted() {
    let (written, taken) = Link::new(1, 0.2).exchange(Profile::BEST_EFFORT);
    assert!((10..written.len()).contains(&taken.len()));
    for pair in taken.windows(2) {
        assert_eq!(pair[1].missed as i64, pair[1].id.number - pair[0].id.number - 1);
        assert_eq!(pair[1].payload, written[pair[1].id.number as usize - 1]);
    }
}

#[test]
fn damaged_datagrams_cause_no_panic() {
    for seed in 0..30 {
        let profile = [Profile::RELIABLE, Profile::BEST_EFFORT][seed as usize % 2];
        Link { damage: 0.5, ..Link::new(seed, 0.1) }.exchange(profile);
    }
}

#[test]
fn fragments_of_discovery_reserve_little_memory() {
    let mut link = Link::new(0, 0.0);
    link.run(5);
    let writer = Guid { prefix: [1; 12], entity: [0, 0, 3, 0xc2] };
    for (number, sample_bytes) in (1..200).zip([16 << 20, 64 << 10].into_iter().cycle()) {
        let sample = Sample { id: SampleId { writer, number }, ..Sample::default() };
        let fragment = wire::Fragments {
            first: 1,
            count: 1,
            fragment_bytes: 64,
            sample_bytes,
            bytes: &[0; 64],
        };
        let mut datagram = wire::header(writer.prefix, None);
        wire::put_data(&mut datagram, wire::ANY_READER, &sample, Some(fragment));
        link.deliver(1, &datagram);
    }
    assert_eq!(link.ends[1].reserved_bytes(), 256 << 10);
}

#[test]
fn a_late_joiner_gets_the_history_only_if_it_asks() {
    let mut link = Link::new(0, 0.0);
    let writer = link.add(0, Profile::LATCHED, Some(History { for_late_joiners: 2, ..HISTORY }));
    (1..=3).for_each(|byte| link.write(writer, &[byte; 4]));
    let profiles =
        [Profile::LATCHED, Profile { reliable: false, ..Profile::LATCHED }, Profile::RELIABLE];
    let readers = profiles.map(|profile| link.add(1, profile, None));
    link.run(50);
    link.write(writer, &[4; 4]);
    link.run(5);
    assert_eq!(readers.map(|reader| link.first_bytes(reader)), [&[2, 3, 4][..], &[2, 3, 4], &[4]]);
}

#[test]
fn a_writer_drops_what_a_silent_reader_has_not_confirmed() {
    let mut link = Link::new(0, 0.0);
    let writer = link.add(0, Profile::RELIABLE, Some(History { for_repairs: 1, ..HISTORY }));
    let reader = link.add(1, Profile::RELIABLE, None);
    link.run(20);
    link.loss = 1.0;
    (1..=3).for_each(|byte| link.write(writer, &[byte; 4]));
    link.run(1);
    link.loss = 0.0;
    link.run(20);
    assert_eq!(link.first_bytes(reader), [3]);
}

#[test]
fn endpoints_go_when_removed_or_silent_and_come_back() {
    let mut link = Link::new(0, 0.0);
    let [first, second] = [(); 2].map(|()| link.add(0, Profile::RELIABLE, Some(HISTORY)));
    let known = |link: &Link| link.ends[1].endpoints().map(|it| it.guid).collect::<Vec<_>>();
    link.run(20);
    assert_eq!(known(&link), [first, second]);
    link.ends[0].remove(link.now, first);
    link.run(20);
    assert_eq!(known(&link), [second]);
    (0..2).for_each(|_| link.ends[1].age_peers(Duration::from_secs(20)));
    assert_eq!(known(&link), []);
    link.run(20);
    assert_eq!(known(&link), [second]);
}
