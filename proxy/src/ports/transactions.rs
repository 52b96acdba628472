//! This follows a PostgreSQL session that is not encrypted, far enough to tell whether closing it would lose anything.
//!
//! It reads the type of each message, and the one byte of `ReadyForQuery`. It keeps nothing of queries or rows.

pub struct Transactions {
    from_client: Framing,
    from_server: Framing,
    /// The server owes this many `ReadyForQuery` messages: for the login, and for each `Query` or `Sync`.
    unanswered: u32,
    /// The client has sent part of an extended query, and no `Sync` yet.
    is_unsynced: bool,
    is_copying: bool,
    is_in_transaction: bool,
    has_client_left: bool,
}

/// A message is a byte for its type, a length that counts itself, and a body.
struct Framing {
    header: [u8; 5],
    header_length: usize,
    body_left: usize,
    is_body_unseen: bool,
}

impl Default for Transactions {
    /// The client's first message, which has no type, is still to come.
    fn default() -> Self {
        Self {
            from_client: Framing { header_length: 1, ..Framing::new() },
            from_server: Framing::new(),
            unanswered: 1,
            is_unsynced: false,
            is_copying: false,
            is_in_transaction: false,
            has_client_left: false,
        }
    }
}

impl Transactions {
    /// Says whether a transaction is open, a query is running, or a message is on its way.
    pub fn is_open(&self) -> bool {
        let is_midway = self.from_client.header_length > 0 || self.from_server.header_length > 0;
        self.is_in_transaction
            || self.unanswered > 0
            || self.is_unsynced
            || self.is_copying
            || is_midway
    }

    pub fn has_client_left(&self) -> bool {
        self.has_client_left
    }

    pub fn on_client_bytes(&mut self, bytes: &[u8]) {
        self.from_client.read(bytes, |kind, _| match kind {
            // These are Query, Sync and FunctionCall.
            b'Q' | b'S' | b'F' => {
                self.unanswered = self.unanswered.saturating_add(1);
                self.is_unsynced = false;
            }
            // These are Parse, Bind, Execute, Describe and Close.
            b'P' | b'B' | b'E' | b'D' | b'C' => self.is_unsynced = true,
            b'X' => self.has_client_left = true,
            _ => {}
        });
    }

    pub fn on_server_bytes(&mut self, bytes: &[u8]) {
        self.from_server.read(bytes, |kind, first_byte| match kind {
            b'Z' => {
                self.unanswered = self.unanswered.saturating_sub(1);
                self.is_in_transaction = first_byte != Some(b'I');
                self.is_copying = false;
            }
            // This is CopyInResponse. The server ignores any Sync that was sent before the data's end.
            b'G' => {
                self.unanswered = 0;
                self.is_copying = true;
            }
            _ => {}
        });
    }
}

impl Framing {
    fn new() -> Self {
        Self { header: [0; 5], header_length: 0, body_left: 0, is_body_unseen: false }
    }

    /// Calls `on_message` with the type of each message, and the first byte of its body if it has one.
    fn read(&mut self, mut bytes: &[u8], mut on_message: impl FnMut(u8, Option<u8>)) {
        while let Some(&first) = bytes.first() {
            if let Some(place) = self.header.get_mut(self.header_length) {
                *place = first;
                bytes = &bytes[1..];
                self.header_length += 1;
                if self.header_length < self.header.len() {
                    continue;
                }
                let [_, length @ ..] = self.header;
                self.body_left = (u32::from_be_bytes(length) as usize).saturating_sub(length.len());
                self.is_body_unseen = true;
            }
            let (body, rest) = bytes.split_at(self.body_left.min(bytes.len()));
            bytes = rest;
            self.body_left -= body.len();
            if self.is_body_unseen && (self.body_left == 0 || !body.is_empty()) {
                self.is_body_unseen = false;
                on_message(self.header[0], body.first().copied());
            }
            if self.body_left == 0 {
                self.header_length = 0;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use rouse_shared::postgres;

    use super::*;

    /// Each step is who speaks, the types of its messages, and whether the session is open afterwards. A `Z` is
    /// followed by its status.
    fn check(steps: &[(&str, &str, bool)]) {
        for piece in [1, 2, 7, 4096] {
            let mut session = Transactions::default();
            postgres::startup("ann", "shop")
                .chunks(piece)
                .for_each(|bytes| session.on_client_bytes(bytes));
            for (speaker, kinds, is_open) in
                [("server", "R", true), ("server", "K ZI", false)].iter().chain(steps)
            {
                let message = |kind: &str| {
                    let body = match kind.split_at(1) {
                        ("S" | "X" | "c", _) => "",
                        ("Z", status) => status,
                        _ => "Z\0\0\0\x05I looks like a message",
                    };
                    [&kind.as_bytes()[..1], &(body.len() as u32 + 4).to_be_bytes(), body.as_bytes()]
                        .concat()
                };
                for bytes in kinds.split(' ').flat_map(message).collect::<Vec<u8>>().chunks(piece) {
                    match *speaker {
                        "client" => session.on_client_bytes(bytes),
                        _ => session.on_server_bytes(bytes),
                    }
                }
                assert_eq!(
                    session.is_open(),
                    *is_open,
                    "after {speaker} {kinds}, in pieces of {piece}"
                );
            }
        }
    }

    #[test]
    fn a_transaction_is_open_from_its_begin_to_its_end_even_when_it_has_failed() {
        check(&[
            ("client", "Q", true),
            ("server", "C ZT", true),
            ("client", "Q", true),
            ("server", "E ZE", true),
            ("client", "Q", true),
            ("server", "C ZI", false),
        ]);
    }

    #[test]
    fn a_pipeline_is_open_until_its_last_sync_is_answered() {
        check(&[
            ("client", "P B E S P B E S P B E", true),
            ("server", "1 2 C ZI", true),
            ("server", "1 2 C ZI", true),
            ("client", "S", true),
            ("server", "1 2 C ZI", false),
        ]);
    }

    #[test]
    fn a_copy_is_open_until_its_end_however_it_was_asked_for() {
        for (request, end) in [("Q", "d c"), ("P B E S", "d c S")] {
            check(&[
                ("client", request, true),
                ("server", "G", true),
                ("client", end, true),
                ("server", "C ZI", false),
            ]);
        }
    }

    #[test]
    fn a_notification_opens_nothing() {
        check(&[("server", "A N", false)]);
    }
}
