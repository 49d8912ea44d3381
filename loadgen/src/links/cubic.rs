//! The row in which a reliable flow shares the link with the kernel's TCP.

use std::io::{Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::time::Duration;

use anyhow::Context;
use flowhub::time::Time;

use super::figure::Figure;
use super::log::delivered_bytes;
use super::traffic::{Flow, Traffic};
use super::trial::Trial;
use crate::emulator::Emulator;
use crate::threads::join;

const WARM_UP: Duration = Duration::from_secs(5);
const CHUNK_BYTES: usize = 64 << 10;

pub fn measure(trial: &Trial) -> anyhow::Result<Vec<Figure>> {
    trial.on_link(|link| {
        let traffic = Traffic::connect(trial, link, &[vec![Flow::BULK, Flow::COMMANDS]])?;
        let (sender, receiver) = connect(link)?;
        let (log, reads) = std::thread::scope(|scope| {
            scope.spawn(|| while (&sender).write_all(&[0; CHUNK_BYTES]).is_ok() {});
            let reads = scope.spawn(|| read_all(&receiver));
            let log = traffic.play(WARM_UP, trial.row.duration.0);
            // This ends the calls that the two threads wait in.
            _ = [&sender, &receiver].map(|stream| stream.shutdown(Shutdown::Both));
            (log, join(reads))
        });
        let log = log?;
        let reads = reads.iter().filter(|read| log.measured.contains(&read.0));
        let tcp_bytes = reads.map(|read| read.1).sum::<usize>() as f64;
        let capacity = link.capacity_bytes(&log.measured);
        let own = delivered_bytes(&log.flows[..1]) / capacity;
        Ok(vec![
            Figure::percent("flowhub's share of the link", own).at_least(30.0).at_most(70.0),
            Figure::percent("CUBIC's share", tcp_bytes / capacity),
        ])
    })
}

/// The far end and the near one.
fn connect(link: &Emulator) -> anyhow::Result<(TcpStream, TcpStream)> {
    let listener = link.near.run(|| Ok(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?))?;
    let sender = link.far.run(|| Ok(TcpStream::connect(listener.local_addr()?)?))?;
    rustix::net::sockopt::set_tcp_congestion(&sender, "cubic")
        .context("this kernel has no CUBIC; run `sudo modprobe tcp_cubic`")?;
    Ok((sender, listener.accept()?.0))
}

/// The time and size of each read.
fn read_all(mut stream: &TcpStream) -> Vec<(Time, usize)> {
    let mut buffer = [0; CHUNK_BYTES];
    let read = || stream.read(&mut buffer).ok().filter(|&bytes| bytes > 0);
    std::iter::from_fn(read).map(|bytes| (Time::now(), bytes)).collect()
}
