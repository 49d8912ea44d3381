//! Two R2R units and their node, from registration to a 10 MB upgrade.
//!
//! `cargo run --release --example r2r -- udp` loses a tenth of the datagrams each way, and `-- tcp`
//! uses TCP. The hub runs inside this program, on a temporary state directory.

use std::net::{SocketAddr, UdpSocket};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, bail, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use flowhub::r2r::client::{Client as Unit, Options};
use flowhub::r2r::unit::{Action, Upgrade};
use flowhub::r2r::{Field, Id, SecretFile, Tag};
use flowhub::registry::{StateDir, UnitEnrollment};
use flowhub::server::{Config, Hub};
use flowhub::{Client, Credential};
use serde_json::{Value, json};

const LOSS: f64 = 0.1;
const HEIGHT: Tag = Tag(0x1001);
const PATIENCE: Duration = Duration::from_secs(60);

static CARRIED: AtomicU64 = AtomicU64::new(0);
static LOST: AtomicU64 = AtomicU64::new(0);

fn main() -> anyhow::Result<()> {
    let over_tcp = match std::env::args().nth(1).as_deref() {
        None | Some("udp") => false,
        Some("tcp") => true,
        Some(_) => bail!("give udp or tcp"),
    };

    // What `flowhub serve --r2r ADDR` does.
    let directory = tempfile::tempdir()?;
    let (state, any_port) = (StateDir::open(directory.path())?, "127.0.0.1:0".parse()?);
    let mut config = Config::new(any_port);
    config.r2r.listen = Some(any_port);
    let hub = Hub::start(&state, &config)?;
    let node = hub.r2r_address().context("R2R is on")?;
    let operator = Client::connect(&Credential::local(directory.path())?)?;
    let alarms = operator.subscribe("/r2r/*/alarm")?;

    // What `flowhub r2r enroll` does. A real unit calls `SecretFile::read`.
    let enroll = |serial: &str| -> anyhow::Result<Options> {
        let unit = UnitEnrollment::new(serial.parse()?);
        let secret =
            SecretFile { serial: unit.serial, node: Id::of_node(1)?, secret: unit.secret.clone() };
        state.registry()?.units().enroll(&[unit])?;
        let address = if over_tcp { node } else { lossy_link(node)? };
        Ok(Options { over_tcp, connect_timeout: PATIENCE, ..Options::new(secret, address) })
    };

    let (installer, installed) = mpsc::channel();
    let mut options = enroll("ACMELIFTER000000000001")?;
    options.description.functions = vec!["lift".parse()?];
    let lifter = Unit::connect_with(options, move |_sender, action| {
        if let Action::Upgrade(Upgrade::Package { package, .. }) = action {
            _ = installer.send(package.clone());
        }
        Ok(())
    })?;
    let carrier = Unit::connect(enroll("ACMECARRIER00000000001")?)?;
    println!("registered: the lifter is {} and the carrier is {}", lifter.id()?, carrier.id()?);

    let found = *carrier.find(&"lift".parse()?)?.first().context("no unit can lift")?;
    println!("function query: {found} can lift");

    // A request is encrypted whole, with 3DES, unless it says otherwise.
    carrier.transfer(found, vec![Field::new(HEIGHT, "1.20 m")])?;
    println!("encrypted transfer: the lifter holds {:?}", lifter.get(HEIGHT)?.unwrap_or_default());

    println!("retrieve: the carrier reads {:?}", carrier.retrieve(found, &[HEIGHT])?[0].value);

    lifter.alarm(HEIGHT, "the mast is stuck")?;
    let alarm: Value = serde_json::from_slice(&alarms.recv_timeout(PATIENCE)?.payload)?;
    println!("alarm: the operator sees {} from {}", alarm["text"], alarm["id"]);

    let mut package = vec![0; 10_000_000];
    fastrand::fill(&mut package);
    upgrade(&operator, found, &package)?;
    ensure!(installed.try_recv()? == package, "the package was altered on its way");
    println!("upgrade: the lifter has all {} bytes", package.len());

    if !over_tcp {
        let (lost, carried) = (LOST.load(Relaxed), CARRIED.load(Relaxed));
        println!("the links lost {lost} of {} datagrams", lost + carried);
    }
    Ok(())
}

/// What `flowhub r2r upgrade` does.
fn upgrade(operator: &Client, unit: Id, package: &[u8]) -> anyhow::Result<()> {
    const PIECE_BYTES: usize = 500_000;
    let sha256 = hex::encode(ring::digest::digest(&ring::digest::SHA256, package));
    for (index, piece) in package.chunks(PIECE_BYTES).enumerate() {
        let piece = json!({
            "sha256": sha256,
            "total_bytes": package.len(),
            "offset": index * PIECE_BYTES,
            "data_base64": STANDARD.encode(piece),
        });
        operator.call("/r2r/upload", piece, PATIENCE)?;
    }
    let progress = operator.subscribe(&format!("/r2r/{unit}/upgrade"))?;
    operator.call("/r2r/upgrade", json!({ "unit": unit, "sha256": sha256 }), PATIENCE)?;
    loop {
        let status: Value = serde_json::from_slice(&progress.recv_timeout(PATIENCE)?.payload)?;
        match status["state"].as_str() {
            Some("done") => return Ok(()),
            Some("failed") => bail!("the upgrade failed: {}", status["error"]),
            _ => println!("  {} of {} bytes", status["sent_bytes"], status["total_bytes"]),
        }
    }
}

/// Stands in for a bad radio between one unit and the node, and gives the address for the unit.
fn lossy_link(node: SocketAddr) -> std::io::Result<SocketAddr> {
    let socket = UdpSocket::bind("127.0.0.1:0")?;
    let address = socket.local_addr()?;
    std::thread::spawn(move || {
        let (mut datagram, mut unit) = ([0; 2048], node);
        while let Ok((length, from)) = socket.recv_from(&mut datagram) {
            unit = if from == node { unit } else { from };
            if fastrand::f64() < LOSS {
                LOST.fetch_add(1, Relaxed);
            } else {
                CARRIED.fetch_add(1, Relaxed);
                _ = socket.send_to(&datagram[..length], if from == node { unit } else { node });
            }
        }
    });
    Ok(address)
}
