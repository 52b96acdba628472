//! This reduces the many spellings of a path to one, so that a router and a server cannot be made to disagree.
//!
//! All servers agree on what `..`, `%61` and a doubled slash could mean, so those are resolved. They differ about `%2F`,
//! `%252e`, `\` and `;`, so a path with those has several readings, all of which must lead to the same route.

use percent_encoding::percent_decode;

/// A path with more readings than this is refused unseen.
const MOST_READINGS: usize = 16;

/// Some server would take the path for one that belongs to another route.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("the path could mean one that belongs to another route")]
pub struct AmbiguousPath;

/// These are a path's segments as the client spelled them, once `.` and `..` have been resolved. An empty one stands
/// for a doubled slash, or for a final one.
pub(super) struct Segments<'a>(Vec<&'a [u8]>);

/// Says whether the path is its own comparable form, and has no other reading.
pub(super) fn is_plain(path: &[u8]) -> bool {
    let mut previous = 0;
    path.iter().all(|&byte| {
        let follows_slash = std::mem::replace(&mut previous, byte) == b'/';
        !(matches!(byte, b'%' | b';' | b'\\') || (follows_slash && matches!(byte, b'/' | b'.')))
    })
}

/// Returns the form in which paths and prefixes are compared: without dot segments or doubled slashes, and with no
/// escapes but `%2F` and `%25`.
pub fn comparable(path: &[u8]) -> Vec<u8> {
    if is_plain(path) { path.into() } else { Segments::of(path).comparable() }
}

/// Returns how many segments a route's prefix or exact path has.
pub(super) fn depth(prefix: &str) -> usize {
    prefix.trim_end_matches('/').bytes().filter(|&byte| byte == b'/').count()
}

/// Returns a plain path without the prefix that it matches, which may be spelled another way.
pub(super) fn stripped(path: &[u8], prefix: &str) -> Vec<u8> {
    let mut slashes = (0..path.len()).filter(|&index| path[index] == b'/');
    slashes.nth(depth(prefix)).map_or(&b"/"[..], |start| &path[start..]).into()
}

impl<'a> Segments<'a> {
    pub fn of(path: &'a [u8]) -> Self {
        let mut kept: Vec<&[u8]> = Vec::new();
        let mut ends_in_dots = false;
        for segment in path.split(|&byte| byte == b'/').skip(1) {
            let means = |dots: &str| percent_decode(segment).eq(dots.bytes());
            ends_in_dots = means(".") || means("..");
            if means("..") {
                let parent = kept.iter().rposition(|segment| !segment.is_empty());
                kept.truncate(parent.unwrap_or(0));
            } else if !ends_in_dots {
                kept.push(segment);
            }
        }
        if ends_in_dots {
            kept.push(b"");
        }
        Self(kept)
    }

    pub fn comparable(&self) -> Vec<u8> {
        let mut path = Vec::new();
        for segment in self.0.iter().filter(|segment| !segment.is_empty()) {
            path.push(b'/');
            for byte in percent_decode(segment) {
                match byte {
                    b'/' => path.extend_from_slice(b"%2F"),
                    b'%' => path.extend_from_slice(b"%25"),
                    _ => path.push(byte),
                }
            }
        }
        if self.0.last().is_some_and(|segment| segment.is_empty()) {
            path.push(b'/');
        }
        path
    }

    /// Returns what follows the first `depth` segments, as the client spelled it. It begins with exactly one slash,
    /// since to a URL parser what follows two is a host. It is empty if nothing follows.
    pub fn after(&self, depth: usize) -> Vec<u8> {
        let mut named = self.0.iter().enumerate().filter(|(_, segment)| !segment.is_empty());
        match named.nth(depth) {
            Some((start, _)) => [&b"/"[..], &self.0[start..].join(&b'/')].concat(),
            None if self.0.last().is_some_and(|segment| segment.is_empty()) => b"/".into(),
            None => Vec::new(),
        }
    }
}

/// Returns all else that a server might take these segments for, each in its comparable form. Servers decode, turn
/// backslashes and cut parameters in different orders, and some more than once, so every order is tried.
pub(super) fn other_readings(path: &[u8]) -> Result<Vec<Vec<u8>>, AmbiguousPath> {
    let mut readings = vec![comparable(path)];
    let mut unvisited = 0;
    while let Some(reading) = readings.get(unvisited) {
        unvisited += 1;
        let decoded = percent_decode(reading).collect();
        for next in [decoded, with_slashes(reading), without_parameters(reading)] {
            if !readings.contains(&next) {
                readings.push(next);
            }
        }
        if readings.len() > MOST_READINGS {
            return Err(AmbiguousPath);
        }
    }
    // A `..` that was hidden is never resolved, since only the server knows what it would climb out of.
    let climbs = |path: &[u8]| path.split(|&byte| byte == b'/').any(|segment| segment == b"..");
    let others = readings.iter().skip(1);
    others
        .map(|path| if climbs(path) { Err(AmbiguousPath) } else { Ok(comparable(path)) })
        .collect()
}

fn with_slashes(path: &[u8]) -> Vec<u8> {
    path.iter().map(|&byte| if byte == b'\\' { b'/' } else { byte }).collect()
}

fn without_parameters(path: &[u8]) -> Vec<u8> {
    path.split(|&byte| byte == b'/').map(bare_segment).collect::<Vec<_>>().join(&b'/')
}

/// Returns the least that a server might take a segment for. Java's servers cut it at a semicolon, and one that decodes
/// too early also ends it at the other three.
pub fn bare_segment(segment: &[u8]) -> &[u8] {
    segment.split(|byte| b";?#\0".contains(byte)).next().unwrap_or_default().trim_ascii()
}
