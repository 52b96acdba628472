//! This keeps callers away from the path at which an instance is told its tenant.
//!
//! Servers differ in what they take a path to mean, so this refuses what any of them might take for
//! that one: in any case, escaped any number of times, with dots, backslashes, parameters, a file
//! extension, or more after it.

use rouse_shared::route::bare_segment;

/// More layers of escapes than this are refused unseen.
const MOST_DECODINGS: usize = 4;

pub fn could_mean(path: &[u8], reserved: &str) -> bool {
    let wanted = || reserved.split('/').filter(|segment| !segment.is_empty()).map(str::as_bytes);
    let last = wanted().next_back().unwrap_or_default();
    let mentions_it =
        || path.windows(last.len().max(1)).any(|window| window.eq_ignore_ascii_case(last));
    if !path.contains(&b'%') && !mentions_it() {
        return false;
    }
    let wanted: Vec<&[u8]> = wanted().collect();
    let mut path = path.to_vec();
    for _ in 0..=MOST_DECODINGS {
        if passes_through(&path, &wanted) {
            return true;
        }
        let decoded: Vec<u8> = percent_encoding::percent_decode(&path).collect();
        if decoded == path {
            return false;
        }
        path = decoded;
    }
    true
}

fn passes_through(path: &[u8], wanted: &[&[u8]]) -> bool {
    let is_slash = |byte: &u8| matches!(byte, b'/' | b'\\');
    // To a URL parser, what follows two slashes is a host.
    let may_name_host = path.get(..2).is_some_and(|start| start.iter().all(is_slash));
    let mut walked: Vec<&[u8]> = Vec::new();
    path.split(is_slash).any(|segment| {
        match bare_segment(segment) {
            b"" | b"." => {}
            b".." => {
                walked.pop();
            }
            name => walked.push(name),
        }
        let is_there =
            walked.len() == wanted.len() || (may_name_host && walked.len() == wanted.len() + 1);
        is_there
            && walked
                .iter()
                .rev()
                .zip(wanted.iter().rev())
                .all(|(name, wanted)| is_named(name, wanted))
    })
}

fn is_named(name: &[u8], wanted: &[u8]) -> bool {
    name.split_at_checked(wanted.len()).is_some_and(|(start, rest)| {
        start.eq_ignore_ascii_case(wanted) && matches!(rest, [] | [b'.', ..])
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_the_path_is_caught_and_its_neighbours_are_not() {
        let means = |path: &str| could_mean(path.as_bytes(), "/__skipper/assign");
        let spellings = [
            "/__skipper/assign",
            "/__SKIPPER/Assign/",
            "//__skipper///assign",
            "//host/__skipper/assign",
            "/x/../__skipper/./assign",
            "/../__skipper/assign/../other",
            "/%5f_skipper%2Fassig%6e",
            "/__skipper/%2561ssign",
            "/__skipper/%252525252561ssign",
            "/a%2Fb/../__skipper/assign",
            "/x/..;/__skipper;a/assign;b",
            "/__skipper\\assign",
            "/__skipper/assign.json",
            "/__skipper/assign%20",
            "/__skipper/assign%00x",
        ];
        for path in spellings {
            assert!(means(path), "{path}");
        }
        for path in [
            "/",
            "/assign",
            "/__skipper",
            "/__skipper/assignments",
            "/api/__skipper/assign",
            "/a%20b/100%",
        ] {
            assert!(!means(path), "{path}");
        }
    }
}
