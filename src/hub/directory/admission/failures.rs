//! Limits the handshakes of an address whose handshakes keep failing.
//!
//! Only hellos with a valid cookie count, since any other may have a forged source. A handshake
//! that succeeds costs nothing, so a whole fleet can share one address.

use std::collections::HashMap;
use std::net::{IpAddr, Ipv6Addr};
use std::time::Duration;

use crate::time::Time;

/// An address may fail 20 times a second,
const COST: Duration = Duration::from_millis(50);
/// after a burst of 40.
const ALLOWANCE: Duration = Duration::from_secs(2);
/// More than the hub can open hellos in the time that an entry lasts.
const MAX_ADDRESSES: usize = 65_536;
const SWEEP_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct FailureLimiter {
    /// When each address will have its whole allowance again.
    restored_at: HashMap<IpAddr, Time>,
    next_sweep: Option<Time>,
}

impl FailureLimiter {
    pub fn allows(&self, now: Time, address: IpAddr) -> bool {
        self.restored_at.get(&host(address)).is_none_or(|&restored| restored < now + ALLOWANCE)
    }

    pub fn handle_failure(&mut self, now: Time, address: IpAddr) {
        if self.next_sweep.is_none_or(|due| now >= due) {
            self.next_sweep = Some(now + SWEEP_INTERVAL);
            self.restored_at.retain(|_, restored| *restored > now);
        }
        let host = host(address);
        if self.restored_at.len() < MAX_ADDRESSES || self.restored_at.contains_key(&host) {
            let restored = self.restored_at.entry(host).or_insert(now);
            *restored = now.max(*restored) + COST;
        }
    }

    /// Makes up for one failure, so that a few bad credentials do not slow the fleet beside them.
    pub fn handle_success(&mut self, address: IpAddr) {
        self.restored_at.entry(host(address)).and_modify(|restored| *restored = *restored - COST);
    }
}

/// One IPv6 host can send from a whole /64.
fn host(address: IpAddr) -> IpAddr {
    match address.to_canonical() {
        IpAddr::V6(address) => Ipv6Addr::from_bits(address.to_bits() >> 64 << 64).into(),
        address => address,
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use super::*;

    #[test]
    fn a_host_has_one_allowance_for_all_its_addresses() {
        let (mut limiter, now) = (FailureLimiter::default(), Time::default());
        let address = |text: &str| text.parse::<IpAddr>().unwrap();
        for _ in 0..40 {
            limiter.handle_failure(now, address("2001:db8::1"));
            limiter.handle_failure(now, address("::ffff:192.0.2.1"));
        }
        let others = ["2001:db8::2", "2001:db8:0:1::1", "192.0.2.1", "::ffff:192.0.2.2"];
        assert_eq!(others.map(|it| limiter.allows(now, address(it))), [false, true, false, true]);
        assert!(limiter.allows(now + COST, address("192.0.2.1")));
        limiter.handle_success(address("2001:db8::3"));
        assert!(limiter.allows(now, address("2001:db8::1")));
    }

    #[test]
    fn the_table_is_bounded_and_forgets() {
        let (mut limiter, now) = (FailureLimiter::default(), Time::default());
        (0..70_000).for_each(|host| limiter.handle_failure(now, Ipv4Addr::from(host).into()));
        assert_eq!(limiter.restored_at.len(), MAX_ADDRESSES);
        limiter.handle_failure(now + SWEEP_INTERVAL, Ipv4Addr::LOCALHOST.into());
        assert_eq!(limiter.restored_at.len(), 1);
    }
}
