//! For a driver of thousands of clients, whose every publish would otherwise start from a cold
//! cache. It calls each step for a batch of clients before the next, since a step reads only what
//! the one before has asked for.

use super::{Core, Handle};
use crate::cache::prefetch_value;

impl Core {
    /// The second step, after the core itself.
    #[inline]
    pub fn prefetch_connection(&self, handle: Handle, prefetch: impl Fn(*const u8) + Copy) {
        self.connection.session.iter().for_each(|session| session.prefetch_sending(prefetch));
        self.dialer.paths.prefetch(prefetch);
        prefetch_value(self.publications.get(handle), prefetch);
    }

    /// The last step.
    #[inline]
    pub fn prefetch_flow(&self, handle: Handle, prefetch: impl Fn(*const u8) + Copy) {
        self.connection.session.iter().for_each(|session| session.prefetch_sealing(prefetch));
        let publication = self.publications.get(handle);
        prefetch_value(
            publication.and_then(|found| found.outbound(&self.connection.endpoint)),
            prefetch,
        );
    }
}
