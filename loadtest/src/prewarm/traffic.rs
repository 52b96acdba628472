//! This is synthetic traffic: when requests arrive, in seconds.

use fastrand::Rng;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Traffic {
    Periodic,
    Bursty,
    RandomBursts,
    Random,
}

impl Traffic {
    pub const ALL: [Self; 4] = [Self::Periodic, Self::Bursty, Self::RandomBursts, Self::Random];

    pub fn name(self) -> &'static str {
        match self {
            Self::Periodic => "Periodic",
            Self::Bursty => "Bursty",
            Self::RandomBursts => "Random bursts",
            Self::Random => "Random",
        }
    }

    /// The seed also chooses the period or the mean.
    pub fn arrivals(self, seed: u64, length: f64) -> Vec<f64> {
        let mut rng = Rng::with_seed(seed);
        let minutes = |choices: [f64; 4]| 60.0 * choices[seed as usize % 4];
        let mut arrivals = Vec::new();
        let mut beat = 0.0;
        while beat < length {
            beat += match self {
                Self::Periodic => minutes([15.0, 30.0, 60.0, 240.0]),
                Self::Bursty => 3600.0,
                Self::RandomBursts => exponential(&mut rng, 3600.0),
                Self::Random => exponential(&mut rng, minutes([2.0, 5.0, 10.0, 60.0])),
            };
            let (lateness, requests) = match self {
                Self::Periodic => (10.0, 1),
                Self::Bursty | Self::RandomBursts => (60.0, rng.u32(5..=30)),
                Self::Random => (0.0, 1),
            };
            let mut at = beat + lateness * rng.f64();
            for _ in 0..requests {
                arrivals.push(at);
                at += exponential(&mut rng, 5.0);
            }
        }
        arrivals.retain(|&at| at < length);
        arrivals.sort_by(f64::total_cmp);
        arrivals
    }
}

fn exponential(rng: &mut Rng, mean: f64) -> f64 {
    -mean * (1.0 - rng.f64()).ln()
}
