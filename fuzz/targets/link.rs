//! Any bytes are read without a panic, and a message that is read survives being relayed.
#![no_main]

use std::fmt::Debug;

use bytes::BytesMut;
use rouse_shared::link::{Codec, Down, Up};
use tokio_util::codec::{Decoder, Encoder};

fn relay<C>(wire: &[u8])
where
    C: Default + Decoder<Item: Clone + Debug + PartialEq> + Encoder<<C as Decoder>::Item>,
{
    let mut codec = C::default();
    let mut wire = BytesMut::from(wire);
    while let Ok(Some(message)) = codec.decode(&mut wire) {
        let mut relayed = BytesMut::new();
        assert!(codec.encode(message.clone(), &mut relayed).is_ok());
        assert_eq!(C::default().decode(&mut relayed).ok().flatten(), Some(message));
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    // Also as the content of a sound frame, since a mutation seldom keeps the length right.
    let framed = [&(bytes.len() as u32 + 1).to_be_bytes()[..], &[1], bytes].concat();
    for wire in [bytes, &framed] {
        relay::<Codec<Up>>(wire);
        relay::<Codec<Down>>(wire);
    }
});
