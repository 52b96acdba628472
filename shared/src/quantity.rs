//! These are amounts of CPU and memory as Kubernetes spells them: `250m`, `1.5`, `308Mi`, `1e3`.

/// Returns the amount in thousandths of its unit (a core, a byte), rounded up. It is `None` if the
/// text is malformed, negative or beyond any machine.
pub fn parse_milli(text: &str) -> Option<u128> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    let (number, suffix) = text.split_at(end);
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let (twos, tens) = powers(suffix)?;
    let amount = digits.checked_mul(1 << twos)?;
    let tens = tens.checked_add(3)?.checked_sub(fraction.len().try_into().ok()?)?;
    let scale = 10u128.checked_pow(tens.unsigned_abs())?;
    if tens < 0 { Some(amount.div_ceil(scale)) } else { amount.checked_mul(scale) }
}

/// Returns the powers of two and of ten that a suffix stands for.
fn powers(suffix: &str) -> Option<(u32, i32)> {
    let binary = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].into_iter().zip(1..);
    let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"].into_iter().zip(-3..);
    binary
        .map(|(name, step)| (name, (step * 10, 0)))
        .chain(decimal.map(|(name, step)| (name, (0, step * 3))))
        .find_map(|(name, powers)| (name == suffix).then_some(powers))
        .or_else(|| Some((0, suffix.strip_prefix(['e', 'E'])?.parse().ok()?)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_gives_thousandths_rounded_up() {
        let cases = [
            ("250m", 250),
            ("1.5", 1500),
            (".5", 500),
            ("1Ki", 1_024_000),
            ("2k", 2_000_000),
            ("1e3", 1_000_000),
            ("1E", 10u128.pow(21)),
            ("1n", 1),
        ];
        for (text, milli) in cases {
            assert_eq!(parse_milli(text), Some(milli), "{text}");
        }
    }

    #[test]
    fn nonsense_and_overflow_are_refused() {
        for bad in ["", "m", "-1", "1.2.3", "1 Gi", "1GB", "1e99", "1e2147483647"] {
            assert_eq!(parse_milli(bad), None, "{bad}");
        }
    }
}
