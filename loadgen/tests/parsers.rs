//! The `loadgen` fuzz target, run for a moment on its seeds and on damaged copies of them, and
//! the inputs that once broke a parser. `tests/fuzz/run.sh` runs the target under libFuzzer.

use flowhub_fuzz_targets::loadgen as target;
use flowhub_loadgen::plan::Plan;
use flowhub_loadgen::scenario::{self, values::Span};

/// `FLOWHUB_MUTATIONS` asks for another number.
const MUTATIONS: usize = 1000;

#[test]
fn the_target_takes_its_seeds_whole_and_damaged() {
    let mutations = std::env::var("FLOWHUB_MUTATIONS").map_or(MUTATIONS, |it| it.parse().unwrap());
    let (mut random, mut seeds) = (fastrand::Rng::with_seed(1), target::seeds());
    seeds.sort();
    let parsers = Vec::from_iter(seeds.chunk_by(|first, next| first[0] == next[0]));
    let damaged = parsers.iter().cycle().take(mutations).map(|seeds| {
        let mut input = random.choice(*seeds).unwrap().clone();
        for _ in 0..random.usize(1..4) {
            let [at, from] = [(); 2].map(|()| random.usize(1..=input.len()));
            let piece = match random.bool() {
                true => vec![random.u8(..)],
                false => input[from..].iter().take(random.usize(..20)).copied().collect(),
            };
            let replaced = if random.bool() { piece.len() } else { random.usize(..3) };
            input.splice(at..input.len().min(at + replaced), piece);
        }
        input
    });
    for input in seeds.iter().cloned().chain(damaged) {
        let outcome = std::panic::catch_unwind(|| target::run(&input));
        assert!(outcome.is_ok(), "{}", input.escape_ascii());
    }
}

/// The target panics if the hub takes any of these for its own.
#[test]
fn a_host_with_stray_brackets_is_not_an_address() {
    for host in ["127.0.0.1[]", "127.0.0.1[]:80"] {
        target::run(format!("\x05{host}").as_bytes());
    }
}

fn plan(text: &str) -> anyhow::Result<Plan> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::write(&file, text)?;
    scenario::load(file.path().to_str().unwrap())?.plan("", 1)
}

#[track_caller]
fn assert_refused(text: &str, said: &str) {
    let error = plan(text).map(drop).unwrap_err().to_string();
    assert!(error.contains(said), "{error}");
}

fn robot(name: &str, keys: &str, flow: &str) -> String {
    format!(
        "[[robot]]\nname = '{name}'\n{keys}\nflow = [{{ name = '{flow}', rate = 1, size = 16 }}]\n"
    )
}

fn console(count: usize, subscriptions: &str) -> String {
    format!("[[console]]\nname = 'desk'\ncount = {count}\nsubscribe = [{subscriptions}]\n")
}

#[test]
fn the_limit_on_absences_counts_every_type_of_robot() {
    let churn = "count = 20\nchurn = { every = '2s', away = '0s' }";
    let robots = robot("a", churn, "x") + &robot("b", churn, "x");
    let text = format!("duration = '7d'\n{robots}{}", console(1, "{ flows = 'x' }"));
    assert_refused(&text, "robots would leave over 10000000 times");
}

/// Matching every flow for each console would take 400 million comparisons.
#[test]
fn flows_that_a_pattern_leaves_out_cost_its_consoles_nothing() {
    let robots = robot("many", "count = 20000", "x") + &robot("one", "", "y");
    let plan = plan(&(robots + &console(20_000, "{ flows = 'y' }"))).unwrap();
    let heard = plan.publications().filter(|flow| flow.audience > 0);
    assert_eq!(Vec::from_iter(heard.map(|it| (&*it.name, it.audience))), [("/one-1/y", 20_000)]);
}

#[test]
fn a_time_is_the_sum_of_its_terms_and_never_overflows() {
    let micros = |text: &str| text.parse().ok().map(Span::micros);
    for text in ["1s500µs", " 1 s  500 us ", "0.5s 500ms 500us"] {
        assert_eq!(micros(text), Some(1_000_500.0), "{text}");
    }
    for text in ["", "1s 5", "7d 1ns", "18446744073709551615s 1000ms"] {
        assert_eq!(micros(text), None, "{text}");
    }
}

#[test]
fn subscriptions_have_a_limit() {
    let text = |count| robot("a", "", "x") + &console(1, &"{ flows = 'x' },".repeat(count));
    assert_eq!(plan(&text(4096)).unwrap().clients[0].subscriptions.len(), 4096);
    assert_refused(&text(4097), "at most 4096 subscriptions");
}

#[test]
fn a_flows_name_must_fit_under_its_robots() {
    let text = robot("a-long-type", "", &"x".repeat(245)) + &console(1, "{ flows = '*' }");
    assert_refused(&text, "has more than 255 bytes");
}

#[test]
fn a_subscription_expects_at_first_only_the_flows_of_those_who_are_there() {
    let send = "send = [{ name = 'go', rate = 1, size = 16 }]";
    let fleet = robot("a", "count = 2", "x") + &console(1, "{ flows = '*' }");
    let plan = plan(&format!("ramp = '1s'\n{fleet}{send}")).unwrap();
    assert_eq!(plan.clients[0].subscriptions[0].flows, 2);
}
