//! The hubs' stores, on disks that take their time to sync and lose what they have not, and a journal
//! for joined hubs. A test that wants them calls [`Storage::run`] in place of `World::run`.

use std::time::{Duration, SystemTime};

use bytes::Bytes;
use flowhub::hub::Output as HubOutput;
use flowhub::store::{Input, Journaled, Now, Output, Place, Settings, Store};
use flowhub::time::Time;
use rusqlite::Connection;

use crate::ms;
use crate::world::World;

const STEP: Duration = ms(2);
const EPOCH_MICROS: i64 = 1_800_000_000_000_000;

pub struct Storage {
    pub disks: Vec<Disk>,
    pub longest_sync: Duration,
    settings: Settings,
    /// Each entry with its time.
    journal: Vec<(i64, Bytes)>,
    /// How many of those it no longer gives.
    trimmed: usize,
}

pub struct Disk {
    pub store: Store,
    pub room_bytes: u64,
    /// The hub cannot reach the journal before this.
    pub cut_off_until: Time,
    /// When the write that is under way will have been synced.
    sync_ends: Option<Time>,
    journal: Link,
}

#[derive(Clone, Copy, PartialEq)]
enum Link {
    Down,
    Opening,
    /// With the sequence that was read last.
    Up(usize),
}

fn now(world: &World) -> Now {
    Now { time: world.now, unix_micros: EPOCH_MICROS + world.now.micros() }
}

pub fn wall_clock(world: &World) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_micros(now(world).unix_micros as u64)
}

impl Storage {
    pub fn new(world: &mut World, settings: Settings) -> Storage {
        let mut storage =
            Storage { disks: vec![], longest_sync: ms(30), settings, journal: vec![], trimmed: 0 };
        for hub in 0..world.hubs.len() {
            let disk = storage.boot(world, hub, Connection::open_in_memory().unwrap());
            storage.disks.push(disk);
        }
        storage
    }

    /// Starts a hub again, with what its disk had synced.
    pub fn trim_journal(&mut self) {
        self.trimmed = self.journal.len();
    }

    pub fn start_hub(&mut self, world: &mut World, hub: usize) {
        world.start_hub(hub);
        let crashed =
            std::mem::replace(&mut self.disks[hub].store, Store::new(self.settings, None));
        self.disks[hub] = self.boot(world, hub, crashed.into_file().expect("it had its file"));
    }

    pub fn run(&mut self, world: &mut World, duration: Duration) {
        let end = world.now + duration;
        while world.now < end {
            world.run(STEP);
            (0..self.disks.len()).for_each(|hub| self.run_store(world, hub));
        }
    }

    fn boot(&self, world: &mut World, index: usize, file: Connection) -> Disk {
        let node = (world.hubs.len() > 1).then_some(index as u16 + 1);
        let (mut store, now) = (Store::new(self.settings, node), now(world));
        store.open(now, Ok(file));
        let hub = world.hubs[index].as_mut().expect("the hub is up");
        hub.directory.restore_values(hub.clock.read(now.time), store.saved_values(now).unwrap());
        hub.for_store = Some(Vec::new());
        let (cut_off_until, journal) = (Time::LONG_AGO, Link::Down);
        Disk { store, room_bytes: 1 << 40, cut_off_until, sync_ends: None, journal }
    }

    fn run_store(&mut self, world: &mut World, index: usize) {
        let (now, is_joined, disk) = (now(world), world.hubs.len() > 1, &mut self.disks[index]);
        let Some(hub) = &mut world.hubs[index] else { return };
        if disk.sync_ends.take_if(|end| *end <= now.time).is_some() {
            disk.store.sync(now);
            disk.store.serve(now);
        } else if disk.sync_ends.is_none() {
            let mut inputs = hub.for_store.replace(Vec::new()).unwrap_or_default();
            match disk.journal {
                _ if !is_joined || now.time < disk.cut_off_until => disk.journal = Link::Down,
                Link::Down => {
                    inputs.push(Input::JournalOpened);
                    disk.journal = Link::Opening;
                }
                Link::Opening => {}
                Link::Up(read) => {
                    let entries = self.journal.iter().zip(1..).skip(read.max(self.trimmed));
                    inputs.extend(entries.map(|(&(time, ref bytes), sequence)| {
                        let (place, bytes) = (Place { created: 1, sequence, time }, bytes.clone());
                        let ticket = Default::default();
                        let follows_hole =
                            read < self.trimmed && sequence as usize == self.trimmed + 1;
                        Input::Journaled(Journaled { place, bytes, follows_hole, ticket })
                    }));
                    disk.journal = Link::Up(self.journal.len());
                }
            }
            if !inputs.is_empty() || disk.store.deadline() <= now.time {
                inputs.into_iter().for_each(|input| disk.store.handle(input));
                disk.store.write(now, disk.room_bytes);
                disk.sync_ends = Some(now.time + self.longest_sync.mul_f64(world.random.f64()));
            }
        }
        let mut commands = Vec::new();
        for output in disk.store.take_outputs() {
            match (output, disk.journal) {
                (Output::Command(shard, it), _) => commands.push(HubOutput::Command(shard, it)),
                (Output::Resume(at), Link::Opening) => {
                    disk.journal = Link::Up(at.sequence as usize)
                }
                (Output::Entry(bytes), Link::Up(_)) => self.journal.push((now.unix_micros, bytes)),
                _ => {}
            }
        }
        hub.carry_out(now.time, commands, &mut world.random);
    }
}
