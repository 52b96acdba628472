//! This is a message's headers or trailers.

use std::fmt;
use std::ops::Range;

use http::{HeaderMap, HeaderName, HeaderValue};

/// Fields are names and values, in the order and the case in which they came.
///
/// They share one buffer, in the form of HTTP/1's lines, so a head costs two allocations however
/// many headers it has, and is written with a few copies.
#[derive(Clone, Default)]
pub struct Fields {
    text: Vec<u8>,
    lines: Vec<FieldSpan>,
    /// This is a Bloom filter of the names. Most that are looked for are absent, which it shows
    /// without a search.
    names: u64,
}

/// This says where one field's line is in the buffer.
#[derive(Clone, Copy)]
struct FieldSpan {
    start: usize,
    name_end: usize,
    end: usize,
    name_bit: u64,
}

const SEPARATOR: &[u8] = b": ";
const LINE_END: &[u8] = b"\r\n";
/// This much room is left for the headers which the gateway adds.
const SPARE_BYTES: usize = 160;
const SPARE_FIELDS: usize = 4;
/// These have another value in every message. Marked as sensitive, they stay out of HTTP/2's table of recent headers,
/// where they would push out those that do repeat.
const NEVER_REPEATED: [&str; 2] = ["x-request-id", "traceparent"];

/// Returns a name's bit in the Bloom filter.
#[inline]
fn name_bit(name: &[u8]) -> u64 {
    let last = name.last().map_or(0, u8::to_ascii_lowercase);
    1 << ((name.len() * 7 + usize::from(last)) % 64)
}

impl Fields {
    /// Returns fields with room for `count` fields whose lines have `bytes` in all, and for the
    /// gateway's own.
    pub fn with_capacity(count: usize, bytes: usize) -> Self {
        Self {
            text: Vec::with_capacity(bytes + SPARE_BYTES),
            lines: Vec::with_capacity(count + SPARE_FIELDS),
            names: 0,
        }
    }

    pub fn push(&mut self, name: impl AsRef<[u8]>, value: impl AsRef<[u8]>) {
        let name = name.as_ref();
        let start = self.text.len();
        self.text.extend_from_slice(name);
        self.text.extend_from_slice(SEPARATOR);
        self.text.extend_from_slice(value.as_ref());
        self.text.extend_from_slice(LINE_END);
        self.note_line(start..self.text.len(), name);
    }

    /// Takes the `lines` of an HTTP/1 head with one copy, given each field's name and the length of its value.
    /// Returns nothing unless they are spaced as [`Self::push`] would write them, which nearly all are.
    pub fn from_lines<'a>(
        lines: &[u8],
        parsed: impl ExactSizeIterator<Item = (&'a str, usize)>,
    ) -> Option<Self> {
        let mut fields = Self::with_capacity(parsed.len(), lines.len());
        let mut start = 0;
        for (name, value_length) in parsed {
            let end = start + name.len() + SEPARATOR.len() + value_length + LINE_END.len();
            let rest = lines.get(start + name.len()..end)?;
            if !rest.starts_with(SEPARATOR) || !rest.ends_with(LINE_END) {
                return None;
            }
            fields.note_line(start..end, name.as_bytes());
            start = end;
        }
        fields.text.extend_from_slice(&lines[..start]);
        Some(fields)
    }

    #[inline]
    fn note_line(&mut self, Range { start, end }: Range<usize>, name: &[u8]) {
        let name_bit = name_bit(name);
        self.lines.push(FieldSpan { start, name_end: start + name.len(), end, name_bit });
        self.names |= name_bit;
    }

    /// Removes every field for whose name `is_unwanted` is true.
    pub fn remove_if(&mut self, mut is_unwanted: impl FnMut(&[u8]) -> bool) {
        self.lines.retain(|line| !is_unwanted(&self.text[line.start..line.name_end]));
    }

    /// Removes every field that has one of these names.
    ///
    /// This and the methods that look a name up are inlined, so that the compiler works out a constant name's bit,
    /// and compares with that name directly.
    #[inline(always)]
    pub fn remove(&mut self, names: &[&str]) {
        let bits = names.iter().fold(0, |bits, name| bits | name_bit(name.as_bytes()));
        if self.names & bits != 0 {
            self.lines.retain(|line| {
                line.name_bit & bits == 0 || !is_any(&self.text[line.start..line.name_end], names)
            });
        }
    }

    fn name_of(&self, line: &FieldSpan) -> &[u8] {
        &self.text[line.start..line.name_end]
    }

    fn value_of(&self, line: &FieldSpan) -> &[u8] {
        &self.text[line.name_end + SEPARATOR.len()..line.end - LINE_END.len()]
    }

    pub fn iter(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.lines.iter().map(|line| (self.name_of(line), self.value_of(line)))
    }

    /// Returns the fields as they stand in an HTTP/1 head, in as few parts as it can.
    pub fn wire_parts(&self) -> impl Iterator<Item = &[u8]> {
        let runs = self.lines.chunk_by(|line, next| line.end == next.start);
        runs.filter_map(|run| self.text.get(run.first()?.start..run.last()?.end))
    }

    #[inline(always)]
    pub fn values<'a>(&'a self, wanted: &str) -> impl Iterator<Item = &'a [u8]> {
        let bit = name_bit(wanted.as_bytes());
        let candidates = if self.names & bit == 0 { &[] } else { &self.lines[..] };
        let is_wanted =
            move |line: &&FieldSpan| line.name_bit == bit && is(self.name_of(line), wanted);
        candidates.iter().filter(is_wanted).map(|line| self.value_of(line))
    }

    /// Returns the first value of this name.
    #[inline(always)]
    pub fn value(&self, name: &str) -> Option<&[u8]> {
        self.values(name).next()
    }

    /// Returns the value of this name if there is exactly one.
    #[inline(always)]
    pub fn only_value(&self, name: &str) -> Option<&[u8]> {
        let mut values = self.values(name);
        values.next().filter(|_| values.next().is_none())
    }

    /// Returns the items of a comma-separated list, which may be spread over several fields.
    #[inline(always)]
    pub fn list<'a>(&'a self, name: &str) -> impl Iterator<Item = &'a [u8]> {
        self.values(name).flat_map(list_items)
    }

    #[inline(always)]
    pub fn list_has(&self, name: &str, wanted: &str) -> bool {
        self.values(name).any(|value| list_items(value).any(|item| is(item, wanted)))
    }

    /// Returns at least the number of bytes that the fields take in an HTTP/1 head.
    pub fn wire_bytes(&self) -> usize {
        self.text.len()
    }

    pub fn to_header_map(&self) -> HeaderMap {
        let mut map = HeaderMap::try_with_capacity(self.lines.len() + 2).unwrap_or_default();
        for (name, value) in self.iter() {
            // Every parser here has checked both, and allows fewer fields than a map holds.
            if let (Ok(name), Ok(mut value)) =
                (HeaderName::from_bytes(name), HeaderValue::from_bytes(value))
            {
                value.set_sensitive(NEVER_REPEATED.contains(&name.as_str()));
                let _ = map.try_append(name, value);
            }
        }
        map
    }
}

impl From<&HeaderMap> for Fields {
    fn from(map: &HeaderMap) -> Self {
        let bytes: usize = map.iter().map(|(name, value)| name.as_str().len() + value.len()).sum();
        let punctuation = map.len() * (SEPARATOR.len() + LINE_END.len());
        let mut fields = Self::with_capacity(map.len(), bytes + punctuation);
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

fn list_items(value: &[u8]) -> impl Iterator<Item = &[u8]> {
    value.split(|&byte| byte == b',').map(<[u8]>::trim_ascii).filter(|item| !item.is_empty())
}

/// Compares a name or a token, in which case plays no part.
#[inline]
pub fn is(text: &[u8], known: &str) -> bool {
    text.eq_ignore_ascii_case(known.as_bytes())
}

#[inline]
pub fn is_any(text: &[u8], known: &[&str]) -> bool {
    known.iter().any(|known| is(text, known))
}

/// Parses digits and nothing else. The standard parser would also take a plus sign.
pub fn parse_decimal(text: &[u8]) -> Option<u64> {
    str::from_utf8(text).ok().filter(|text| !text.starts_with('+'))?.parse().ok()
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn fields_behave_as_a_plain_list_whose_names_ignore_case(
            mut plain in prop::collection::vec(("[abAB-]{1,3}", "[a-z: ]{0,4}"), 0..12),
            unwanted in "[abAB-]{1,2}",
        ) {
            let mut fields = Fields::default();
            for (name, value) in &plain {
                fields.push(name, value);
            }
            fields.remove(&[&unwanted]);
            plain.retain(|(name, _)| !name.eq_ignore_ascii_case(&unwanted));

            prop_assert_eq!(fields.value(&unwanted), None);
            for (wanted, _) in &plain {
                let same = plain.iter().filter(|(name, _)| name.eq_ignore_ascii_case(wanted));
                let values = same.map(|(_, value)| value.as_bytes());
                prop_assert!(fields.values(&wanted.to_uppercase()).eq(values));
            }
            let lines = String::from_iter(plain.iter().map(|(name, value)| format!("{name}: {value}\r\n")));
            prop_assert_eq!(Vec::from_iter(fields.wire_parts()).concat(), lines.into_bytes());
        }
    }
}
