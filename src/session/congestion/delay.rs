//! Splits a round trip into the path's own delay, its jitter, and the queue that stands on it.

/// Jitter is averaged over about this many samples.
const JITTER_SAMPLES: f64 = 80.0;
/// The base is worked out afresh for each of the first samples, while the jitter becomes known.
const FIRST_SAMPLES: u32 = 32;
/// Until there are so many, the base may still be catching up with the jitter.
const YOUNG_SAMPLES: u32 = 200;
/// The most jitter that is assumed before any has been seen.
const FIRST_DOUBT: f64 = 0.04;
/// Of so many samples, a sender in a crowd is likely to have one from a moment without a queue.
const BATCH_SAMPLES: u32 = 8;
/// One sample counts as no more jitter than this, unless the path has shown more. It may be a
/// hiccup of either machine.
const MOST_ZIGZAG: f64 = 0.016;
/// For about so long the jitter of a slower rate is remembered.
const WIDEST_MEMORY: f64 = 60.0;
/// A queue has time to rise and fall between samples that are further apart.
const SPARSE_GAP: f64 = 0.2;
/// The level and the base are averaged over so many times the jitter.
const LEVEL_SPAN: f64 = 1.0;
const BASE_SPAN: f64 = 120.0;
/// The level is also averaged over two ticks of the timers.
const LEAST_LEVEL_SPAN: f64 = 0.002;

pub struct Delay {
    /// The mean round trip now.
    level: f64,
    /// The same with nothing of flowhub's queued.
    base: f64,
    /// The same with nothing of anyone's queued, as far as has been seen.
    least: f64,
    /// How far samples go up and straight down again. A queue rises for a while, and then falls.
    zigzag: f64,
    /// The most that this has been of late.
    widest_zigzag: f64,
    last_samples: [f64; 2],
    samples: u32,
    /// The quickest full datagram in each of the last two batches, and the size of the latest batch.
    recent: ([f64; 2], u32),
    /// The quickest of the first samples, and their sum.
    first: Option<(f64, f64)>,
}

impl Delay {
    pub fn new(guess: f64) -> Delay {
        Delay {
            level: guess,
            base: guess,
            least: guess,
            zigzag: 0.0,
            widest_zigzag: 0.0,
            last_samples: [guess; 2],
            samples: 0,
            recent: ([f64::MAX; 2], 0),
            first: Some((f64::MAX, 0.0)),
        }
    }

    /// `gap` is the time since the sample before was sent. Gives the time that this one stands for,
    /// which is longer while a queue grows, since ACKs then come more slowly than datagrams left.
    pub fn add(&mut self, sample: f64, gap: f64, is_held: bool, is_link_idle: bool) -> f64 {
        if self.samples == 0 {
            (self.level, self.last_samples) = (sample, [sample; 2]);
        }
        self.samples = self.samples.saturating_add(1);
        if is_held {
            let ([before, latest], count) = self.recent;
            self.recent = ([before, latest.min(sample)], count.saturating_add(1));
        }
        self.add_to_jitter(sample, is_held && gap > SPARSE_GAP);
        if self.is_jitter_known() {
            self.widest_zigzag = self.zigzag.max(self.widest_zigzag * (1.0 - gap / WIDEST_MEMORY));
        }
        let jitter = self.jitter();
        let span = gap.max(sample - self.level - jitter * 8.0);
        let step = (sample - self.level) * span / (span + jitter * LEVEL_SPAN + LEAST_LEVEL_SPAN);
        self.level += step;
        self.follow_level(sample, span, is_link_idle);
        gap + (step - jitter).max(0.0)
    }

    /// The quickest full datagram since the lull before last, or over more lulls if there were
    /// few. Call it after each lull.
    pub fn take_quickest(&mut self) -> Option<f64> {
        let ([before, latest], count) = self.recent;
        if count >= BATCH_SAMPLES {
            self.recent = ([latest, f64::MAX], 0);
        }
        Some(before.min(latest)).filter(|&it| it < f64::MAX)
    }

    /// Takes the round trip that was left when all senders had slowed down.
    pub fn rebase(&mut self, left: f64) {
        // A difference that jitter may have made counts only in part.
        let doubted = (left - self.base).clamp(-self.lull_jitter() * 2.0, self.jitter() * 2.0);
        self.base = left - doubted / 2.0;
        self.first = None;
    }

    /// The round trip was still falling at `left`, so the base lies somewhere under that. A guess
    /// that is too low drains the queue, and the next lull corrects it.
    pub fn undercut(&mut self, left: f64, guess: f64) {
        (self.base, self.least, self.first) = (guess, self.least.min(left), None);
    }

    /// The path has become longer.
    pub fn forget_least(&mut self) {
        self.least = self.base;
    }

    pub fn is_measured(&self) -> bool {
        self.samples > 0
    }

    /// Whether there have been enough samples to tell jitter from a queue.
    pub fn is_jitter_known(&self) -> bool {
        self.samples >= FIRST_SAMPLES / 2
    }

    pub fn is_young(&self) -> bool {
        self.samples < YOUNG_SAMPLES
    }

    pub fn level(&self) -> f64 {
        self.level
    }

    #[inline]
    pub fn base(&self) -> f64 {
        self.base
    }

    pub fn least(&self) -> f64 {
        self.least
    }

    pub fn queue(&self) -> f64 {
        self.level - self.base
    }

    /// About the standard deviation of samples that follow each other.
    pub fn jitter(&self) -> f64 {
        self.zigzag * 2.0
    }

    /// The same in a lull. Where jitter keeps datagrams in order, it shows more the fewer are sent.
    pub fn lull_jitter(&self) -> f64 {
        self.widest_zigzag.max(self.zigzag) * 2.0
    }

    fn add_to_jitter(&mut self, sample: f64, is_sparse: bool) {
        let [first, middle] = self.last_samples;
        self.last_samples = [middle, sample];
        let zigzag = (middle - middle.clamp(first.min(sample), first.max(sample))).abs();
        let zigzag = if is_sparse { 0.0 } else { zigzag.min(MOST_ZIGZAG.max(self.zigzag * 5.0)) };
        let count = (f64::from(self.samples) - 2.0).clamp(1.0, JITTER_SAMPLES);
        self.zigzag += (zigzag - self.zigzag) / count;
    }

    fn follow_level(&mut self, sample: f64, span: f64, is_link_idle: bool) {
        let (jitter, count) = (self.jitter(), f64::from(self.samples));
        if let Some((quickest, sum)) = &mut self.first
            && self.samples <= FIRST_SAMPLES
        {
            (*quickest, *sum) = (quickest.min(sample), *sum + sample);
            // It errs high by about one jitter at the end, since a low base would stall the start.
            let doubt = jitter * f64::from(FIRST_SAMPLES + 4) / (count + 4.0);
            self.base = (*sum / count).min(*quickest + jitter * 4.0) + doubt;
            self.least = self.base;
            // So few samples may show none of the jitter.
            self.base += (*quickest / 2.0).min(FIRST_DOUBT)
                * (1.0 - count * 2.0 / f64::from(FIRST_SAMPLES)).max(0.0);
            return;
        }
        let weight = span / (span + jitter * BASE_SPAN + 1e-4);
        if self.queue() < 0.0 {
            self.base = (self.base + self.queue() * weight).min(self.level + jitter * 8.0);
        } else if is_link_idle {
            // Where jitter keeps datagrams in order, the more that are sent the more of them wait.
            self.base += self.queue().min(jitter * 3.0) * weight.min(span / self.level);
        }
        self.least = self.least.min(self.base.max(self.level));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fall_in_a_lull_counts_by_half_on_a_path_that_jittered_at_a_lower_rate() {
        for (early_jitter, expected) in [(0.0, 0.1), (0.02, 0.11)] {
            let mut delay = Delay::new(0.12);
            for index in 0..600 {
                let jitter = if index < 100 { early_jitter } else { 0.0 };
                delay.add(0.12 + jitter * f64::from(index % 2), 0.002, true, false);
            }
            delay.undercut(0.12, 0.12);
            delay.rebase(0.1);
            assert!((delay.base() - expected).abs() < 0.001, "{}", delay.base());
        }
    }
}
