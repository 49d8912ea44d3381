//! Stands in for `uring` on 32-bit machines, which the `io-uring` crate does not support.

use std::io;
use std::os::fd::RawFd;
use std::time::Duration;

use super::Waker;
use super::inbox::Inbox;

pub enum Uring {}

pub fn probe() -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

impl Uring {
    pub fn new(_: Vec<RawFd>, _: Option<RawFd>, _: Waker) -> io::Result<Uring> {
        Err(io::ErrorKind::Unsupported.into())
    }

    pub fn watch(&mut self, _: RawFd) {
        match *self {}
    }

    pub fn watch_once(&mut self, _: RawFd) {
        match *self {}
    }

    pub fn is_watching_once(&self) -> bool {
        match *self {}
    }

    pub fn fill(&mut self, _: &mut Inbox, _: Option<Duration>) -> io::Result<bool> {
        match *self {}
    }
}
