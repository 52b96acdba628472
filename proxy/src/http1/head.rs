//! This says what the heads of requests and responses have in common.

use bytes::BytesMut;
use httparse::Header;

use crate::message::Fields;

pub const MAX_HEADERS: usize = 256;

/// This finds the end of a head as its bytes arrive, looking at each byte once. A head is parsed
/// only when it is whole, so a peer that trickles one costs no more than a peer that does not.
#[derive(Default)]
pub struct HeadScanner {
    scanned: usize,
}

impl HeadScanner {
    /// Returns the length of the head that `bytes` begins with, if it is all there. Until it is,
    /// each call must pass the same bytes as the last, and perhaps more.
    pub fn find_end(&mut self, bytes: &[u8]) -> Option<usize> {
        let start = self.scanned.min(bytes.len());
        let end = memchr::memchr_iter(b'\n', &bytes[start..])
            .map(|offset| start + offset)
            .find(|&newline| matches!(bytes[..newline], [.., b'\n'] | [.., b'\n', b'\r']));
        self.scanned = if end.is_some() { 0 } else { bytes.len() };
        end.map(|newline| newline + 1)
    }
}

/// Copies the `headers` that were parsed from `lines`. A value that is folded over lines is joined.
pub fn decode_fields(headers: &[Header<'_>], lines: &[u8]) -> Fields {
    let has_no_folds = memchr::memchr_iter(b'\n', lines).count() == headers.len() + 1;
    let parsed = headers.iter().map(|header| (header.name, header.value.len()));
    if has_no_folds && let Some(fields) = Fields::from_lines(lines, parsed) {
        return fields;
    }
    let mut fields = Fields::with_capacity(headers.len(), lines.len());
    for Header { name, value } in headers {
        let parts = value.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii);
        let parts: Vec<&[u8]> = parts.filter(|part| !part.is_empty()).collect();
        fields.push(name, parts.join(&b' '));
    }
    fields
}

pub fn encode_field(name: impl AsRef<[u8]>, value: impl AsRef<[u8]>, out: &mut BytesMut) {
    out.extend_from_slice(name.as_ref());
    out.extend_from_slice(b": ");
    out.extend_from_slice(value.as_ref());
    out.extend_from_slice(b"\r\n");
}

pub fn encode_fields(fields: &Fields, out: &mut BytesMut) {
    for part in fields.wire_parts() {
        out.extend_from_slice(part);
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), failure_persistence: None, cases: 4000, ..Config::default() })]

        #[test]
        fn fields_are_passed_on_in_one_spelling_however_their_lines_were_spaced(
            lines in prop::collection::vec(
                ("[ab]{1,2}", "(: |: |: |:|:  |:\t| :)", "([a:]( ?[a:]){0,2})?", "(|||\r\n b)", "(\r\n|\r\n|\r\n|\n| \n| \r\n)"),
                0..4,
            ),
        ) {
            let (mut sent, mut expected) = (String::new(), String::new());
            for (name, colon, value, fold, end) in &lines {
                sent += &format!("{name}{colon}{value}{fold}{end}");
                expected += &format!("{name}: {}\r\n", format!("{value}{}", fold.replace("\r\n", "")).trim());
            }
            let mut unread = BytesMut::from(&*format!("HTTP/1.1 200 OK\r\n{sent}\r\n"));
            let response = crate::http1::ResponseDecoder::default().decode(&mut unread, &http::Method::GET);
            let mut written = BytesMut::new();
            encode_fields(&response.unwrap().unwrap().head.fields, &mut written);
            prop_assert_eq!(written, expected);
        }
    }
}
