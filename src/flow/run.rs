//! The run: consecutive messages of one flow, which are checked, looked up and forwarded together.

use super::{Payload, cost};
use crate::time::Time;
use crate::wire::frame::{Frames, Header};

/// One moment on the local clock and on the hub's, by which origins are made local.
#[derive(Clone, Copy, Debug)]
pub struct Clocks {
    pub now: Time,
    pub hub_now: Time,
}

impl Clocks {
    /// It errs towards the past.
    #[inline]
    pub fn origin(&self, header: &Header) -> Time {
        let origin = header.origin(self.hub_now);
        self.now.plus_nanos(origin.nanos().saturating_sub(self.hub_now.nanos()))
    }
}

#[derive(Clone, Debug)]
pub struct Run<'a> {
    pub head: RunHead,
    pub bytes: Payload<'a>,
}

/// What a run is, apart from its bytes.
#[derive(Clone, Copy, Debug)]
pub struct RunHead {
    pub count: u32,
    /// The summed [`cost`] of its messages.
    pub cost: u32,
    form: Form,
}

#[derive(Clone, Copy, Debug)]
enum Form {
    /// Whole messages, still in the frames that they came in.
    Frames(Clocks),
    /// One message with this origin, or the start of it.
    Message(Time),
}

impl<'a> Run<'a> {
    #[inline]
    pub fn of_frames(frames: &'a [u8], count: u32, cost: u64, clocks: Clocks) -> Run<'a> {
        let head = RunHead { count, cost: cost as u32, form: Form::Frames(clocks) };
        Run { head, bytes: Payload::Borrowed(frames) }
    }

    #[inline]
    pub fn of_one(origin: Time, message: Payload<'a>) -> Run<'a> {
        Run::start_of(origin, message.len(), message)
    }

    /// The other parts follow by themselves.
    #[inline]
    pub fn start_of(origin: Time, message_bytes: usize, part: Payload<'a>) -> Run<'a> {
        let head =
            RunHead { count: 1, cost: cost(message_bytes) as u32, form: Form::Message(origin) };
        Run { head, bytes: part }
    }

    /// The origin and length of its message, if it holds only the start of that.
    #[inline]
    pub fn incomplete(&self) -> Option<(Time, u32)> {
        let Form::Message(origin) = self.head.form else { return None };
        let message_bytes = self.head.cost - cost(0) as u32;
        (self.bytes.len() < message_bytes as usize).then_some((origin, message_bytes))
    }

    /// Each with its origin.
    #[inline]
    pub fn messages(&self) -> impl Iterator<Item = (Time, &[u8])> {
        let (form, mut rest) = (self.head.form, Frames(&self.bytes));
        (0..self.head.count).map_while(move |_| match form {
            Form::Message(origin) => Some((origin, rest.0)),
            Form::Frames(clocks) => {
                let frame = rest.next()?.ok()?;
                Some((clocks.origin(frame.header).min(clocks.now), frame.body))
            }
        })
    }

    /// As [`messages`](Run::messages), for a taker that keeps them and would not copy a large one.
    #[inline]
    pub fn for_each(&self, mut take: impl FnMut(Time, &Payload)) {
        match self.head.form {
            Form::Message(origin) => take(origin, &self.bytes),
            Form::Frames(_) => {
                self.messages().for_each(|(origin, bytes)| take(origin, &Payload::Borrowed(bytes)))
            }
        }
    }
}
