//! This is W3C Trace Context: which trace a request belongs to, and what its instance is told.

pub const PARENT: &str = "traceparent";
pub const STATE: &str = "tracestate";
const SAMPLED: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Context {
    pub trace: u128,
    /// This is the caller's span.
    pub parent: Option<u64>,
    /// This span is for forwarding, and is the instance's parent.
    pub span: u64,
}

impl Context {
    /// Returns nothing if a request with this `traceparent` is not sampled.
    /// A caller's decision to sample stands only if it is trusted.
    pub fn of(parent: Option<&[u8]>, is_trusted: bool, ratio: f64) -> Option<Self> {
        let said = parent.and_then(parse);
        let span = fastrand::u64(1..);
        match said {
            Some((.., flags)) if flags & SAMPLED == 0 => None,
            _ if !(is_trusted && said.is_some()) && fastrand::f64() >= ratio => None,
            Some((trace, parent, _)) => Some(Self { trace, parent: Some(parent), span }),
            None => Some(Self { trace: fastrand::u128(1..), parent: None, span }),
        }
    }

    pub fn header(&self) -> String {
        format!("00-{:032x}-{:016x}-{SAMPLED:02x}", self.trace, self.span)
    }
}

/// Returns the trace, the parent and the flags. A later version may have more fields.
fn parse(header: &[u8]) -> Option<(u128, u64, u8)> {
    let mut fields = str::from_utf8(header).ok()?.split('-');
    let mut hex = |digits| {
        let field = fields.next().filter(|field| {
            field.len() == digits
                && field.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
        });
        u128::from_str_radix(field?, 16).ok()
    };
    let version = hex(2)?;
    let trace = hex(32)?;
    let parent = hex(16)?;
    let flags = hex(2)?;
    let is_valid =
        version != 0xff && trace != 0 && parent != 0 && (version > 0 || fields.next().is_none());
    is_valid.then_some((trace, parent as u64, flags as u8))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_header_that_is_valid_in_every_field_continues_a_trace() {
        let trace = format!("{:032x}", 0xa);
        let span = format!("{:016x}", 0xb);
        for good in [format!("00-{trace}-{span}-01"), format!("01-{trace}-{span}-01-more")] {
            assert_eq!(parse(good.as_bytes()), Some((0xa, 0xb, 1)));
        }
        for bad in [
            format!("00-{trace}-{span}-01-more"),
            format!("ff-{trace}-{span}-01"),
            format!("00-{}-{span}-01", trace.to_uppercase()),
            format!("00-{:032x}-{span}-01", 0),
            format!("00-{trace}-{:016x}-01", 0),
            format!("00-{trace}-{span}-+1"),
            format!("00-{trace}-{span}"),
        ] {
            assert_eq!(parse(bad.as_bytes()), None, "{bad}");
        }
    }
}
