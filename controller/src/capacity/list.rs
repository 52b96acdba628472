//! This reads a List in JSON item by item, since a large cluster's is larger than memory.

use std::io::Read;

use encoding_rs_io::DecodeReaderBytesBuilder;
use serde_json::value::RawValue;
use serde_json::{Deserializer, Error};

use super::view::{View, ViewKind};

const CHUNK: usize = 1 << 20;
/// Kubernetes stores no object of more than 1.5 MiB, which indentation makes several times that.
const LARGEST_ITEM: usize = 64 << 20;
const FIX: &str = "give what `kubectl get nodes,pods,functions,environments --all-namespaces --output json` prints";

impl View {
    /// Reads what `kubectl get --output json` prints.
    pub fn of_list(source: impl Read) -> Result<Self, String> {
        let mut view = Self::default();
        let mut put = |index: usize, item: &str| {
            let kind =
                ViewKind::of(item).ok_or(format!("items[{index}].kind: missing, or not text"))?;
            view.put(kind, item);
            Ok(())
        };
        // PowerShell saves output as UTF-16.
        let source =
            DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(source);
        let mut reader = ListReader { source, buffer: Vec::new(), at: 0, before: 0 };
        reader.list(&mut put).map(|()| view).map_err(|cause| format!("{cause}; {FIX}"))
    }
}

struct ListReader<R> {
    source: R,
    buffer: Vec<u8>,
    /// `at` is the position of the buffer's first unread byte, and `before` is how many bytes came
    /// before the buffer.
    at: usize,
    before: usize,
}

type Put<'a> = dyn FnMut(usize, &str) -> Result<(), String> + 'a;

impl<R: Read> ListReader<R> {
    fn list(&mut self, put: &mut Put<'_>) -> Result<(), String> {
        let mut has_items = false;
        self.sequence(*b"{}", |reader, _| {
            let is_items = reader.value(|key| key == "\"items\"")?;
            reader.expect(b':')?;
            has_items |= is_items;
            match is_items {
                true => reader
                    .sequence(*b"[]", |reader, index| reader.value(|item| put(index, item))?),
                false => reader.value(|_| ()),
            }
        })?;
        match self.peek()? {
            Some(_) => Err(self.malformed("more follows its end")),
            None if has_items => Ok(()),
            None => Err(self.malformed("it has no `items`")),
        }
    }

    fn sequence(
        &mut self,
        [open, close]: [u8; 2],
        mut element: impl FnMut(&mut Self, usize) -> Result<(), String>,
    ) -> Result<(), String> {
        self.expect(open)?;
        for index in 0.. {
            if self.peek()? == Some(close) {
                break;
            } else if index > 0 {
                self.expect(b',')?;
            }
            element(self, index)?;
        }
        self.expect(close)
    }

    fn value<T>(&mut self, take: impl FnOnce(&str) -> T) -> Result<T, String> {
        loop {
            let mut values =
                Deserializer::from_slice(&self.buffer[self.at..]).into_iter::<&RawValue>();
            let value = values.next();
            let end = self.at + values.byte_offset();
            let error = match value {
                // One that ends with the buffer may be a number that goes on.
                Some(Ok(value)) if end < self.buffer.len() => {
                    self.at = end;
                    return Ok(take(value.get()));
                }
                value => value.and_then(Result::err).filter(|error: &Error| !error.is_eof()),
            };
            if let Some(error) = error {
                return Err(self.malformed(&format!("from there, {error}")));
            } else if self.buffer.len() - self.at > LARGEST_ITEM {
                return Err(self.malformed("an item is over 64 MiB"));
            } else if !self.refill()? {
                return Err(self.malformed("it ends too soon"));
            }
        }
    }

    fn expect(&mut self, byte: u8) -> Result<(), String> {
        if self.peek()? != Some(byte) {
            return Err(self.malformed(&format!("expected `{}`", char::from(byte))));
        }
        self.at += 1;
        Ok(())
    }

    /// Returns the next byte that is not white space.
    fn peek(&mut self) -> Result<Option<u8>, String> {
        loop {
            self.at = self.buffer.len() - self.buffer[self.at..].trim_ascii_start().len();
            if self.at < self.buffer.len() || !self.refill()? {
                return Ok(self.buffer.get(self.at).copied());
            }
        }
    }

    /// Reads another chunk, and says whether there was one.
    fn refill(&mut self) -> Result<bool, String> {
        self.buffer.drain(..self.at);
        self.before += std::mem::take(&mut self.at);
        let mut chunk = self.source.by_ref().take(CHUNK.max(self.buffer.len()) as u64);
        chunk
            .read_to_end(&mut self.buffer)
            .map(|count| count > 0)
            .map_err(|error| format!("cannot be read: {error}"))
    }

    fn malformed(&self, how: &str) -> String {
        format!("this is not a List in JSON (at byte {}: {how})", self.before + self.at)
    }
}
