//! This decodes RFC 9112's chunked coding.
//!
//! Only CRLF ends a line. Parsers disagree about a bare LF in here, and that is how one request is
//! hidden in another.

use bytes::BytesMut;

use super::request::parse_fields;
use crate::message::{Malformed, Piece};

/// One chunk's size line may have this many bytes, and so may all trailers together.
const MAX_OVERHEAD_BYTES: u32 = 8 * 1024;

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ChunkDecoder {
    state: ChunkState,
    /// This is the size that is being read, and then what is left of the chunk.
    size: u64,
    /// This counts the bytes of framing since the last content.
    overhead: u32,
    trailers: Vec<u8>,
}

/// This says what the next byte is expected to be.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
enum ChunkState {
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
    Complete,
    /// Nothing that follows a mistake can complete the body.
    Failed(Malformed),
}

impl ChunkDecoder {
    pub fn is_complete(&self) -> bool {
        self.state == ChunkState::Complete
    }

    /// Takes the chunks off the front of `unread`, and returns their content as one piece, which may be empty.
    pub fn decode(&mut self, unread: &mut BytesMut) -> Result<Piece, Malformed> {
        let mut bytes = std::mem::take(unread);
        // The content is moved to the front of the same buffer, over its framing.
        let mut used = 0;
        let mut content = 0;
        while used < bytes.len()
            && !matches!(self.state, ChunkState::Complete | ChunkState::Failed(_))
        {
            if self.state == ChunkState::Data {
                let count = self.take_data(bytes.len() - used);
                bytes.copy_within(used..used + count, content);
                used += count;
                content += count;
            } else {
                self.state = self.after(bytes[used]).unwrap_or_else(|| self.failure());
                used += 1;
            }
        }
        let trailers = std::mem::take(&mut self.trailers);
        let trailers = match self.state {
            ChunkState::Failed(mistake) => return Err(mistake),
            ChunkState::Complete if trailers.len() > "\r\n".len() => {
                let parsed = parse_fields(&trailers).or(Err(Malformed::Trailer));
                Some(parsed.inspect_err(|mistake| self.state = ChunkState::Failed(*mistake))?)
            }
            ChunkState::Complete => None,
            _ => {
                self.trailers = trailers;
                None
            }
        };
        unread.extend_from_slice(&bytes[used..]);
        bytes.truncate(content);
        let is_last = self.is_complete();
        Ok(Piece { data: bytes.freeze(), is_last, trailers: trailers.map(Box::new) })
    }

    /// Moves past up to `available` bytes of content, and says how many.
    fn take_data(&mut self, available: usize) -> usize {
        let count = self.size.min(available as u64);
        self.size -= count;
        if self.size == 0 {
            self.state = ChunkState::DataCr;
            self.overhead = 0;
        }
        count as usize
    }

    /// Returns the state after a byte of framing, or nothing if that byte is not allowed.
    fn after(&mut self, byte: u8) -> Option<ChunkState> {
        use ChunkState::*;
        self.overhead += 1;
        if self.overhead > MAX_OVERHEAD_BYTES {
            return None;
        }
        if self.is_in_trailers() {
            self.trailers.push(byte);
        }
        let is_text = byte == b'\t' || !byte.is_ascii_control();
        Some(match (self.state, byte) {
            (SizeStart | Size, _) if byte.is_ascii_hexdigit() => {
                self.size = self.size.checked_mul(16)? + u64::from(char::from(byte).to_digit(16)?);
                Size
            }
            (Size | AfterSize, b' ' | b'\t') => AfterSize,
            (Size | AfterSize, b';') => Extension,
            (Size | AfterSize | Extension, b'\r') => SizeLf,
            (Extension, _) if is_text => Extension,
            (SizeLf, b'\n') if self.size > 0 => Data,
            (SizeLf | TrailerLf, b'\n') => TrailerStart,
            (DataCr, b'\r') => DataLf,
            (DataLf, b'\n') => SizeStart,
            (TrailerStart, b'\r') => LastLf,
            (Trailer, b'\r') => TrailerLf,
            (TrailerStart | Trailer, _) if is_text => Trailer,
            (LastLf, b'\n') => Complete,
            _ => return None,
        })
    }

    fn is_in_trailers(&self) -> bool {
        matches!(
            self.state,
            ChunkState::TrailerStart
                | ChunkState::Trailer
                | ChunkState::TrailerLf
                | ChunkState::LastLf
        )
    }

    fn failure(&self) -> ChunkState {
        ChunkState::Failed(if self.is_in_trailers() {
            Malformed::Trailer
        } else {
            Malformed::Chunk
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
    fn chunks_that_parsers_could_read_differently_are_refused_for_good() {
        let long_extension = format!("1;{}\r\n", "x".repeat(9000));
        let chunks = [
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
            &long_extension,
        ];
        let trailers = ["0\r\n\n", "0\r\nA: b\n\r\n", "0\r\nno colon\r\n\r\n"];
        for (cases, mistake) in [(&chunks[..], Malformed::Chunk), (&trailers, Malformed::Trailer)] {
            for bad in cases {
                let mut decoder = ChunkDecoder::default();
                assert_eq!(decoder.decode(&mut (*bad).into()), Err(mistake), "{bad:?}");
                assert_eq!(decoder.decode(&mut "0\r\n\r\n".into()), Err(mistake), "{bad:?}");
                assert!(!decoder.is_complete());
            }
        }
    }

    proptest! {
            #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

            #[test]
            fn the_content_the_trailers_and_the_end_of_a_body_are_found_however_it_is_split(
                chunks in vec((vec(any::<u8>(), 1..40), "(;[a-z=]{0,5})?"), 0..5),
                trailers in vec(("[A-Z]{1,4}", "[a-z]{0,4}"), 0..3),
                step in 1..30usize,
            ) {
                const NEXT: &[u8] = b"GET /next HTTP/1.1\r\n";
                let mut wire = Vec::new();
                for (data, extension) in &chunks {
                    wire.extend(format!("{:X}{extension}\r\n", data.len()).bytes());
                    wire.extend(data.iter().chain(b"\r\n"));
                }
                wire.extend(b"0\r\n");
                for (name, value) in &trailers {
                    wire.extend(format!("{name}: {value}\r\n").bytes());
                }
                wire.extend(b"\r\n".iter().chain(NEXT));

                let mut decoder = ChunkDecoder::default();
    let mut unread = BytesMut::new();
                let mut content = Vec::new();
    let mut found = Vec::new();
                for part in wire.chunks(step) {
                    unread.extend_from_slice(part);
                    let piece = decoder.decode(&mut unread).unwrap();
                    content.extend(piece.data);
                    for (name, value) in piece.trailers.iter().flat_map(|fields| fields.iter()) {
                        found.push((name.escape_ascii().to_string(), value.escape_ascii().to_string()));
                    }
                }
                prop_assert!(decoder.is_complete());
                prop_assert_eq!(content, Vec::from_iter(chunks.into_iter().flat_map(|(data, _)| data)));
                prop_assert_eq!(found, trailers);
                prop_assert_eq!(&unread[..], NEXT);
            }
        }
}
