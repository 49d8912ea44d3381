//! What tests ask of reliable flows: that all has arrived, and that the publisher knows.

use std::time::Duration;

use flowhub::{Error, Qos};

use crate::hub::Hub;
use crate::ms;
use crate::world::World;

impl World {
    /// Runs until no hub keeps anything for subscribers that might come back.
    pub fn outlast_sessions(&mut self) {
        let give_up = self.now + self.settings.timers.session();
        let keeps =
            |hub: &Hub| hub.directory.sizes().sessions + hub.directory.sizes().deliveries > 0;
        while self.now < give_up && self.hubs.iter().flatten().any(keeps) {
            self.run(ms(1000));
        }
        self.run(ms(500));
    }

    /// Waits until the reader has every message that these writers have published, with no gap.
    pub fn expect_all(&mut self, reader: usize, writers: &[usize], limit: Duration) {
        writers.iter().for_each(|&writer| self.stop_writing(writer));
        let count: u64 = writers.iter().map(|&writer| self.writer(writer).published).sum();
        self.run_until(limit, &format!("all {count} messages for reader {reader}"), |world| {
            // A latched flow that is closed in a blackout does not come back to say where it ended.
            let gaps = world.reader(reader).gaps().into_iter();
            let gaps = gaps.filter(|gap| gap.count.is_some() || !gap.flow.qos.latched);
            if let Some(gap) = gaps.into_iter().next() {
                panic!("{gap}, after {:#?}", world.reader(reader).story(&gap.flow.name));
            }
            world.reader(reader).messages.len() as u64 >= count
        });
        assert_eq!(self.reader(reader).messages.len() as u64, count);
    }

    /// Publishes one message on a flow of its own, as `flowhub pub` does.
    pub fn send_one(&mut self, node: usize, name: &str, qos: Qos) -> usize {
        let writer = self.write(node, name, qos, (1.0, 40));
        self.run(ms(1));
        self.close_writer(writer);
        self.run(ms(200));
        writer
    }

    pub fn is_delivered(&mut self, writer: usize) -> Result<bool, Error> {
        let (node, handle) = (self.writer(writer).node, self.writer(writer).handle);
        let position = self.writer(writer).published;
        self.act(node, |core, now| core.is_delivered(now, handle, position))
    }

    pub fn await_delivery(&mut self, writer: usize, limit: Duration) -> Result<(), Error> {
        let mut outcome = Ok(false);
        self.run_until(limit, "a receipt", |world| {
            outcome = world.is_delivered(writer);
            !matches!(outcome, Ok(false))
        });
        outcome.map(drop)
    }

    pub fn away(&mut self, writer: usize) -> u32 {
        let (node, handle) = (self.writer(writer).node, self.writer(writer).handle);
        self.core(node).publication(handle).unwrap().away
    }
}
