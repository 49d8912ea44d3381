//! How a target's bytes become a script, and how seeds are varied.

/// Steps are parted by a mark and not by lengths, so that a mutation can grow one.
const MARK: u8 = 0xfe;
/// Stands for the mark within a step, when followed by 1, and for itself when followed by 0.
const ESCAPE: u8 = 0xfd;
const MOST_STEPS: usize = 64;

const EXTREMES: [&str; 7] = [
    "0",
    "65535",
    "4294967295",
    "9223372036854775807",
    "-9223372036854775808",
    "18446744073709551615",
    "1e-300",
];

pub struct Step {
    pub action: u8,
    pub choice: u8,
    pub body: Vec<u8>,
}

pub fn steps(input: &[u8]) -> impl Iterator<Item = Step> {
    input.split(|&byte| byte == MARK).take(MOST_STEPS).filter_map(|step| {
        let (&[action, choice], escaped) = step.split_first_chunk()?;
        let (mut bytes, mut body) = (escaped.iter().copied(), Vec::new());
        while let Some(byte) = bytes.next() {
            body.push(if byte == ESCAPE { ESCAPE + bytes.next().unwrap_or(0) % 2 } else { byte });
        }
        Some(Step { action, choice, body })
    })
}

/// Steps can be joined into a script with `concat`.
pub fn step(action: u8, choice: u8, body: impl AsRef<[u8]>) -> Vec<u8> {
    let mut step = vec![action, choice];
    for &byte in body.as_ref() {
        match byte {
            ESCAPE | MARK => step.extend([ESCAPE, byte - ESCAPE]),
            _ => step.push(byte),
        }
    }
    step.push(MARK);
    step
}

/// The seeds, and copies with each decimal number at each extreme, which mutation seldom finds.
pub fn with_extremes(seeds: Vec<Vec<u8>>) -> Vec<Vec<u8>> {
    let mut all = seeds.clone();
    for seed in &seeds {
        let starts_number =
            |&at: &usize| seed[at].is_ascii_digit() && b": \"".contains(&seed[at - 1]);
        for start in (1..seed.len()).filter(starts_number) {
            let digits = seed[start..].iter().take_while(|byte| b"0123456789._".contains(byte));
            let (before, after) = (&seed[..start], &seed[start + digits.count()..]);
            all.extend(EXTREMES.map(|extreme| [before, extreme.as_bytes(), after].concat()));
        }
    }
    all
}
