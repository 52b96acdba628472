//! Finding where a body ends.

use std::ops::Range;

use crate::policy::refusal::Refusal;

/// The most bytes of one chunk's size line, and of all trailers together.
const MAX_OVERHEAD_BYTES: u32 = 8 * 1024;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Framing {
    /// This many bytes are still to come.
    Length(u64),
    Chunked(Chunks),
}

/// A position in RFC 9112's chunked coding. Only CRLF ends a line: parsers disagree about a bare LF
/// in here, and that is how one request is hidden in another.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Chunks {
    at: At,
    /// The size being read, then what is left of the chunk.
    size: u64,
    overhead: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum At {
    #[default]
    SizeStart,
    Size,
    AfterSize,
    Extension,
    SizeLf,
    Data,
    DataCr,
    DataLf,
    TrailerStart,
    Trailer,
    TrailerLf,
    LastLf,
    End,
}

impl Framing {
    pub fn is_complete(&self) -> bool {
        matches!(self, Self::Length(0) | Self::Chunked(Chunks { at: At::End, .. }))
    }

    /// Whether the body, of which `arrived` is the start, is known to be at most 64 KiB more.
    pub fn is_small(mut self, arrived: &[u8]) -> bool {
        self.advance(arrived).is_ok()
            && (self.is_complete() || matches!(self, Self::Length(..=65_536)))
    }

    /// Moves past the bytes that belong to the body, and says how many those are.
    pub fn advance(&mut self, bytes: &[u8]) -> Result<usize, Refusal> {
        match self {
            Self::Length(left) => Ok(take(left, bytes.len())),
            Self::Chunked(chunks) => chunks.advance(bytes).ok_or(Refusal::BadRequest),
        }
    }

    /// The same, but it also moves the content of those bytes to their start, and says how long that is.
    pub fn decode(&mut self, bytes: &mut [u8]) -> Option<(usize, usize)> {
        let Self::Chunked(chunks) = self else {
            return self.advance(bytes).ok().map(|it| (it, it));
        };
        let (mut used, mut length) = (0, 0);
        while let Range { start, end } = chunks.next_data(bytes, used)?
            && end > used
        {
            bytes.copy_within(start..end, length);
            (used, length) = (end, length + end - start);
        }
        Some((used, length))
    }
}

fn take(left: &mut u64, available: usize) -> usize {
    let taken = (*left).min(available as u64);
    *left -= taken;
    taken as usize
}

impl Chunks {
    fn advance(&mut self, bytes: &[u8]) -> Option<usize> {
        let mut used = 0;
        while let end = self.next_data(bytes, used)?.end
            && end > used
        {
            used = end;
        }
        Some(used)
    }

    /// Moves to the end of the next piece of content after `from`, which is empty if `bytes` has no more.
    fn next_data(&mut self, bytes: &[u8], mut from: usize) -> Option<Range<usize>> {
        while from < bytes.len() && !matches!(self.at, At::Data | At::End) {
            self.overhead += 1;
            self.at = self.after(bytes[from]).filter(|_| self.overhead <= MAX_OVERHEAD_BYTES)?;
            from += 1;
        }
        let length = if self.at == At::Data { take(&mut self.size, bytes.len() - from) } else { 0 };
        if self.at == At::Data && self.size == 0 {
            (self.at, self.overhead) = (At::DataCr, 0);
        }
        Some(from..from + length)
    }

    fn after(&mut self, byte: u8) -> Option<At> {
        let is_text = byte == b'\t' || !byte.is_ascii_control();
        Some(match (self.at, byte) {
            (At::SizeStart | At::Size, _) if byte.is_ascii_hexdigit() => {
                self.size = self.size.checked_mul(16)? + u64::from(char::from(byte).to_digit(16)?);
                At::Size
            }
            (At::Size | At::AfterSize, b' ' | b'\t') => At::AfterSize,
            (At::Size | At::AfterSize, b';') => At::Extension,
            (At::Size | At::AfterSize | At::Extension, b'\r') => At::SizeLf,
            (At::Extension, _) if is_text => At::Extension,
            (At::SizeLf, b'\n') if self.size > 0 => At::Data,
            (At::SizeLf | At::TrailerLf, b'\n') => At::TrailerStart,
            (At::DataCr, b'\r') => At::DataLf,
            (At::DataLf, b'\n') => At::SizeStart,
            (At::TrailerStart, b'\r') => At::LastLf,
            (At::Trailer, b'\r') => At::TrailerLf,
            (At::TrailerStart | At::Trailer, _) if is_text => At::Trailer,
            (At::LastLf, b'\n') => At::End,
            _ => return None,
        })
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    #[test]
    fn chunks_that_parsers_could_read_differently_are_refused() {
        let long_extension = format!("1;{}\r\n", "x".repeat(9000));
        for bad in [
            "\r\n",
            "x\r\n",
            "-1\r\n",
            "+1\r\n",
            "0x1\r\n",
            " 1\r\n",
            "1 1\r\n",
            "1\na\r\n",
            "1;a\nb\r\n",
            "1\r\nab\r\n",
            "1\r\na\n",
            "10000000000000000\r\n",
            "0\r\n\n",
            "0\r\nA: b\n\r\n",
            &long_extension,
        ] {
            let outcome = Framing::Chunked(Chunks::default()).advance(bad.as_bytes());
            assert_eq!(outcome, Err(Refusal::BadRequest), "{bad:?}");
        }
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

        #[test]
        fn the_end_and_the_content_of_a_chunked_body_are_found_however_it_is_split(
            chunks in vec((vec(any::<u8>(), 1..40), "(;[a-z=]{0,5})?"), 0..5),
            trailers in "([A-Z]{1,4}: [a-z]{0,4}\r\n){0,2}",
            step in 1..30usize,
        ) {
            let (mut wire, content) = (Vec::new(), Vec::from_iter(chunks.iter().flat_map(|it| it.0.clone())));
            for (data, extension) in chunks {
                wire.extend(format!("{:X}{extension}\r\n", data.len()).bytes().chain(data).chain(*b"\r\n"));
            }
            wire.extend(format!("0\r\n{trailers}\r\n").bytes());
            let length = wire.len();
            wire.extend(b"GET /next HTTP/1.1\r\n");

            let mut framing = Framing::Chunked(Chunks::default());
            let used: usize = wire.chunks(step).map(|piece| framing.advance(piece).unwrap()).sum();
            prop_assert_eq!(used, length);
            prop_assert!(framing.is_complete());

            let (mut framing, mut decoded) = (Framing::Chunked(Chunks::default()), Vec::new());
            for piece in wire.chunks_mut(step) {
                let (_, length) = framing.decode(piece).unwrap();
                decoded.extend_from_slice(&piece[..length]);
            }
            prop_assert_eq!(decoded, content);
        }
    }
}
