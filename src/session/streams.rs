//! A connection's control streams. The first carries negotiations. Calls take the others, by their
//! size, so that no large one holds up a small one.

use super::slots::{SIZE_RANGES, size_range};
use crate::flow::{Inbound, Outbound};
use crate::wire::control::is_call;
use crate::wire::datagram::ConnectionId;
use crate::wire::frame::FlowId;

const STREAMS: usize = 2 + SIZE_RANGES;
/// Calls under this size keep their order.
const SMALL_CALL_BYTES: usize = 4096;

/// Between two ends that have agreed on streams for calls.
pub fn stream_for(message: &[u8]) -> FlowId {
    FlowId::stream(match message.len() {
        _ if !is_call(message) => 0,
        ..SMALL_CALL_BYTES => 1,
        length => 2 + size_range(length) as u16,
    })
}

/// Whether its messages go ahead of the application's, and not in turn with them.
pub fn is_prompt(stream: FlowId) -> bool {
    stream.epoch < 2
}

/// The sending ends. Each is made when it is first used.
pub struct SendStreams(Vec<Outbound>);

impl SendStreams {
    pub fn new(connection: ConnectionId) -> SendStreams {
        SendStreams(vec![Outbound::control(FlowId::CONTROL, connection)])
    }

    pub fn first(&self) -> &Outbound {
        &self.0[0]
    }

    pub fn open(&mut self, id: FlowId) {
        let connection = self.first().connection;
        let missing = self.0.len() as u16..=id.epoch;
        self.0.extend(missing.map(|number| Outbound::control(FlowId::stream(number), connection)));
    }

    #[inline]
    pub fn get_mut(&mut self, id: FlowId) -> Option<&mut Outbound> {
        self.0.get_mut(usize::from(id.epoch))
    }
}

/// The receiving ends. Each is made when its first frame comes.
pub struct ReceiveStreams {
    all: Vec<Inbound>,
    /// The longest call, if calls have streams of their own.
    most_call_bytes: Option<u32>,
}

impl ReceiveStreams {
    pub fn new(
        connection: ConnectionId,
        most_bytes: usize,
        most_call_bytes: Option<usize>,
    ) -> Self {
        let first = Inbound::control(FlowId::CONTROL, connection, most_bytes);
        ReceiveStreams { all: vec![first], most_call_bytes: most_call_bytes.map(|it| it as u32) }
    }

    pub fn first(&self) -> &Inbound {
        &self.all[0]
    }

    pub fn ids(&self) -> impl Iterator<Item = FlowId> + use<> {
        (0..self.all.len() as u16).map(FlowId::stream)
    }

    pub fn get_mut(&mut self, id: FlowId) -> Option<&mut Inbound> {
        let (connection, number) = (self.first().connection, usize::from(id.epoch));
        if let Some(most_bytes) = self.most_call_bytes.filter(|_| number < STREAMS) {
            let new =
                |number| Inbound::control(FlowId::stream(number), connection, most_bytes as usize);
            self.all.extend((self.all.len() as u16..=id.epoch).map(new));
        }
        self.all.get_mut(number)
    }
}
