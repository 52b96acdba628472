//! A message's headers or trailers.

use std::fmt;

use http::{HeaderMap, HeaderName, HeaderValue};

/// Names and values in the order and the case in which they came.
///
/// They share one buffer, so a head costs two allocations however many headers it has.
#[derive(Clone, Default)]
pub struct Fields {
    text: Vec<u8>,
    spans: Vec<Span>,
}

/// Where one field is in the buffer. Its value begins where its name ends.
#[derive(Clone, Copy)]
struct Span {
    start: usize,
    name_end: usize,
    end: usize,
}

/// The room that is left for the headers which the gateway adds.
const SPARE_BYTES: usize = 160;
const SPARE_FIELDS: usize = 4;

impl Fields {
    /// Has room for `count` fields of `bytes` in all, and for the gateway's own.
    pub fn with_capacity(count: usize, bytes: usize) -> Self {
        Self {
            text: Vec::with_capacity(bytes + SPARE_BYTES),
            spans: Vec::with_capacity(count + SPARE_FIELDS),
        }
    }

    pub fn push(&mut self, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
        let start = self.text.len();
        self.text.extend_from_slice(name.as_ref());
        let name_end = self.text.len();
        self.text.extend_from_slice(value.as_ref());
        self.spans.push(Span { start, name_end, end: self.text.len() });
    }

    /// Removes every field for whose name `is_unwanted` is true.
    pub fn remove_if(&mut self, mut is_unwanted: impl FnMut(&[u8]) -> bool) {
        self.spans.retain(|span| !is_unwanted(&self.text[span.start..span.name_end]));
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.spans.iter().map(|span| {
            (&self.text[span.start..span.name_end], &self.text[span.name_end..span.end])
        })
    }

    pub fn values<'a>(&'a self, wanted: &str) -> impl Iterator<Item = &'a [u8]> {
        self.iter().filter(move |(name, _)| is(name, wanted)).map(|(_, value)| value)
    }

    /// Returns the first value of this name.
    pub fn value(&self, name: &str) -> Option<&[u8]> {
        self.values(name).next()
    }

    /// Returns the value of this name if there is exactly one.
    pub fn only_value(&self, name: &str) -> Option<&[u8]> {
        let mut values = self.values(name);
        values.next().filter(|_| values.next().is_none())
    }

    /// Returns the items of a comma-separated list, which may be spread over several fields.
    pub fn list<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a [u8]> {
        self.values(name)
            .flat_map(|value| value.split(|&byte| byte == b','))
            .map(<[u8]>::trim_ascii)
            .filter(|item| !item.is_empty())
    }

    pub fn list_has(&self, name: &str, wanted: &str) -> bool {
        self.list(name).any(|item| is(item, wanted))
    }

    /// Returns at least the number of bytes that the fields take in an HTTP/1 head.
    pub fn wire_bytes(&self) -> usize {
        self.text.len() + self.spans.len() * ": \r\n".len()
    }

    pub fn to_header_map(&self) -> HeaderMap {
        let mut map = HeaderMap::try_with_capacity(self.spans.len() + 2).unwrap_or_default();
        for (name, value) in self.iter() {
            // Every parser here has checked both, and allows fewer fields than a map holds.
            if let (Ok(name), Ok(value)) =
                (HeaderName::from_bytes(name), HeaderValue::from_bytes(value))
            {
                let _ = map.try_append(name, value);
            }
        }
        map
    }
}

impl From<&HeaderMap> for Fields {
    fn from(map: &HeaderMap) -> Self {
        let bytes = map.iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
        let mut fields = Self::with_capacity(map.len(), bytes);
        for (name, value) in map {
            fields.push(name, value.as_bytes().trim_ascii());
        }
        fields
    }
}

impl PartialEq for Fields {
    fn eq(&self, other: &Self) -> bool {
        self.iter().eq(other.iter())
    }
}

/// Shows only the names, since values may be secrets.
impl fmt::Debug for Fields {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = self.iter().map(|(name, _)| String::from_utf8_lossy(name));
        formatter.debug_list().entries(names).finish()
    }
}

/// Compares a name or a token, in which case plays no part.
pub fn is(text: &[u8], known: &str) -> bool {
    text.eq_ignore_ascii_case(known.as_bytes())
}

pub fn is_any(text: &[u8], known: &[&str]) -> bool {
    known.iter().any(|known| is(text, known))
}

/// Parses digits and nothing else. The standard parser would also take a plus sign.
pub fn parse_decimal(text: &[u8]) -> Option<u64> {
    str::from_utf8(text).ok().filter(|text| !text.starts_with('+'))?.parse().ok()
}
