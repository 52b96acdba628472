//! A frame is a 32-bit big-endian length, one byte of version, and a message in JSON.
//!
//! Fields that are not known are ignored, so releases that only add some share a version and work
//! together. Any other change takes a new version, which both ends refuse by name.

use std::io;
use std::marker::PhantomData;

use bytes::{Bytes, BytesMut};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio_util::codec::{Decoder, Encoder, LengthDelimitedCodec};

const VERSION: u8 = 1;

/// A message concerns one service, whose settings come from a file of at most 256 KiB. The
/// largest is a file full of short hosts, each of which is sent with the longest prefix. A `Hello`
/// has room for 80,000 instances.
const MAX_FRAME_BYTES: usize = 16 << 20;

#[derive(Debug, thiserror::Error)]
pub enum LinkError {
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error(
        "the other side speaks link version {0} and this one {VERSION}; \
         run the same release of Rouse as every proxy and every controller"
    )]
    Version(u8),
    #[error("malformed link message: {0}")]
    Malformed(#[from] serde_json::Error),
}

/// This writes any message and reads messages of type `In`.
pub struct Codec<In> {
    frames: LengthDelimitedCodec,
    incoming: PhantomData<fn() -> In>,
}

impl<In> Default for Codec<In> {
    fn default() -> Self {
        let frames = LengthDelimitedCodec::builder().max_frame_length(MAX_FRAME_BYTES).new_codec();
        Self { frames, incoming: PhantomData }
    }
}

impl<In: DeserializeOwned> Decoder for Codec<In> {
    type Item = In;
    type Error = LinkError;

    fn decode(&mut self, bytes: &mut BytesMut) -> Result<Option<In>, LinkError> {
        let Some(frame) = self.frames.decode(bytes)? else { return Ok(None) };
        match frame.split_first().unwrap_or((&0, &[])) {
            (&VERSION, message) => Ok(Some(serde_json::from_slice(message)?)),
            (&other, _) => Err(LinkError::Version(other)),
        }
    }
}

impl<In, Out: Serialize> Encoder<Out> for Codec<In> {
    type Error = LinkError;

    fn encode(&mut self, message: Out, bytes: &mut BytesMut) -> Result<(), LinkError> {
        let mut frame = vec![VERSION];
        serde_json::to_writer(&mut frame, &message)?;
        Ok(self.frames.encode(Bytes::from(frame), bytes)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::link::{Down, Up};

    fn decode(bytes: &[u8]) -> Result<Option<Down>, LinkError> {
        Codec::default().decode(&mut BytesMut::from(bytes))
    }

    #[test]
    fn a_message_is_read_only_once_all_of_it_has_arrived() {
        let message = Down::Removed("shop/api".parse().unwrap());
        let mut wire = BytesMut::new();
        Codec::<Down>::default().encode(&message, &mut wire).unwrap();
        for length in 0..wire.len() {
            assert_eq!(decode(&wire[..length]).unwrap(), None);
        }
        assert_eq!(decode(&wire).unwrap(), Some(message));
    }

    #[test]
    fn an_oversized_frame_is_refused_from_its_length_alone() {
        assert!(matches!(decode(&[1, 0, 0, 1]), Err(LinkError::Io(_))));
    }

    #[test]
    fn a_field_that_a_later_release_adds_is_ignored() {
        let message =
            br#"{"hello":{"proxy":7,"is_draining":false,"roster":[],"holdings":[],"later":1}}"#;
        let wire = [&(message.len() as u32 + 1).to_be_bytes()[..], &[VERSION], message].concat();
        let read = Codec::<Up>::default().decode(&mut BytesMut::from(&wire[..])).unwrap();
        assert!(matches!(read, Some(Up::Hello(hello)) if hello.proxy.0 == 7));
    }

    #[test]
    fn another_version_is_named() {
        assert!(matches!(decode(&[0, 0, 0, 1, 9]), Err(LinkError::Version(9))));
    }
}
