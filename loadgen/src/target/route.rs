//! The way by which one thread's flowhub clients reach their hubs: UDP, or WebSocket.

use std::net::SocketAddr;
use std::time::Duration;

use flowhub::client::core::Core;
use flowhub::net::Outbox;
use flowhub::time::Time;

use super::ClientCounters;
use super::streams::Streams;
use super::udp::Sockets;

pub enum Route {
    Udp(Sockets),
    WebSocket(Streams),
}

impl Route {
    pub fn close(&mut self, client: usize, outbox: &mut Outbox) {
        match self {
            Route::Udp(sockets) => sockets.close(client, outbox),
            Route::WebSocket(streams) => streams.close(client, outbox),
        }
    }

    #[inline]
    pub fn send(&mut self, now: Time, client: usize, outbox: &mut Outbox) {
        match self {
            Route::Udp(sockets) => sockets.send(now, client, outbox),
            Route::WebSocket(streams) => streams.send(now, client, outbox),
        }
    }

    pub fn wait(&mut self, timeout: Duration) -> anyhow::Result<bool> {
        match self {
            Route::Udp(sockets) => Ok(sockets.wait(timeout)?),
            Route::WebSocket(streams) => streams.wait(timeout),
        }
    }

    #[inline]
    pub fn next_ready(&mut self) -> Option<usize> {
        match self {
            Route::Udp(sockets) => sockets.next_ready(),
            Route::WebSocket(streams) => streams.next_ready(),
        }
    }

    #[inline]
    pub fn receive(
        &mut self,
        client: usize,
        hub: SocketAddr,
        core: &mut Core,
    ) -> anyhow::Result<()> {
        match self {
            Route::Udp(sockets) => {
                sockets.receive(client, |now, bytes| core.handle_datagram(now, hub, bytes));
                Ok(())
            }
            Route::WebSocket(streams) => streams.receive(client, hub, core),
        }
    }

    pub fn counters(&self) -> &ClientCounters {
        match self {
            Route::Udp(sockets) => &sockets.counters,
            Route::WebSocket(streams) => &streams.counters,
        }
    }
}
