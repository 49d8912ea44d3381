//! Firmware with bugs, for the random runs. It may lose its own flows, but must deceive no one.

use flowhub::wire::control::Control;
use flowhub::wire::frame::{FlowId, Header};
use flowhub::{CloseReason, Codec, FlowClose, Qos, Received, Role};

use crate::ms;
use crate::raw::{Raw, frame};
use crate::world::World;

const MAX_BYTES: usize = 16;

pub struct FaultyClient {
    raw: Raw,
    flows: Vec<Flow>,
}

struct Flow {
    id: FlowId,
    name: &'static str,
    /// Each message is its number, then whether it must be dropped.
    published: u8,
    is_closed: bool,
}

impl FaultyClient {
    pub fn join(world: &mut World) -> FaultyClient {
        let mut raw = Raw::connect(world, "faulty", Role::Robot);
        let classes =
            [("/faulty/data/pose", Qos::telemetry()), ("/faulty/data/log", Qos::reliable())];
        let flows = classes.map(|(name, qos)| {
            let id = raw.publish(world, name, qos.max_message_bytes(MAX_BYTES as u32));
            Flow { id, name, published: 0, is_closed: false }
        });
        FaultyClient { raw, flows: flows.into() }
    }

    /// Sends a few messages on each flow, now and then with a mistake.
    pub fn misbehave(&mut self, world: &mut World) {
        if world.hubs[0].is_none() {
            return;
        }
        for flow in self.flows.iter_mut().filter(|flow| !flow.is_closed) {
            for _ in 0..3 {
                flow.published += 1;
                let (mut sequence, mut origin) = (u64::from(flow.published), Raw::hub_time(world));
                let (mut codec, mut body) = (Codec::Binary, vec![flow.published, 1]);
                match world.random.u8(..60) {
                    0 => continue,
                    1 => (sequence, body[1]) = (sequence | 1 << world.random.u32(7..32), 0),
                    2 | 3 => origin = origin + ms(world.random.u64(4000..1 << 30)),
                    4 => codec = Codec::Json,
                    5 => body.resize(MAX_BYTES + 1, 0),
                    _ => body[1] = 0,
                }
                let header = Header::data(flow.id, codec, sequence, origin, body.len());
                self.raw.seal(world, &frame(header, &body));
            }
        }
        let flow = &mut self.flows[world.random.usize(..2)];
        if world.random.u8(..10) == 0 && !std::mem::replace(&mut flow.is_closed, true) {
            let final_sequence = Some(flow.published.into());
            let close = FlowClose { final_sequence, ..FlowClose::new(CloseReason::Normal) };
            self.raw.seal_control(world, &Control::FlowClose(close).encode(flow.id));
        }
    }

    /// No one got what had to be dropped, or missed a reliable message without being told.
    pub fn judge(&self, world: &World) {
        for (reader, flow) in
            world.apps.readers.iter().flat_map(|it| self.flows.iter().map(move |flow| (it, flow)))
        {
            let (mut last, mut was_told) = (0, true);
            for (_, received) in &reader.others {
                match received {
                    Received::Message(message) if *message.flow.name == *flow.name => {
                        let (number, must_be_dropped) = (message.payload[0], message.payload[1]);
                        assert_eq!(must_be_dropped, 0, "a faulty message was delivered");
                        let is_next = number == last + 1 || !message.flow.qos.is_reliable();
                        assert!(
                            number > last && (is_next || was_told),
                            "{number} came after {last}"
                        );
                        (last, was_told) = (number, false);
                    }
                    Received::Gap(gap) if *gap.flow.name == *flow.name => was_told = true,
                    Received::Closed(info, close)
                        if *info.name == *flow.name && info.qos.is_reliable() =>
                    {
                        let had_all = last == flow.published;
                        // A flow that is cut off may go on, so its gap comes later.
                        let is_cut = close.cause.is_some();
                        assert!(
                            had_all || was_told || is_cut,
                            "{close} hid what came after {last}"
                        );
                    }
                    _ => {}
                }
            }
        }
    }
}
