//! The rows of large best-effort messages, with the default TTL of one second.

use std::time::Duration;

use flowhub::Qos;

use super::figure::Figure;
use super::log::{delivered_bytes, least_share, p99_age_ms};
use super::traffic::{Flow, Traffic};
use super::trial::Trial;

const WARM_UP: Duration = Duration::from_secs(2);
/// A camera's last frame has no newer one to give way to, so it waits for the one before it.
const COOL_DOWN: Duration = Duration::from_secs(1);
/// Half of the TTL. A sender that works through its backlog delivers frames as they expire.
const FRESH_MS: f64 = 500.0;

/// A camera that needs 8 Mbit/s.
pub fn lossy(trial: &Trial) -> anyhow::Result<Vec<Figure>> {
    all_arrive(trial, camera(100_000, 10.0))
}

pub fn large(trial: &Trial) -> anyhow::Result<Vec<Figure>> {
    all_arrive(trial, camera(1_000_000, 30.0))
}

/// Ten cameras on one connection, which need 20 Mbit/s each.
pub fn too_many(trial: &Trial) -> anyhow::Result<Vec<Figure>> {
    trial.on_link(|link| {
        let traffic = Traffic::connect(trial, link, &[vec![camera(100_000, 25.0); 10]])?;
        let mut log = traffic.play(WARM_UP, trial.row.duration.0 + COOL_DOWN)?;
        log.end_early(COOL_DOWN);
        let whole = delivered_bytes(&log.flows) / link.capacity_bytes(&log.measured);
        Ok(vec![
            Figure::percent("link in whole frames", whole).at_least(85.0),
            Figure::percent("least camera, of its share", least_share(&log.flows)).at_least(50.0),
            Figure::new("frames' p99 age", p99_age_ms(&log.flows), "ms").at_most(FRESH_MS),
        ])
    })
}

fn all_arrive(trial: &Trial, camera: Flow) -> anyhow::Result<Vec<Figure>> {
    let log = trial.on_link(|link| trial.play(link, &[vec![camera]], WARM_UP))?;
    Ok(vec![Figure::percent("frames that arrive", log.flows[0].arrived_share()).at_least(99.0)])
}

fn camera(bytes: usize, hertz: f64) -> Flow {
    Flow { qos: Qos::telemetry(), bytes, hertz: Some(hertz) }
}
