//! What a publisher knows of how far its subscribers have got.

use crate::client::error::Error;
use crate::wire::position::{Receipt, ReceiptRequest};

#[derive(Default)]
pub struct Receipts {
    /// The position through which the application has had an answer.
    settled: u64,
    /// What the present flow has been asked.
    asked: Option<ReceiptRequest>,
    latest: Receipt,
    /// How many subscribers were still to be accounted for when a flow was cut off.
    at_least: u32,
}

impl Receipts {
    pub fn away(&self) -> u32 {
        self.latest.away
    }

    pub fn handle_receipt(&mut self, receipt: Receipt) {
        self.latest = receipt;
    }

    /// `position` is that of the last message that was published.
    pub fn handle_flow_end(&mut self, position: u64) {
        let Receipt { through, away, .. } = self.latest;
        if position > self.settled {
            let known = if through > self.settled { self.latest.subscribers() } else { away };
            self.at_least = self.at_least.max(known);
        }
        (self.asked, self.latest) = Default::default();
    }

    /// The request to send, unless the answer to an earlier one will cover `position`.
    pub fn ask(&mut self, position: u64) -> Option<ReceiptRequest> {
        let request =
            ReceiptRequest { from: self.settled + 1, through: position, at_least: self.at_least };
        let is_new = position > self.asked.map_or(self.settled, |asked| asked.through);
        is_new.then(|| *self.asked.insert(request))
    }

    /// Whether all subscribers have taken everything through `position`. A failure is given once.
    pub fn check(&mut self, position: u64) -> Result<bool, Error> {
        let Receipt { through, taken, waiting, missed, .. } = self.latest;
        if position <= self.settled {
            return Ok(true);
        } else if self.asked.is_none_or(|it| it.through != through || through < position)
            || waiting > 0
        {
            return Ok(false);
        }
        (self.settled, self.at_least) = (through, 0);
        if taken == 0 || missed > 0 { Err(Error::Undelivered { missed }) } else { Ok(true) }
    }
}
