//! This is HTTP/2 by hand, for what a library would not do, as a client or as an instance.

use rouse_testkit::Site;
use rouse_testkit::http::Connection;

pub const PREFACE: &str = "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

pub const DATA: u8 = 0;
pub const HEADERS: u8 = 1;
pub const RESET: u8 = 3;
pub const SETTINGS: u8 = 4;
pub const GO_AWAY: u8 = 7;
pub const WINDOW_UPDATE: u8 = 8;

pub const END_STREAM: u8 = 1;
pub const END_HEADERS: u8 = 4;
const ACKNOWLEDGED: u8 = 1;

/// This is a whole head.
pub const STATUS_200: u8 = 0x88;

pub struct Frames(pub Connection);

pub struct Frame {
    pub kind: u8,
    pub flags: u8,
    pub stream: u32,
    pub payload: Vec<u8>,
}

pub fn frame(kind: u8, flags: u8, stream: u32, payload: &[u8]) -> Vec<u8> {
    let length = (payload.len() as u32).to_be_bytes();
    [&length[1..], &[kind, flags], &stream.to_be_bytes(), payload].concat()
}

/// Returns a whole GET.
pub fn get(stream: u32, host: &str, path: &str) -> Vec<u8> {
    let block = [
        &[0x82, 0x86, 4, path.len() as u8],
        path.as_bytes(),
        &[1, host.len() as u8],
        host.as_bytes(),
    ];
    frame(HEADERS, END_STREAM | END_HEADERS, stream, &block.concat())
}

/// Returns a whole POST to `/`.
pub fn post(stream: u32, host: &str, body: &[u8]) -> Vec<u8> {
    let block = [&[0x83, 0x86, 0x84, 1, host.len() as u8], host.as_bytes()].concat();
    [frame(HEADERS, END_HEADERS, stream, &block), frame(DATA, END_STREAM, stream, body)].concat()
}

impl Frames {
    pub fn open(site: &Site) -> Self {
        Self::as_client(site.connect(), &[])
    }

    pub fn as_client(mut connection: Connection, settings: &[u8]) -> Self {
        connection.send(PREFACE);
        Self(connection).exchange_settings(settings)
    }

    pub fn as_instance(mut connection: Connection) -> Self {
        assert_eq!(connection.bytes(PREFACE.len()), PREFACE.as_bytes());
        Self(connection).exchange_settings(&[])
    }

    fn exchange_settings(mut self, settings: &[u8]) -> Self {
        self.send(SETTINGS, 0, 0, settings);
        self.await_kind(SETTINGS);
        self.send(SETTINGS, ACKNOWLEDGED, 0, &[]);
        self
    }

    pub fn send(&mut self, kind: u8, flags: u8, stream: u32, payload: &[u8]) {
        self.0.send(frame(kind, flags, stream, payload));
    }

    pub fn get(&mut self, stream: u32, path: &str) {
        self.0.send(get(stream, "api.test.localhost", path));
    }

    #[track_caller]
    pub fn next(&mut self) -> Frame {
        let header = self.0.bytes(9);
        let number = |bytes: &[u8]| bytes.iter().fold(0, |sum, byte| sum << 8 | u32::from(*byte));
        let payload = self.0.bytes(number(&header[..3]) as usize);
        Frame { kind: header[3], flags: header[4], stream: number(&header[5..]), payload }
    }

    #[track_caller]
    pub fn await_kind(&mut self, kind: u8) -> Frame {
        loop {
            let frame = self.next();
            if frame.kind == kind {
                return frame;
            }
        }
    }

    /// Reads until the other side closes, which must happen.
    #[track_caller]
    pub fn await_close(&mut self) {
        while !self.0.ends() {
            self.next();
        }
    }
}
