//! These are times and sizes that are written with a unit, such as `"10m"` and `"1GiB"`.

use std::time::Duration;

use bytesize::ByteSize;
use jiff::{Span, SpanRelativeTo};

use crate::quantity::parse_milli;

/// Parses a time such as "500ms", "1h30m" or "2 days". A day has 24 hours.
pub fn time(text: &str) -> Option<Duration> {
    let span: Span = text.parse().ok()?;
    span.to_duration(SpanRelativeTo::days_are_24_hours()).ok()?.try_into().ok()
}

/// Parses a size such as "64KiB" or "1.5 GB". A number alone is not one.
pub(super) fn size(text: &str) -> Option<u64> {
    let size: ByteSize = text.parse().ok()?;
    text.ends_with(char::is_alphabetic).then_some(size.as_u64())
}

/// Returns an amount of memory as Kubernetes spells it. One that is spelled so already is left as it is,
/// because its spelling is part of a release's id.
pub(super) fn memory_quantity(text: &str) -> Option<String> {
    if parse_milli(text).is_some() { Some(text.into()) } else { Some(size(text)?.to_string()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_and_sizes_are_read_as_people_write_them() {
        let times =
            [("90s", 90), ("10m", 600), ("1h30m", 5400), ("2 days", 172_800), ("1w", 604_800)];
        for (text, seconds) in times {
            assert_eq!(time(text), Some(Duration::from_secs(seconds)), "{text}");
        }
        let sizes = [("1GiB", 1 << 30), ("64 KiB", 65_536), ("1.5MB", 1_500_000), ("2Mi", 2 << 20)];
        for (text, bytes) in sizes {
            assert_eq!(size(text), Some(bytes), "{text}");
        }
    }

    #[test]
    fn what_has_no_unit_or_no_fixed_length_is_refused() {
        for text in ["", "10", "-5s", "1 month", "m", "10 parsecs"] {
            assert_eq!(time(text), None, "{text}");
        }
        for text in ["", "10", "-5MB", "GiB", "10 bushels"] {
            assert_eq!(size(text), None, "{text}");
        }
    }
}
