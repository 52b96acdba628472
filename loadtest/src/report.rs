//! These are figures with their spread, and tables of them.

/// A sample is the measurements of one thing, in order of size.
#[derive(Default)]
pub struct Sample(Vec<f64>);

impl FromIterator<f64> for Sample {
    fn from_iter<I: IntoIterator<Item = f64>>(values: I) -> Self {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        Self(values)
    }
}

impl Sample {
    /// Returns a quantile, by nearest rank.
    pub fn quantile(&self, share: f64) -> f64 {
        let rank = (share * self.0.len() as f64).ceil() as usize;
        self.0.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    /// Returns `median (least to greatest)`.
    pub fn with_range(&self, decimals: usize) -> String {
        self.between(0.0, 1.0, decimals)
    }

    /// Returns `median (10th to 90th percentile)`.
    pub fn with_deciles(&self, decimals: usize) -> String {
        self.between(0.1, 0.9, decimals)
    }

    fn between(&self, low: f64, high: f64, decimals: usize) -> String {
        let [median, low, high] = [0.5, low, high].map(|share| self.quantile(share));
        format!("{median:.decimals$} ({low:.decimals$} to {high:.decimals$})")
    }
}

pub fn table<const N: usize>(
    title: &str,
    heads: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) {
    wide_table(title, &heads, rows.into_iter().map(Vec::from));
}

pub fn wide_table(title: &str, heads: &[&str], rows: impl IntoIterator<Item = Vec<String>>) {
    println!("\n## {title}\n\n| {} |\n{}|", heads.join(" | "), "|---".repeat(heads.len()));
    for row in rows {
        println!("| {} |", row.join(" | "));
    }
}

/// A miss is reported, not failed on: a figure depends on the machine.
pub fn goal(goal: &str, measured: String, is_met: bool) {
    println!(
        "\n{}: {goal}. Measured: {measured}.",
        if is_met { "Goal met" } else { "GOAL MISSED" }
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_are_by_nearest_rank() {
        let sample: Sample = (1..=20).rev().map(f64::from).collect();
        assert_eq!(sample.with_range(0), "10 (1 to 20)");
        assert_eq!(sample.with_deciles(1), "10.0 (2.0 to 18.0)");
    }
}
